"""The contract format: `[tools.NAME]` tables, for Python functions and for the MCP gateway's servers alike."""
