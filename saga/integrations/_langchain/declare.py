"""Turns a LangChain tool into the function, schema and envelope of an effect."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from inspect import Parameter
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

from langchain_core.callbacks import AsyncCallbackManagerForToolRun
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool, Tool, ToolException
from langgraph.types import Command
from pydantic import BaseModel, PydanticUserError

from ...effects import refusals
from ...effects.contract import Contract
from ...effects.injection import recognise
from ...effects.outcomes import Unknown
from ...effects.signatures import Function, signature
from ...effects.toolsets import Source
from .._run import setting
from . import mcp

Fn = Callable[..., Any]

TRACING = ("run_manager", "callbacks")
"""LangChain passes these by name. They are hidden from the effect, so that a worker can send it without them."""

awaited: ContextVar[bool] = ContextVar("saga.langchain.awaited", default=False)
"""The agent was invoked asynchronously, so a tool that has both forms runs its coroutine."""
_tracing: ContextVar[Mapping[str, Any] | None] = ContextVar("saga.langchain.tracing", default=None)


@contextmanager
def traced(given: Mapping[str, Any]) -> Iterator[None]:
    """Give the `TRACING` arguments to a call that runs now. One that is staged outlives the run that they are for."""
    values = {name: given[name] for name in TRACING if name in given}
    try:
        with setting(_tracing, values):
            yield
    finally:
        values.clear()


def slots_of(tool: BaseTool) -> tuple[str, str]:
    """The names of the attributes that hold its sync and async functions."""
    has_fields = type(tool)._run in (StructuredTool._run, Tool._run)
    return ("func", "coroutine") if has_fields else ("_run", "_arun")


def functions_of(tool: BaseTool) -> tuple[Fn | None, Fn | None]:
    sync, coroutine = (getattr(tool, slot) for slot in slots_of(tool))
    inherited = getattr(coroutine, "__func__", None) in (vars(BaseTool)["_arun"], vars(StructuredTool)["_arun"])
    return sync, None if inherited else coroutine


def like(fn: Fn, wrapper: Fn) -> Fn:
    """Give a wrapper the signature and annotations of `fn`, from which LangChain learns what to inject."""
    functools.update_wrapper(wrapper, fn, updated=())
    if isinstance(fn, functools.partial):
        wrapper.__annotations__ = getattr(fn.func, "__annotations__", {})
    return wrapper


def source_of(tool: BaseTool, sync: Fn | None, coroutine: Fn | None) -> Source:
    """`sync` and `coroutine` are the tool's own functions."""
    main = sync or coroutine
    if main is None:
        raise TypeError(f"the tool {tool.name!r} has neither a func nor a coroutine")

    # One form may take the config, and the other not.
    context = {name: it for fn in (sync, coroutine) if fn for name, it in _hints(fn).items() if it is RunnableConfig}

    def run(*args: Any, **arguments: Any) -> Any:
        fn = coroutine if coroutine and (awaited.get() or not sync) else main
        arguments = {
            name: it for name, it in arguments.items() if name not in context or name in signature(fn).parameters
        }
        with _errors_of(tool):
            value = _apply(fn, args, arguments, by_position=isinstance(tool, Tool))
        return finish(fn, value) if inspect.iscoroutine(value) else value

    async def finish(fn: Fn, call: Coroutine[Any, Any, Any]) -> Any:
        with _errors_of(tool):
            return await mcp.on_its_loop(fn, call)

    async def arun(*args: Any, **arguments: Any) -> Any:
        value = run(*args, **arguments)
        return await value if inspect.isawaitable(value) else value

    fn = like(main, arun if not sync or Function(main).is_async else run)
    envelope = _content if tool.response_format == "content_and_artifact" else None
    own = signature(main)
    returns = Any if envelope else own.return_annotation  # an artifact can be of any class
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=context[name]) for name in context.keys() - own.parameters
    ]
    parameters = sorted([*_parameters(tool, main, own.parameters), *added], key=lambda parameter: parameter.kind)
    if (ours := own.replace(parameters=parameters, return_annotation=returns)) != own:
        fn.__signature__ = ours  # type: ignore[attr-defined]
    schema = tool.args_schema if isinstance(tool.args_schema, dict) and not isinstance(tool, Tool) else None
    return Source(tool.name, fn, tool.description, schema, envelope)


def _content(reply: Any) -> Any:
    return reply[0] if isinstance(reply, tuple) and len(reply) == 2 else reply


def _apply(fn: Fn, args: tuple[Any, ...], arguments: dict[str, Any], *, by_position: bool) -> Any:
    taken, given = signature(fn).parameters, _tracing.get() or {}
    for name in TRACING:
        if name in taken:
            value = given.get(name)
            needs_sync = isinstance(value, AsyncCallbackManagerForToolRun) and not inspect.iscoroutinefunction(fn)
            arguments[name] = value.get_sync() if value and needs_sync else value
    if by_position and not args:
        args = (arguments.pop(input_name(fn) if input_name(fn) in arguments else next(iter(arguments))),)
    return fn(*args, **arguments)


def input_name(fn: Fn) -> str:
    """The name of the one argument of a `Tool`, which passes it by position."""
    first = next(iter(signature(fn).parameters.values()), None)
    return first.name if first and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD) else "tool_input"


@contextmanager
def _errors_of(tool: BaseTool) -> Iterator[None]:
    try:
        yield
    except ToolException as error:
        if mcp.is_a_lost_reply(error):
            raise Unknown(f"its server gave no result ({type(error.__cause__).__name__})") from error
        words: Any = tool.handle_tool_error
        if callable(words):
            words = words(error)
        if words and isinstance(words, str):
            error.args = (words,)  # all that the application lets a model see of it
        raise


def _parameters(tool: BaseTool, fn: Fn, own: Mapping[str, Parameter]) -> Iterator[Parameter]:
    """Those of `fn`, with the types and defaults of the `args_schema` whose values it really gets."""
    model = _model_of(tool)
    fields = model.model_fields if model else {}
    hints = _hints(fn)
    if isinstance(tool, Tool) and input_name(fn) not in own:
        yield Parameter(input_name(fn), Parameter.POSITIONAL_OR_KEYWORD)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    unnamed = [Parameter(name, Parameter.KEYWORD_ONLY) for name in fields if takes_any and name not in own]
    for parameter in (*own.values(), *unnamed):
        name = parameter.name
        if name in TRACING or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if model and name in fields and not recognise(hints.get(name)):
            parameter = _as_in_schema(parameter, hints.get(name), model)
        yield parameter


def _as_in_schema(parameter: Parameter, hint: Any, model: type[BaseModel]) -> Parameter:
    field = model.model_fields[parameter.name]
    marker = next(filter(recognise, [field.annotation, *field.metadata]), None)
    if marker or parameter.name == "runtime":
        return parameter.replace(annotation=Annotated[Any, marker or InjectedToolArg])
    declared: Any = field.annotation
    if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty and not field.is_required():
        parameter = parameter.replace(default=field if field.default_factory else field.default)
    if _converts(declared):
        return parameter.replace(annotation=Any)
    none_by_default = field.default is None and parameter.default is not None
    if none_by_default or _converts(hint) or _has_a_validator(model, parameter.name):
        return parameter.replace(annotation=declared | Any)  # LangChain has made the value, of whatever type
    is_the_same = declared == (get_args(hint)[0] if get_origin(hint) is Annotated else hint)
    return parameter if is_the_same else parameter.replace(annotation=declared)


def _model_of(tool: BaseTool) -> type[BaseModel] | None:
    schema = None if isinstance(tool, Tool) else tool.args_schema
    return schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None


def _hints(fn: Fn) -> dict[str, Any]:
    with suppress(NameError, TypeError):
        return get_type_hints(fn.func if isinstance(fn, functools.partial) else fn, include_extras=True)
    return {}


def _has_a_validator(model: type[BaseModel], name: str) -> bool:
    return any({name, "*"} & {*it.info.fields} for it in model.__pydantic_decorators__.field_validators.values())


def _converts(hint: Any) -> bool:
    """Whether validating a value a second time could change it again."""
    is_validator = type(hint).__module__ == "pydantic.functional_validators"
    return is_validator or any(map(_converts, get_args(hint)))


def complete(contract: Contract, tool: BaseTool) -> None:
    """Add to a tool's contract what no option says."""
    # A read whose `ToolException` is meant for the model is not retried. For a write, that error proves nothing.
    if contract.read_only and tool.handle_tool_error and not contract.do.refuses:
        contract.do.refuses = refusals.parse(ToolException)
    if contract.input_schema is None and _model_of(tool):
        with suppress(PydanticUserError):
            contract.input_schema = cast("type[BaseModel]", tool.tool_call_schema).model_json_schema()


def send_commands_at_once(contract: Contract) -> None:
    """Only the graph that is running can apply a `Command`, so its tool is not staged unless its contract says so."""
    by_default = contract.stageable is None and contract.waits_for_commit and not contract.approval
    if by_default and _returns_a_command(contract.do.function):
        contract.stageable = False


def _returns_a_command(function: Function) -> bool:
    """By its annotation or, if it has none, by its code."""
    returns = signature(function.fn).return_annotation
    if returns is not Parameter.empty:
        return _has_command(function.hint(returns))
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function.inner)
        return any(value is Command for value in (*names.globals.values(), *names.nonlocals.values()))
    return False


def _has_command(hint: Any) -> bool:
    return (get_origin(hint) or hint) is Command or any(map(_has_command, get_args(hint)))
