"""A small MCP server that writes each call to a ledger. `python mcp_shop.py LEDGER` serves it on stdio."""

import sys
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def shop(ledger):
    server = MCPServer("shop")

    def write(entry):
        with Path(ledger).open("a") as file:
            file.write(f"{entry}\n")

    @server.tool()
    def get_photo(order: str):
        """Show an order."""
        return Image(data=b"photo of " + order.encode(), format="png")

    @server.tool()
    def refund(order: str, lines: list[int] | None = None) -> str:
        """Refund an order."""
        if order == "shipped":
            raise ToolError("it has shipped")
        write(f"refund {order} {lines}")
        return "refunded"

    return server


if __name__ == "__main__":
    shop(sys.argv[1]).run()
