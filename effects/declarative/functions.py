"""A table for a tool that is a Python function.

The effect's function stays the tool itself, so its signature, its arguments and its result are as without the table.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from .. import envelopes, refusals, replies
from ..call import Call
from ..contract import Action
from ..declare import Effect
from ..lost import Lost
from ..outcomes import Absent, Failure, NotSent, Partial, Pending, Refusal, Rejected, Unknown, describe
from ..parameters import Parameters
from ..probe_by import Seen
from ..values import Encoder, Shape, Unstorable, store_with_classes
from . import running, templates, views
from .arguments import Json
from .mistakes import steps
from .tables import Contract, Errors, Look, Probe, Snapshot, Step, Terms
from .templates import Unmapped
from .tool import NoReply, Tool, ToolError, Work, offered_schema

_NOT_FOUND = re.compile(r"not.?found|no such|does not exist|\b404\b", re.IGNORECASE)
_STARTS_WITH_WORDS = re.compile(r"(?:\(\?i\))?\^?(?:\((?:\?:)?)?\w\w")


@dataclass(frozen=True)
class Callee:
    """A tool of the set, as a table calls it: with all its arguments, and judged by its own options."""

    name: str
    action: Action
    schema: Json | None

    @cached_property
    def parameters(self) -> Parameters:
        parameters = Parameters(self.action.function)
        parameters.schema = self.schema
        return parameters

    @property
    def description(self) -> Json:
        """As MCP has it. Of a signature it gives only the names."""
        shapes, defaults = self.parameters.shapes, self.parameters.defaults
        own = {
            "properties": {name: {} for name in shapes},
            "required": [name for name in shapes if name not in defaults],
            "additionalProperties": self.parameters.extra is not None,
        }
        return {"name": self.name, "inputSchema": own if self.schema is None else self.schema}

    @property
    def needs_its_run(self) -> list[str]:
        """What a framework injects, and it has no default for. An undo or a probe may run in any worker."""
        taken = self.action.function.signature.parameters
        return [name for name in self.parameters.injected if taken[name].default is taken[name].empty]

    def part_of(self, reply: Any) -> Any:
        """A reply without what is the application's, such as an artifact."""
        if isinstance(reply, Pending | Partial | BaseException):
            return reply
        return envelopes.reply_in(self.action.envelope(reply) if self.action.envelope else reply)


class _Described(Mapping[str, Json]):
    """Reads a tool's annotations only if a table names it, since they may name classes that come later."""

    def __init__(self, callees: Mapping[str, Callee]) -> None:
        self._callees = callees

    def __getitem__(self, name: str) -> Json:
        return self._callees[name].description

    def __iter__(self) -> Any:
        return iter(self._callees)

    def __len__(self) -> int:
        return len(self._callees)


class _Kept(Shape):
    """What a snapshot keeps. It has no annotation, so the classes of its enums and models are stored with it."""

    def store(self, value: Any, encoder: Encoder | None = None, *, argument: bool = False) -> Any:
        try:
            return super().store(value)
        except Unstorable:
            return store_with_classes(self, value)


_KEPT = _Kept(Any)


class FunctionError(ToolError):
    """What a function raised, or a reply that says it failed. `meaning` is what it is if no pattern matches."""

    def __init__(self, answer: Any, meaning: Exception | None = None) -> None:
        is_raised = isinstance(answer, Exception)
        super().__init__(describe(answer if is_raised else views.text_of(answer)))
        self.answer = answer
        self.meaning = meaning or (answer if is_raised else None)

    def matches(self, patterns: Sequence[str]) -> bool:
        answer = self.answer if isinstance(self.answer, Exception) else views.text_of(self.answer)
        return any(refusals.matches_pattern(pattern, answer) for pattern in patterns)


class FunctionTool(Tool):
    def __init__(self, name: str, contract: Contract, callees: Mapping[str, Callee], shared: Errors, server: str):
        super().__init__(name, contract, _Described(callees), shared, server)
        self.callees = callees

    @property
    def own(self) -> Callee:
        return self.callees[self.name]

    # Values.

    def values(self, call: Call) -> Json:
        result = call.result.value if isinstance(call.result, Partial) else call.result
        return {
            "args": {name: views.view(value) for name, value in call.args.items()},
            "before": views.view(call.before),
            "result": None if isinstance(result, Lost | None) else views.of_reply(self.own.part_of(result)),
        }

    def seen(self, reply: Any) -> Json:
        return {"reply": views.of_reply(reply), "text": views.text_of(reply)}

    def given(self, call: Call) -> Collection[str]:
        defaults = self.own.parameters.defaults
        return {name for name, it in call.args.items() if not (name in defaults and it is defaults[name])}

    def fill(self, step: Contract | Step, call: Call, untouched: Collection[str] = ()) -> tuple[Json, Json, str | None]:
        if isinstance(call.result, Lost) and ("result",) in templates.reads(step.arguments):
            raise Unmapped(f"the reply of {self.name} was lost. Give its probe a result, or work from args")
        return super().fill(step, call, untouched)

    def complete(self, tool: str, step: Contract | Step, arguments: Json) -> Json:
        """A function cannot be left without an argument that has no default, so that one is None."""
        parameters = self.callees[tool].parameters
        needed = (step.arguments.keys() & parameters.shapes.keys()) - parameters.defaults.keys()
        return dict.fromkeys(needed) | dict(views.original(arguments))

    def misfit(self, tool: str, arguments: Json) -> str | None:
        try:
            self.callees[tool].parameters.validate(arguments)
        except ValueError as error:
            return str(error)
        return None

    def _added(self, call: Call) -> Json:
        arguments = self.own.parameters.validate(self.request(call)[0])
        return {name: arguments[name] for name in self.contract.arguments if name in arguments}

    # Errors.

    def error_in(self, reply: Any) -> ToolError:
        return FunctionError(reply)

    def unexplained(self, error: ToolError) -> Exception:
        assert isinstance(error, FunctionError)
        quoted = "" if self.contract.sensitive else f" ({error})"
        return error.meaning or replies.FailedReply(f"its reply says it failed{quoted}", error.answer)

    def tries_again(self, terms: Terms, error: ToolError) -> bool:
        return isinstance(getattr(error, "meaning", None), NotSent) or super().tries_again(terms, error)

    def accept(self, terms: Terms, reply: Any, call: Call) -> Any:
        """A function has no way to mark its text as an error, so text that opens with a pattern's words is one."""
        if terms.error_if is None and isinstance(reply, str):
            patterns = (*terms.no_effect, *terms.try_again, *self.shared.no_effect, *self.shared.try_again)
            if any(_STARTS_WITH_WORDS.match(it) and re.match(it, reply.lstrip()) for it in patterns):
                raise self.error_in(reply)
        return super().accept(terms, reply, call)

    def _classifier(self, made: Effect[..., Any]) -> Callable[[Any], Any]:
        """The table's `error_if` and patterns, and then the `classify` that the tool has besides."""
        contract, action, theirs = self.contract, made._action, made._action.classify

        def classify(answer: Any) -> Any:
            reply = self.own.part_of(answer)
            call = Call("", _serves=None if made._contract.read_only else (made._contract, "do"))
            try:
                if isinstance(reply, Exception):
                    raise FunctionError(reply)
                self.accept(contract, reply, call)
            except FunctionError as error:
                verdict = self.judge(contract, error, only_attempt=True)
                if isinstance(verdict, Rejected) and verdict is not error.meaning:
                    return refusals.match((lambda _: True,), reply, action.function) or Refusal(error)
                if isinstance(verdict, NotSent):
                    return verdict
                if not isinstance(reply, Exception) and (contract.error_if or not replies.sign_in(reply, call)):
                    raise refusals.match(action.refuses, reply, action.function) or verdict from None
            else:
                if contract.error_if is not None and not isinstance(reply, Pending | Partial):
                    return refusals.match(action.refuses, reply, action.function) or answer
            return theirs(answer) if theirs else None

        return classify

    # Calls of other tools.

    def function(self, work: Work, calls: Sequence[Step]) -> Callable[[Call], Any]:
        return running.function(work, is_async=any(self.callees[it.tool].action.function.is_async for it in calls))

    async def send_step(self, step: Step, arguments: Json, meta: Json, call: Call) -> Any:
        callee = self.callees[step.tool]
        action, parameters = callee.action, callee.parameters
        inner = replace(call, args=parameters.validate(arguments), _stored=None, _injected=None)
        try:
            answer = await running.call(action.function, partial(parameters.apply, action.function.fn, inner))
        except Exception as error:
            answer = error
        if not isinstance(step, Look):
            return _as_declared(callee, answer, call)
        if isinstance(answer, Exception):
            if isinstance(answer, Failure | Unknown) or not refusals.is_in_doubt(answer):
                raise FunctionError(answer)
            raise answer
        reply = callee.part_of(answer)
        if _failure_in(answer, callee, call):
            error_reply = FunctionError(reply)
            if isinstance(step, Snapshot) or error_reply.matches(step.missing):
                raise error_reply
            return _Failed(reply)
        return reply

    async def finish(self, reply: Any, call: Call) -> Any:
        if isinstance(reply, Pending | Partial):
            raise NoReply("a step said that it is not finished")
        return None if isinstance(reply, Absent) else reply

    async def snapshot(self, snapshot: Snapshot, call: Call) -> Any:
        kept = await super().snapshot(snapshot, call)
        try:
            _KEPT.store(before := views.original(kept))
        except ValueError:  # an object that the journal cannot hold is kept as its fields, and the properties in use
            for used in templates.reads([step.arguments for _, step in steps(self.contract)]):
                if used[0] == "before" and used[1:] and isinstance(kept, dict):
                    kept.get(used[1])
            return views.original(kept, objects=False)
        return before

    def add_probe(self, target: Any, terms: Terms) -> None:
        if terms.probe:
            fn = self.function(partial(self._probe, terms.probe, terms is self.contract), [terms.probe])
            target.probe(**self.probe_timing(terms))(fn)

    async def _probe(self, probe: Probe, is_own: bool, call: Call) -> Any:
        accepted = call.handle if is_own and call.result is None else None  # it has the id to ask after, and to undo by
        asking = call if accepted is None else replace(call, result=accepted)
        reply = await self.look(probe, asking)
        if isinstance(reply, _Failed):
            return self._verdict_on_an_error(probe, self.scope(asking), reply.reply)
        scope = self.scope(asking) | self.seen(reply)
        if verdict := self.verdict(probe, scope):
            return verdict
        if not is_own or call.result is not None:
            return Seen(reply)
        if probe.result is not None:
            return self._as_result(views.original(templates.render(probe.result, scope)), call)
        if accepted is not None:
            return self._as_result(accepted, call)
        return self._as_result(reply, call) if isinstance(scope["reply"], dict | list) else Seen(None)

    def _verdict_on_an_error(self, probe: Probe, scope: Json, reply: Any) -> Any:
        """A read that failed shows nothing, unless it says "not found", or the table foresaw its words."""
        seen = self.seen(reply)
        if probe.rejected and templates.holds(probe.rejected, scope | seen):
            return self.verdict(probe, scope | seen)
        if not _NOT_FOUND.search(seen["text"]):
            raise Unknown(f"{probe.tool} failed: {describe(seen['text'])}")
        return self.verdict(probe, scope | seen | {"reply": None}) or Seen(None)

    def _as_result(self, value: Any, call: Call) -> Any:
        """A probe's answer in place of a lost reply, if it has the type that the tool returns."""
        shape = self.own.action.function.result
        as_text = [json.dumps(value, default=str)] if isinstance(value, dict | list) else []
        for candidate in (value, *as_text):
            try:
                return replies.vouch(call, shape.validate(candidate))
            except ValueError:
                continue
        return Seen(None)

    def attach(self, made: Effect[..., Any]) -> None:
        contract = self.contract
        super().attach(made)
        if made._contract.snapshot:
            made._contract.snapshot.result = _KEPT
        if contract.error_if is not None or any(it.no_effect or it.try_again for it in (contract, self.shared)):
            made._action.classify = self._classifier(made)
        if contract.arguments:
            hidden = [name for name, value in contract.arguments.items() if not isinstance(value, dict)]
            parameters = made._contract.parameters
            parameters.add_at_sending(hidden, self._added)
            if self.own.schema is not None:
                schema = made._contract.input_schema = offered_schema(self.own.description, contract)
                merged_later = dict.fromkeys(contract.arguments, True)
                parameters.schema = schema | {"properties": schema.get("properties", {}) | merged_later}


@dataclass(frozen=True)
class _Failed:
    """A probe's read replied with an error."""

    reply: Any


def _failure_in(answer: Any, callee: Callee, call: Call) -> bool:
    """Whether a read's reply says that the read itself failed. A flag that is off, or a record's status, does not."""
    opened = callee.action.envelope(answer) if callee.action.envelope else answer
    sign = None if isinstance(opened, bool | Pending | Absent) else replies.sign_in(opened, call)
    return bool(sign and sign.says == "failed" and not sign.of_a_record)


def _as_declared(callee: Callee, answer: Any, call: Call) -> Any:
    """The reply of an undo's or a confirm's step, by the `classify` and `refuses` of the tool that it calls."""
    action, reply = callee.action, callee.part_of(answer)
    if isinstance(answer, Failure):
        raise FunctionError(answer)
    verdict = action.classify and replies.verdict_on(answer, action.classify, call)
    if verdict is None:
        verdict = refusals.match(action.refuses, reply, action.function)
    if isinstance(verdict, Exception):
        raise FunctionError(reply, verdict)
    if verdict is not None:
        return replies.vouch(call, callee.part_of(verdict))
    marked = envelopes.contents(answer)
    if isinstance(answer, Exception) or (marked and marked.is_error):
        raise FunctionError(reply)
    return reply
