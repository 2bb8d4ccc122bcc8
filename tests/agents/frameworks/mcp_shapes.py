"""An MCP server whose replies have every shape. `python mcp_shapes.py LEDGER` serves it on stdio."""

import json
import sys
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent

ONE, TWO = {"id": "a"}, {"id": "b"}
# For each shape: the texts of a reply, and its structured content.
REPLIES = {
    "none": ([], {"result": []}),
    "one": ([ONE], {"result": [ONE]}),
    "several": ([ONE, TWO], {"result": [ONE, TWO]}),
    "none as text": ([], None),
    "one as text": ([ONE], None),
    "several as text": ([ONE, TWO], None),
    "object": (["made"], ONE),
    "text": (["1001"], None),
    "wrapped text": (["1001"], {"result": "1001"}),
    "flag": (["true"], {"result": True}),
}


def server_for(ledger):
    server = MCPServer("shapes", log_level="CRITICAL")

    def reply(shape: str) -> CallToolResult:
        texts, structured = REPLIES[shape]
        content = [TextContent(type="text", text=it if isinstance(it, str) else json.dumps(it)) for it in texts]
        return CallToolResult(content=content, structured_content=structured)

    for name in ("get", "make"):
        server.tool(name)(reply)

    @server.tool()
    def note(seen: Any) -> str:
        with Path(ledger).open("a") as file:
            file.write(json.dumps(seen) + "\n")
        return "noted"

    @server.tool()
    def lose(shape: str) -> str:
        raise ToolError("the reply is gone")

    @server.tool()
    def refuse() -> str:
        raise ToolError("Too much")

    return server


if __name__ == "__main__":
    server_for(sys.argv[1]).run()
