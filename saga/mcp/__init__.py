"""The tools of MCP servers as effects, with contracts from a TOML file. Needs the `mcp` extra."""

from ._loading import load

__all__ = ["load"]
