"""The tool that each effect was declared from. Its function is the one that runs, so no other may take its name."""

from __future__ import annotations

from typing import Any

from langchain_core.tools import BaseTool

from ...effects import declared
from ...effects.contract import Contract
from .._run import another_tool
from . import mcp

_MARK = "_saga_origin"  # on the effect's function


def note(contract: Contract, tool: BaseTool, fn: Any) -> None:
    vars(contract.do.function.fn)[_MARK] = fn, _settings(tool)


def check(contract: Contract, tool: BaseTool, fn: Any) -> None:
    """Raise if the tool, whose own function is `fn`, would do something else than the effect."""
    origin = getattr(contract.do.function.fn, _MARK, None)
    if origin and fn is not None and not _is_the_same(origin[0], origin[1], tool, fn):
        raise another_tool(tool.name)


def _is_the_same(ours: Any, at_first: dict[str, Any], tool: BaseTool, fn: Any) -> bool:
    if (target := mcp.target_of(ours)) and (other := mcp.target_of(fn)):
        return target[0] is other[0] and target[1] == other[1]
    owner = getattr(ours, "__self__", None)
    if not (isinstance(owner, BaseTool) and isinstance(tool, type(owner))):
        return declared.is_alike(ours, fn)
    now = _settings(owner)  # a subclass may keep state, which a copy has as it then was
    return getattr(fn, "__func__", None) is ours.__func__ and all(
        declared.is_same(value, now.get(name)) or declared.is_same(value, at_first.get(name))
        for name, value in _settings(tool).items()
    )


def _settings(tool: BaseTool) -> dict[str, Any]:
    """What a subclass adds, such as the user that it acts for."""
    own = type(tool).model_fields.keys() - BaseTool.model_fields.keys()
    return {**{name: getattr(tool, name) for name in own}, **(tool.__pydantic_private__ or {})}
