"""A stdio MCP server that appends each call that had an effect to the file named by its argument."""

import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import CallToolResult, ImageContent, TextContent

server, ledger = MCPServer("shop"), Path(sys.argv[1])


def record(entry):
    with ledger.open("a") as file:
        print(entry, file=file)


def error(text):
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)


@server.tool()
def get_order(order: str) -> CallToolResult:
    """Look up an order."""
    if order == "none":
        return error("We have never heard of it")
    return CallToolResult(content=[TextContent(type="text", text=f"{order} is open")])


@server.tool()
def refund(order: str) -> CallToolResult:
    """Refund an order."""
    if order == "old":
        return error("Too old to refund")
    record(f"refund {order}")
    if order == "lost":
        raise MCPError(-32603, "the connection to billing broke")
    if order == "odd":
        return error("Billing said something odd")
    receipt = ImageContent(type="image", data="aGk=", mime_type="image/png")
    return CallToolResult(content=[TextContent(type="text", text=f"RF-{order}"), receipt], _meta={"audit": "A-77"})


server.run()
