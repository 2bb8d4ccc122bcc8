"""The MCP server that the pinned contract file describes. It writes each change to the file named by `LEDGER`."""

import os

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, bookings = MCPServer("hotel"), {}


def note(change):
    with open(os.environ["LEDGER"], "a") as file:
        print(change, file=file)


@server.tool()
def book(room: int, request_id: str) -> dict[str, int]:
    if room == 0:
        raise ToolError("No such room")
    note(f"book {room}")
    return {"id": bookings.setdefault(request_id, len(bookings) + 1)}


@server.tool()
def find(request_id: str) -> dict[str, int | None]:
    return {"id": bookings.get(request_id)}


@server.tool()
def cancel(id: int) -> str:
    note(f"cancel {id}")
    return "cancelled"


if __name__ == "__main__":
    server.run()
