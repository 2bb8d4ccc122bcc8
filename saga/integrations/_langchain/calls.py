"""One call of a LangChain tool as a call of an effect: its arguments, its injected context and its reply."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from ...effects.contract import Contract
from ...effects.injection import Injected
from ...effects.signatures import signature
from .._run import Relayed, Reply
from . import filters, graphs
from .declare import TRACING
from .history import BY_THE_TURN


class Context(NamedTuple):
    """Where a call's injected parameters come from."""

    runtime: ToolRuntime[Any, Any] | None
    given: Mapping[str, Any]  # what LangChain passed to the tool's function, if this process saw the call
    contract: Contract | None

    def value(self, name: str, injected: Injected) -> Any:
        if name in self.given:
            return self.given[name]
        own = signature(self.contract.do.function.fn).parameters.get(name) if self.contract else None
        runtime, field = self.runtime, getattr(injected.marker, "field", None)
        if runtime and injected.kind == "InjectedState":
            if not field or field in runtime.state:
                return runtime.state[field] if field else runtime.state
        elif runtime and (injected.kind != "InjectedToolArg" or name == "runtime"):
            values = {"RunnableConfig": runtime.config, "InjectedStore": runtime.store, "BaseRunManager": None}
            return (values | {"InjectedToolCallId": runtime.tool_call_id}).get(injected.kind, runtime)
        if own and own.default is not own.empty:
            return own.default
        raise LookupError(f"nothing here can supply {name}; take it from ToolRuntime or call.deps")


def arguments_of(contract: Contract | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """What LangChain passed to the function, less what it injected."""
    if contract is None:
        return dict(given)
    hidden = {*contract.parameters.injected, *TRACING} - contract.parameters.shapes.keys()
    hidden -= (contract.input_schema or {}).get("properties", {}).keys()
    return {name: value for name, value in given.items() if name not in hidden}


def relayed(contract: Contract | None, given: Mapping[str, Any], asked: Mapping[str, Any] | None) -> Relayed:
    """For the call that is running. `asked` are its arguments in the model's history."""
    arguments = arguments_of(contract, given)
    if asked and len(asked) == len(arguments) == 1 and [*asked.values()] == [*arguments.values()]:
        asked = arguments  # a `Tool` has another name for its one argument
    return Relayed(arguments, asked, filters.on_the_way(graphs.here()))


def returned(tool: BaseTool, reply: Reply, call_id: str | None) -> Any:
    """What the tool's function returns to LangChain."""
    if reply.ran:
        return reply.value
    if reply.is_error and call_id is None:
        raise ToolException(reply.text)
    content: Any = reply.text
    if reply.is_error:
        marks = {BY_THE_TURN: True}
        content = ToolMessage(content, tool_call_id=call_id, name=tool.name, status="error", response_metadata=marks)
    elif call_id and isinstance(reply.value, Command):
        content = _replayed(reply.value, call_id) or content
    return (content, None) if tool.response_format == "content_and_artifact" else content


def _replayed(command: Command[Any], call_id: str) -> Command[Any] | None:
    """The `Command` of an earlier call that this one repeats, if it hands over or has not been applied."""
    messages = command.update.get("messages") if isinstance(command.update, dict) else None
    if not isinstance(messages, list):
        return command if command.goto else None
    if any(getattr(it, "tool_call_id", None) == call_id for it in messages):
        return command
    if not command.goto:
        return None
    asked = {call["id"] for it in messages if isinstance(it, AIMessage) for call in it.tool_calls}
    again = {"tool_call_id": call_id, "id": None}
    messages = [
        it.model_copy(update=again) if isinstance(it, ToolMessage) and it.tool_call_id not in asked else it
        for it in messages
    ]
    return dataclasses.replace(command, update={**(command.update or {}), "messages": messages})


def with_remarks(output: Any, remarks: str, call_id: str | None) -> Any:
    """Add what the model must be told to the message that answers the call."""
    if not remarks:
        return output
    if isinstance(output, list):
        return [with_remarks(it, remarks, call_id) for it in output]
    if isinstance(output, Command) and isinstance(output.update, dict) and "messages" in output.update:
        messages = with_remarks(output.update["messages"], remarks, call_id)
        return dataclasses.replace(output, update={**output.update, "messages": messages})
    if isinstance(output, ToolMessage) and output.tool_call_id == call_id:
        content = output.content
        more = f"{content}\n{remarks}" if isinstance(content, str) else [*content, {"type": "text", "text": remarks}]
        return output.model_copy(update={"content": more})
    return output
