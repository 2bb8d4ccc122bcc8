"""A table for a tool that is a Python function.

The effect's function stays the tool itself, so its signature, its arguments and its result are as without the table.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from .. import envelopes, refusals, replies
from ..call import Call
from ..contract import Action
from ..declare import Effect
from ..envelopes import Served
from ..lost import Lost
from ..outcomes import Absent, Failure, NotSent, Partial, Pending, Refusal, Rejected, Unknown, describe
from ..parameters import Parameters
from ..probe_by import Seen
from ..shapes import Shape, store_with_classes
from ..values import Encoder, Unstorable
from . import running, served, templates, views
from .arguments import Json
from .mistakes import steps
from .tables import Contract, Errors, Look, Probe, Snapshot, Step, Terms
from .templates import Unmapped
from .tool import FOR_A_MODEL, NoReply, Tool, ToolError, Work, offered_schema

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

    @property
    def is_served(self) -> bool:
        return served.is_served(self.action.function.fn)

    def with_reply(self, part: Any, answer: Any) -> Any:
        """The part, with the server's own reply beside it if the tool is an MCP server's."""
        if not self.is_served or isinstance(part, Pending | Partial | Absent | BaseException):
            return part
        return Served(part, served.reply_in(answer))

    def rendered(self, reply: Any) -> str | None:
        return envelopes.rendered(reply, self.action.function.rendering)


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

    def __init__(self, answer: Any, meaning: Exception | None = None, *, of: Callee | None = None) -> None:
        is_raised, text = isinstance(answer, Exception), of.rendered(answer) if of else None
        super().__init__(describe(answer if is_raised else views.text_of(answer) if text is None else text))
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
        result = None if isinstance(result, Lost) else result
        values = {"args": {name: views.view(value) for name, value in call.args.items()}}
        snapshot = self.contract.snapshot
        if snapshot and self.callees[snapshot.tool].is_served:
            values |= served.before(snapshot.keep, call.before)
        else:
            values["before"] = views.view(call.before)
        if self.own.is_served and result is not None:
            return values | served.named("result", served.reply_in(result))
        return values | {"result": None if result is None else views.of_reply(self.own.part_of(result))}

    def seen(self, reply: Any) -> Json:
        if isinstance(reply, Served):
            return served.named("reply", reply.reply) | {"text": served.text_of(reply.reply)}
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
        return FunctionError(envelopes.output_of(reply), of=self.own)

    def unexplained(self, error: ToolError) -> Exception:
        assert isinstance(error, FunctionError)
        quoted = "" if self.contract.sensitive else f" ({error})"
        return error.meaning or replies.FailedReply(f"its reply says it failed{quoted}", error.answer)

    def tries_again(self, terms: Terms, error: ToolError) -> bool:
        return isinstance(getattr(error, "meaning", None), NotSent) or super().tries_again(terms, error)

    def accept(self, terms: Terms, reply: Any, call: Call) -> Any:
        """A function has no way to mark its text as an error, so text that opens with a pattern's words is one."""
        if terms.error_if is None and isinstance(text := envelopes.output_of(reply), str):
            patterns = (*terms.no_effect, *terms.try_again, *self.shared.no_effect, *self.shared.try_again)
            if any(_STARTS_WITH_WORDS.match(it) and re.match(it, text.lstrip()) for it in patterns):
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
                self.accept(contract, self.own.with_reply(reply, answer), call)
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
            with served.wanting_replies() if callee.is_served else nullcontext():
                answer = await running.call(action.function, partial(parameters.apply, action.function.fn, inner))
        except Exception as error:
            answer = error
        if not isinstance(step, Look):
            whole = callee.with_reply(part := _as_declared(callee, envelopes.output_of(answer), call), answer)
            return replies.vouch(call, whole) if replies.is_vouched(call, part) else whole
        if isinstance(answer, Exception):
            if isinstance(answer, Failure | Unknown) or not refusals.is_in_doubt(answer):
                raise FunctionError(answer)
            raise answer
        reply = callee.part_of(answer)
        if _failure_in(answer, callee, call):
            error_reply = FunctionError(reply, of=callee)
            if isinstance(step, Snapshot) or error_reply.matches(step.missing):
                raise error_reply
            return _Failed(callee.with_reply(reply, answer))
        return callee.with_reply(reply, answer)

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
        scope, part = self.scope(asking) | self._seen_by(probe, reply), envelopes.output_of(reply)
        if verdict := self.verdict(probe, scope):
            return verdict
        if not is_own or call.result is not None:
            return Seen(part)
        if probe.result is not None:
            return self._as_result(views.original(self.stand_in(probe, scope)), call)
        if accepted is not None:
            return self._as_result(accepted, call)
        if not isinstance(scope["reply"], dict | list):
            return Seen(None)
        return self._as_result(reply if self.own.is_served and self._reads_its_reply else part, call)

    def _seen_by(self, probe: Probe, reply: Any) -> Json:
        text = self.callees[probe.tool].rendered(reply)
        return self.seen(reply) | ({} if text is None else {FOR_A_MODEL: text})

    def _verdict_on_an_error(self, probe: Probe, scope: Json, reply: Any) -> Any:
        """A read that failed shows nothing, unless it says "not found", or the table foresaw its words."""
        seen = self._seen_by(probe, reply)
        if probe.rejected and templates.holds(probe.rejected, scope | seen):
            return self.verdict(probe, scope | seen)
        if not _NOT_FOUND.search(seen["text"]):
            raise Unknown(f"{probe.tool} failed: {describe(seen.get(FOR_A_MODEL, seen['text']))}")
        texts = {name: it for name, it in seen.items() if not name.startswith("reply")}
        return self.verdict(probe, scope | texts | {"reply": None}) or Seen(None)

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

    @cached_property
    def _reads_its_reply(self) -> bool:
        contract = self.contract
        used: list[Any] = [*contract.writes, *contract.reads]
        for _, step in steps(contract):
            used += [step.arguments, *([step.found, step.pending, step.rejected] if isinstance(step, Probe) else [])]
        return bool(contract.error_if) or ("result",) in templates.reads(used)

    def attach(self, made: Effect[..., Any]) -> None:
        contract, action = self.contract, made._action
        super().attach(made)
        if self._reads_its_reply and served.keep_replies(action.function.fn) and action.classify:
            action.classify = partial(_on_the_output, action.classify)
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


def _on_the_output(classify: Callable[[Any], Any], answer: Any) -> Any:
    verdict = classify(output := envelopes.output_of(answer))
    return answer if verdict is output and output is not None else verdict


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
        raise FunctionError(reply, verdict, of=callee)
    if verdict is not None:
        return replies.vouch(call, callee.part_of(verdict))
    marked = envelopes.contents(answer)
    if isinstance(answer, Exception) or (marked and marked.is_error):
        raise FunctionError(reply, of=callee)
    return reply
