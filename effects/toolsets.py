"""Declaring a whole toolset at once: `as_effects`, and what the adapters' own forms of it share."""

from __future__ import annotations

import difflib
import functools
import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from . import refusals
from .declare import Effect, EffectOptions, effect
from .names import literal
from .refusals import Refuses
from .shapes import ANY
from .signatures import signature

log = logging.getLogger("saga")

Options: TypeAlias = Mapping[str, Any]
Reads: TypeAlias = str | Iterable[str] | None
Contracts: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

_ADAPTERS = {"langchain_core": "langchain", "pydantic_ai": "pydantic_ai", "agents": "openai_agents"}


@dataclass(frozen=True)
class Source:
    """One tool of a toolset, in no framework's terms."""

    name: str
    fn: Callable[..., Any]
    """A function, or an effect that is declared already."""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    """For `fn(**arguments)`: what they must fit. They reach it unchanged."""
    envelope: Callable[[Any], Any] | None = None
    """Gives the model's part of a reply."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for this tool, which the user's override."""
    is_a_frameworks: bool = True


def as_effects(
    tools: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    /,
    *,
    reads: Reads = (),
    refuses: Refuses = None,
    contracts: Contracts = None,
    **options: Any,
) -> list[Effect[..., Any]]:
    """Declare functions and bound methods as effects of the same names, in the same order.

    `reads` has the names, or patterns such as `get_*`, of the tools that change nothing. The others are writes, and
    get `options`, which are those of `effect`. `refuses` and `sensitive` go to both. `contracts` is a TOML file with a
    `[tools.NAME]` table for each tool of which there is more to say, and overrides the rest.
    """
    _refuse_a_frameworks(tools)
    if isinstance(tools, Mapping):
        sources = [_source(tool, name) for name, tool in tools.items()]
    elif isinstance(tools, Iterable) and not isinstance(tools, str):
        sources = [_source(tool) for tool in tools]
    else:
        raise TypeError(
            f"as_effects takes a list of functions or bound methods, such as [shop.get_order, shop.refund], not"
            f" {tools!r:.80}"
        )
    return _declare(sources, reads, refuses, contracts, options, can_hide=True)


def _refuse_a_frameworks(tool: object) -> None:
    for kind in type(tool).__mro__:
        if adapter := _ADAPTERS.get(kind.__module__.partition(".")[0]):
            raise TypeError(
                f"a {type(tool).__name__} belongs to an agent framework, so use its adapter: from"
                f" saga.integrations.{adapter} import as_effects"
            )


def _source(tool: Any, name: str | None = None) -> Source:
    _refuse_a_frameworks(tool)
    if not callable(tool) or isinstance(tool, type):
        raise TypeError(f"as_effects takes functions and bound methods, and {tool!r:.80} is neither")
    named = tool
    while isinstance(named, functools.partial) and not hasattr(named, "__name__"):
        named = named.func
    if name is None:
        own = tool.name if isinstance(tool, Effect) else getattr(named, "__name__", getattr(named, "name", None))
        name = own if isinstance(own, str) else type(named).__name__
    if name == "<lambda>":
        raise TypeError('a lambda has no name. Give as_effects a dict, such as {"get_order": lambda id: ...}')
    return Source(name, tool, is_a_frameworks=False)


def declare(
    tools: Iterable[Source], *, reads: Reads = (), refuses: Refuses = None, contracts: Contracts = None, **options: Any
) -> list[Effect[..., Any]]:
    """`as_effects`, for a framework's tools."""
    return _declare(list(tools), reads, refuses, contracts, options, can_hide=False)


def _declare(
    sources: list[Source], reads: Reads, refuses: Refuses, contracts: Contracts, options: Options, *, can_hide: bool
) -> list[Effect[..., Any]]:
    names = [source.name for source in sources]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two tools are named {twice[0]}. Rename one, or leave it out")
    _check(options, len(sources))
    read_only, refuses = _matching(reads, names), refusals.parse(refuses)
    tables = None
    if contracts is not None:
        from .declarative.toolset import Tables  # it is slow to import

        tables = Tables(contracts, names)
    effects: dict[str, Effect[..., Any]] = {}
    for source in sources:
        name = source.name
        if isinstance(source.fn, Effect):
            effects[name] = _as_it_is(source.fn, options)
            continue
        is_read = tables and tables.says_read_only(name)
        if is_read is None:
            is_read = name in read_only or bool(options.get("read_only", source.options.get("read_only")))
        own = {**(options if options.get("read_only") == is_read or not is_read else {}), "read_only": is_read}
        own |= {"refuses": refuses} if refuses else {}
        own |= tables.options(name) if tables else {}
        own["sensitive"] = _marked(source, options.get("sensitive"), tables and tables.table(name).sensitive)
        effects[name] = declare_one(source, **own)
    _check_marks(options.get("sensitive"), effects.values())
    if tables:
        tables.attach(effects, {it.name for it in sources if isinstance(it.fn, Effect)}, can_hide=can_hide)
    return [made for name, made in effects.items() if not (tables and tables.table(name).hidden)]


def _check(options: Options, count: int) -> None:
    if "name" in options and count > 1:
        raise TypeError("as_effects keeps each tool's name. To rename one, declare it with effect(tool, name=...)")
    known = [*EffectOptions.__annotations__, "contracts"]
    if unknown := sorted(options.keys() - {*known}):
        close = difflib.get_close_matches(unknown[0], known, 1)
        cure = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}"
        raise TypeError(f"as_effects has no option {unknown[0]!r}. {cure}")
    if not isinstance(options.get("read_only"), bool | None):
        raise TypeError(f"name the tools that only read with reads={options['read_only']!r:.80}")


def _as_it_is(declared: Effect[..., Any], options: Options) -> Effect[..., Any]:
    """An effect keeps its own contract. But an approval that is asked for every write must not be skipped."""
    contract = declared._contract
    if options.get("approval") and not (contract.read_only or contract.approval):
        raise ValueError(
            f"{declared.name} is an effect already, so approval= cannot be applied to it. Declare it with approval=, or"
            " keep it out of this list"
        )
    return declared


def _marked(source: Source, for_all: Any, in_file: Any) -> bool | list[str]:
    """What is sensitive of one tool. Marks add up, and one for the whole set goes to the tools that have that name."""
    given = (source.options.get("sensitive"), for_all, in_file)
    if any(it is True for it in given):
        return True
    own, shared, filed = (literal(it or None, "sensitive") for it in given)
    takes = signature(source.fn).parameters if shared else {}
    takes_any = any(it.kind is it.VAR_KEYWORD for it in takes.values())
    return [*own, *filed, *(name for name in shared if takes_any or name in takes or name == "result")]


def _check_marks(for_all: Any, effects: Collection[Effect[..., Any]]) -> None:
    for name in () if isinstance(for_all, bool) else literal(for_all, "sensitive"):
        if not any(it._contract.is_sensitive(name) for it in effects):
            raise ValueError(f"sensitive names {name!r}, which is not an argument of any of these tools")


def declare_one(source: Source, /, **options: Any) -> Effect[..., Any]:
    """One tool with the options of `effect`, in which `reads` names resources."""
    made: Effect[..., Any] = effect(source.fn, **{"name": source.name, **source.options, **options})
    contract = made._contract
    contract.do.function._namespace |= _callers_names()
    contract.description, contract.is_a_frameworks = source.description, source.is_a_frameworks
    if contract.read_only:  # nobody has enforced its annotation, and a read confirms nothing
        contract.do.function.result = ANY
    if source.envelope:
        contract.do.envelope = source.envelope
    if source.input_schema is not None:
        contract.input_schema = contract.parameters.schema = source.input_schema
    return made


def _callers_names() -> dict[str, Any]:
    """The local names of the application's code that declares the tools, which string annotations may use."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("saga."):
        frame = frame.f_back
    return dict(frame.f_locals) if frame and frame.f_locals is not frame.f_globals else {}


def _matching(reads: Reads, names: Collection[str]) -> set[str]:
    """The names that `reads` matches. A pattern may be spare, as in a list for several toolsets, but not a slip."""
    patterns = list(reads) if isinstance(reads, Iterable) and not isinstance(reads, str) else [reads] if reads else []
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'reads takes names or patterns, such as reads=["get_*", "search"], not {reads!r:.80}')
    found = {it: {name for name in names if name == it or fnmatchcase(name, it)} for it in patterns}
    matched = {name for some in found.values() for name in some}
    writes = sorted({*names} - matched)
    for pattern in (it for it in patterns if not found[it]):
        problem = f"reads has {pattern!r}, which matches no tool"
        if meant := [name for name in writes if _resembles(pattern, name)]:
            raise ValueError(f"{problem}, so {meant[0]} would be a write. Correct it, or remove it")
        if "*" not in pattern or not matched:
            raise ValueError(f"{problem}. Correct it, or remove it. The tools are: {', '.join(names) or 'none'}")
        log.warning("%s. These are writes: %s", problem, ", ".join(writes) or "none")
    return matched


def _resembles(pattern: str, name: str) -> bool:
    stem, name = pattern.lower().strip("*. "), name.lower()
    if "*" not in pattern:
        return bool(difflib.get_close_matches(stem, [name], cutoff=0.8))
    ends = [name[-n:] if pattern.startswith("*") else name[:n] for n in (len(stem) - 1, len(stem), len(stem) + 1)]
    return bool(difflib.get_close_matches(stem, ends, cutoff=0.8))
