"""Puts the turn between a tool and its function, so that LangChain's own validation, callbacks and formats apply.

`SagaMiddleware` does so on a copy of the tool, for one call. `as_effect` does so on the tool itself, for wherever it is
called with no middleware.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from langchain_core.tools import BaseTool, Tool
from langgraph.config import get_config
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime

from ..._engine.core.steps import Procedure
from ..._internal import contract_of, turn_under_way
from ...effects import declared, injection
from ...effects.declare import Effect
from ...effects.declared import Guarded
from ...effects.injection import Injected
from ...effects.outcomes import NoSaga
from ...effects.signatures import signature
from .._run import Reply, Setup, check_same, filtering, outside, setting, unregistered
from .._stray import adrive_stray, drive_stray, stray
from . import calls, declare, filters, graphs, history, origins
from .declare import Fn, functions_of, like, slots_of

_MARK = "_saga_guard"
_declared: WeakKeyDictionary[Fn, str] = WeakKeyDictionary()  # by which to know a copy that was made before its guard


class Guard(NamedTuple):
    effect: Effect[..., Any] | None  # the latest that the tool was declared as
    names: tuple[str, ...]  # of all of them
    functions: tuple[Fn | None, Fn | None]  # the tool's own


def guard_of(tool: BaseTool) -> Guard | None:
    return next((vars(fn)[_MARK] for fn in functions_of(tool) if _MARK in getattr(fn, "__dict__", ())), None)


def own_functions(tool: BaseTool) -> tuple[Fn | None, Fn | None]:
    guard = guard_of(tool)
    return guard.functions if guard else functions_of(tool)


def route(setup: Setup, tool: BaseTool) -> str | None:
    """The effect or the control tool that serves it. It raises if the tool is declared and the coordinator lacks it."""
    guard, fn = guard_of(tool), next(filter(None, own_functions(tool)), None)
    if guard and guard.effect:
        if known := [name for name in reversed(guard.names) if name in setup.contracts]:
            effect = tool.name if tool.name in known else known[0]
            check_same(setup.contracts, effect, guard.effect.fn)
            origins.check(setup.contracts[effect], tool, fn)
            return effect
        if not (contract := contract_of(guard.effect)).read_only or contract.labels or not any(guard.functions):
            raise unregistered(tool.name, guard.effect.name)
    name = setup.route(tool.name, fn)
    if name is None and inspect.isfunction(fn) and fn in _declared:
        raise unregistered(tool.name, _declared[fn])
    if name and name in setup.contracts:
        origins.check(setup.contracts[name], tool, fn)
    return name


def check(tool: BaseTool, span: graphs.Span) -> None:
    """A tool is about to run. Raise if it is declared, and nothing will bring its call to the turn."""
    guard, run, (_, running) = guard_of(tool), span.caller(), turn_under_way() or (None, None)
    if (guard and not guard.effect) or _serves_an_effect(span):
        return
    if run:
        contract = run.setup.contracts.get(run.route(tool) or "")
        if guard is None and contract and Guarded.of(contract) and contract.name != running:
            raise NoSaga(
                f"the tool {tool.name!r} is the effect {contract.name!r}, and was called where SagaMiddleware cannot"
                " route it, so nothing was sent. Declare it with as_effect(tool), or give its agent the middleware"
            )
    elif span.is_gated() and not turn_under_way():
        effect = guard and guard.effect
        if Guarded.of(contract_of(effect)) if effect else declared.find(next(filter(None, functions_of(tool)), None)):
            raise NoSaga(
                f"the tool {tool.name!r} is declared as an effect, and was called where the graph's turn is not known,"
                " so nothing was sent. Give its ToolNode wrap_tool_call= and awrap_tool_call="
            )


def _serves_an_effect(span: graphs.Span) -> bool:
    """Whether a tool is invoked by an effect's own code, its undo or its probe, and not for a model."""
    found = turn_under_way()
    return span.call_id is None and bool(found[1] if found else injection.supplier.get())


def stand_in(tool: BaseTool, send: Callable[[dict[str, Any], bool], Any]) -> BaseTool:
    """A copy whose function is `send(arguments, is_async)`."""
    copy, (sync, coroutine) = tool.model_copy(), functions_of(tool)

    def call(fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any], is_async: bool) -> Any:
        return send(_by_name(tool, fn, args, kwargs), is_async)

    _wrap(copy, (sync or coroutine, coroutine or sync), Guard(None, (), (None, None)), call)
    return copy


def install(tool: BaseTool, effect: Effect[..., Any], *, has_a_function: bool = True) -> None:
    """Guard the tool, and any copy that is made of it from now on."""
    earlier, functions = guard_of(tool), own_functions(tool)
    names = tuple(dict.fromkeys([*(earlier.names if earlier else ()), effect.name]))
    if has_a_function:
        origins.note(contract_of(effect), tool, functions[0] or functions[1])
    if (
        has_a_function
        and inspect.isfunction(main := functions[0] or functions[1])
        and not contract_of(effect).read_only
    ):
        _declared[main] = effect.name

    def call(fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any], is_async: bool) -> Any:
        def plain() -> Any:
            return fn(*args, **kwargs) if has_a_function else outside(tool.name, "SagaMiddleware")

        return (_astray if is_async else _stray)(_Stray(tool, effect, _by_name(tool, fn, args, kwargs)), plain)

    _wrap(tool, functions, Guard(effect, names, functions if has_a_function else (None, None)), call)


def _wrap(tool: BaseTool, functions: tuple[Fn | None, Fn | None], guard: Guard, call: Fn) -> None:
    sync, coroutine = functions

    def run(*args: Any, **kwargs: Any) -> Any:
        return call(sync, args, kwargs, False)

    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await call(coroutine, args, kwargs, True)

    for slot, fn, wrapper in zip(slots_of(tool), functions, (run, arun), strict=True):
        if fn:
            vars(wrapper)[_MARK] = guard
            vars(tool)[slot] = like(fn, wrapper)


def _by_name(tool: BaseTool, fn: Fn, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A `Tool`, and any tool that is invoked with a string, gets its argument by position."""
    names = [declare.input_name(fn)] if isinstance(tool, Tool) else signature(fn).parameters
    return {**dict(zip(names, args, strict=False)), **kwargs}


class _Stray:
    """A call that no middleware has routed."""

    def __init__(self, tool: BaseTool, effect: Effect[..., Any], given: dict[str, Any]) -> None:
        span = graphs.here()
        self.tool, self.effect, self.given = tool, effect, given
        self.call_id = span.call_id if span else None
        self.run = span.caller() if span and span.is_tool and not _serves_an_effect(span) else None
        self.response = next((graph.response for graph in span.graphs()), None) if span else None
        self.joins = self.run if turn_under_way() is None else None  # its context has no turn, but its graph has
        # The id of the gated model's own call, if a node with no wrapper is making it.
        self.asked = self.joins.expected_as(tool.name, self.call_id) if self.joins else None

    def runtime(self) -> ToolRuntime[Any, Any] | None:
        with suppress(RuntimeError, LookupError, AttributeError):  # outside a graph
            config, runtime = get_config(), get_runtime()
            read, span = config["configurable"].get("__pregel_read_state"), graphs.here()
            state = read() if read else span and span.node_input()
            call_id = self.asked or self.call_id
            return ToolRuntime(state, runtime.context, config, runtime.stream_writer, call_id, runtime.store)
        return None

    def procedure(self) -> Procedure[Reply] | None:
        """None if the tool's function may simply run."""
        contract = contract_of(self.effect)
        context = calls.Context(runtime := self.runtime(), self.given, contract)
        if self.joins and self.asked and (name := self.joins.route(self.tool)):
            return self.joins.send(name, self.asked, self.given, context.runtime)
        self.asked = None

        def supply(wanted: Mapping[str, Injected]) -> dict[str, Any]:
            return {name: context.value(name, injected) for name, injected in wanted.items()}

        if (found := turn_under_way()) and (theirs := found[0].runtime.contracts.get(contract.name)):
            origins.check(theirs, self.tool, next(filter(None, own_functions(self.tool)), None))
        asked = history.asked_in(runtime.state, self.call_id) if runtime else None
        call = stray(self.effect, calls.relayed(contract, self.given, asked), self.call_id, supply)
        if call is None:
            return None
        call = self._after_refusals(call)
        return self.response.in_order(self.call_id, call) if self.response and self.call_id else call

    def _after_refusals(self, call: Procedure[Reply]) -> Procedure[Reply]:
        if self.run:
            yield from self.run.refuse_noticed()
        return (yield from call)

    @contextmanager
    def entered(self, *, is_async: bool) -> Iterator[None]:
        joining = self.joins.around_tool() if self.joins else nullcontext()
        filtered = filtering(filters.of_agent(graphs.here()))
        with joining, filtered, declare.traced(self.given), setting(declare.awaited, is_async):
            yield

    def returned(self, reply: Reply) -> Any:
        if self.asked and not self.call_id:  # the node makes the message, from whatever the tool returns
            reply = reply._replace(is_error=False)
        value = calls.returned(self.tool, reply, self.call_id)
        return f"{value}\n{reply.remarks}" if reply.ran and reply.remarks and isinstance(value, str) else value


def _stray(call: _Stray, plain: Callable[[], Any]) -> Any:
    with call.entered(is_async=False):
        if (procedure := call.procedure()) is None:
            return plain()
        return call.returned(call.joins.drive(procedure) if call.joins and call.asked else drive_stray(procedure))


async def _astray(call: _Stray, plain: Callable[[], Any]) -> Any:
    with call.entered(is_async=True):
        if (procedure := call.procedure()) is None:
            return await plain()
        driven = call.joins.adrive(procedure) if call.joins and call.asked else adrive_stray(procedure)
        return call.returned(await driven)
