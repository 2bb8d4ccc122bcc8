"""A first contract file, from a server's list of tools. All that the server says is written as data or as a comment."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import tomlkit

from ..effects.declarative.tables import Contract
from ..effects.outcomes import printable
from . import _config
from ._catalog import from_hints
from ._format import META_KEY
from ._upstream import Json

_HEAD = """\
# Contracts for `saga mcp`. This is a draft from the server's own hints, which nothing has checked: read it before use.

plans = false  # true adds saga_begin, saga_commit, saga_abort and saga_status

"""
_GUIDE = """
# A tool that writes, and has no undo, waits for the commit. After an error that `no_effect` does not match, its outcome
# is unknown, until a probe or a person settles that. writes = "{{ server }}" runs such tools one at a time. To keep
# other calls off a thing while its outcome is unknown, name it, as in "order:{{ args.id }}".
# What you can add to a tool:
#
#   no_effect = ['^Not found']
#   arguments = { idempotency_key = "{{ key }}" }
#   idempotent = true
#   undo = { tool = "delete_thing", arguments = { id = "{{ result.id }}" } }
#   probe = { tool = "find_thing", arguments = { tag = "{{ key }}" }, found = "{{ reply.id }}", settles_within = 10 }
#   verify = true
"""
_KEY_NAMES = re.compile(r"idempotenc[ey][_-]?(key|token|id)|client[_-]?token|request[_-]?id", re.IGNORECASE)


def draft(name: str, launch: Json, tools: dict[str, Json]) -> str:
    text = f"{_HEAD}[servers.{_key(name)}]\n{_lines(launch)}"
    for shipped, path in _config.SHIPPED.items():
        if _config.contracts(path).tools.keys() == tools.keys():
            note = "# It has the same tools as a server whose contracts ship with the gateway.\n"
            return text + note + _lines({"contracts": shipped})
    return text + _GUIDE + "".join(_tool(name, tool) for tool in tools.values())


def _key(name: str) -> str:
    return tomlkit.key(name).as_string()


def _inline(value: Any) -> Any:
    if isinstance(value, list):
        items = tomlkit.array()
        items.extend(map(_inline, value))
        return items
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(item) for key, item in value.items() if item is not None})
    return table


def _lines(values: Json) -> str:
    return tomlkit.dumps({key: _inline(value) for key, value in values.items() if value is not None})


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable(" ".join(text.split())), 116, max_lines=3))


def _tool(server: str, tool: Json) -> str:
    arguments = list(tool["inputSchema"].get("properties", ()))
    text = "\n" + _comment(tool.get("description", "")) + _comment(f"Arguments: {', '.join(arguments) or 'none'}")
    text += f"[servers.{_key(server)}.tools.{_key(tool['name'])}]\n"
    if (offer := tool.get("_meta", {}).get(META_KEY)) is not None:
        try:
            own = Contract.model_validate(offer).model_dump(exclude_unset=True)
            return text + _comment("The server offers this contract:") + _lines(own)
        except ValueError:
            text += _comment("The server offers a contract, which is not valid.")
    hinted = from_hints(tool)
    if hinted.read_only:
        return text + _lines({"read_only": True, "reads": "{{ server }}"})
    text += _lines({"open_world": hinted.open_world, "writes": "{{ server }}"})
    if tool.get("annotations", {}).get("idempotentHint"):
        text += _comment("It hints that a repeat with the same arguments does no harm. If so: idempotent = true")
    for name in filter(_KEY_NAMES.fullmatch, arguments):
        text += _comment(f'If {name} is an idempotency key: arguments.{name} = "{{{{ key }}}}", idempotent = true')
    return text
