"""An MCP server on stdio. It refuses order 0, and dies after refunding order 13."""

import os
import sys

from mcp.server.mcpserver import Image, MCPServer
from pydantic import BaseModel

server = MCPServer("refunds")


class Order(BaseModel):
    id: int


@server.tool()
def get_photo() -> Image:
    """The parcel."""
    return Image(data=b"parcel", format="png")


@server.tool()
def refund(order: Order) -> dict[str, str]:
    """Refund an order."""
    if not order.id:
        raise ValueError("no such order")
    with open(sys.argv[1], "a") as ledger:
        print(order.id, file=ledger)
    if order.id == 13:
        os._exit(0)
    return {"refund": f"R-{order.id}"}


if __name__ == "__main__":
    server.run()
