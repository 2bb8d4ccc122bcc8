"""What a table means: its options, and the calls of other tools that are its snapshot, probe, undo and confirm.

A subclass says how a tool is called and how its reply is read. Every rule about outcomes is the coordinator's: this
only reports them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from functools import partial
from inspect import Parameter, Signature
from keyword import iskeyword
from typing import Any

from ..call import Call
from ..contract import Retry
from ..declare import Effect
from ..outcomes import Absent, Denied, Failure, NotSent, Partial, Pending, Rejected
from ..refs import Ref, find_in
from ..replies import sign_in, vouch
from . import served, templates
from .arguments import Filler, Json, declared
from .tables import Contract, Errors, FollowUp, Look, Probe, Snapshot, Step, Terms
from .templates import Unmapped, holds

Work = Callable[[Call], Coroutine[Any, Any, Any]]

FOR_A_MODEL = "text for a model"  # in a scope, if a reason must not quote all of `text`
_SAME_OPTIONS = ("read_only", "open_world", "stageable", "verify", "sensitive", "commutes")


class ToolError(Exception):
    """A tool answered, with an error."""

    def matches(self, patterns: Sequence[str]) -> bool:
        return any(re.search(pattern, str(self)) for pattern in patterns)


class NoReply(Exception):
    """A request may have reached the tool, and has no answer."""


def _merged(given: Mapping[str, Any], ours: Json) -> Json:
    both = {key for key in ours if isinstance(ours[key], dict) and isinstance(given.get(key), dict)}
    return {**given, **ours, **{key: _merged(given[key], ours[key]) for key in both}}


def offered_schema(tool: Json, contract: Contract) -> Json:
    """The input schema, less the arguments that the contract fills in."""
    schema, ours = dict(tool["inputSchema"]), {k for k, v in contract.arguments.items() if not isinstance(v, dict)}
    if "properties" in schema:
        schema["properties"] = {name: it for name, it in schema["properties"].items() if name not in ours}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if name not in contract.arguments]
    return schema


class Tool(ABC):
    """One tool with its table. `tools` describes each tool of the set as MCP does, and `shared` is for them all."""

    def __init__(self, name: str, contract: Contract, tools: Mapping[str, Json], shared: Errors, server: str) -> None:
        self.name, self.contract, self.tools, self.shared, self.server = name, contract, tools, shared, server

    @abstractmethod
    def function(self, work: Work, calls: Sequence[Step]) -> Callable[[Call], Any]:
        """A function for the coordinator to call, which does this work. It makes these calls."""

    @abstractmethod
    async def send_step(self, step: Step, arguments: Json, meta: Json, call: Call) -> Any:
        """The reply, or `Pending`. Raises `ToolError` for an error."""

    @abstractmethod
    async def finish(self, reply: Any, call: Call) -> Any:
        """The end of a step that may be pending, and has no journal entry of its own."""

    @abstractmethod
    def misfit(self, tool: str, arguments: Json) -> str | None:
        """How arguments break what a tool takes."""

    @abstractmethod
    def values(self, call: Call) -> Json:
        """`args`, `before` and `result`, as expressions see them."""

    @abstractmethod
    def seen(self, reply: Any) -> Json:
        """`reply` and `text`, as expressions see them."""

    @abstractmethod
    def error_in(self, reply: Any) -> ToolError:
        """The error that a reply turned out to be."""

    @abstractmethod
    def add_probe(self, target: Any, terms: Terms) -> None:
        """Attach what probe the effect, its undo or its confirm has by these terms."""

    def unexplained(self, error: ToolError) -> Exception:
        """What an error that no pattern matches amounts to."""
        return error

    def given(self, call: Call) -> Collection[str]:
        """The arguments that the caller chose."""
        return call.args.keys()

    def redact(self, text: str) -> str:
        return text

    # Arguments.

    def scope(self, call: Call) -> Json:
        return self.values(call) | {"key": call.key, "server": self.server}

    def fill(self, step: Contract | Step, call: Call, untouched: Collection[str] = ()) -> tuple[Json, Json, str | None]:
        """The arguments and `_meta` to send, and how the arguments break the tool's schema. Raises `Unmapped`."""
        snapshot, scope = self.contract.snapshot, self.scope(call)
        fields = {"result": declared(self.tools[self.name])}
        if snapshot and "keep" not in snapshot.model_fields_set:
            fields["before"] = declared(self.tools[snapshot.tool])
        filler = Filler(scope, fields, untouched)
        tool, given = (step.tool, {}) if isinstance(step, Step) else (self.name, scope["args"])
        for sparse in (False, True):
            arguments = self.complete(tool, step, _merged(given, filler.arguments(step.arguments, sparse=sparse)))
            if not (problem := self.misfit(tool, arguments)):
                break
        return arguments, filler.arguments(step.meta), problem

    def complete(self, tool: str, step: Contract | Step, arguments: Json) -> Json:
        """Arguments that expressions gave, as the tool is to get them."""
        return arguments

    def request(self, call: Call) -> tuple[Json, Json]:
        """The tool's own arguments and `_meta`. What it does not take is refused here, where that is sure."""
        try:
            arguments, meta, problem = self.fill(self.contract, call)
        except Unmapped as error:
            raise Denied(f"it was not sent: {error}") from None
        if problem:
            raise Denied(f"it was not sent, as its arguments do not fit: {problem}")
        return arguments, meta

    def check(self, call: Call) -> None:
        if not templates.reads([self.contract.arguments, self.contract.meta]) & {("before",)}:
            try:
                self.request(call)
            except Denied as error:
                raise Rejected(error.reason) from None

    # Errors.

    def tries_again(self, terms: Terms, error: ToolError) -> bool:
        return error.matches(terms.try_again + self.shared.try_again)

    def had_no_effect(self, terms: Terms, error: ToolError) -> bool:
        return error.matches(terms.no_effect + self.shared.no_effect)

    def judge(self, terms: Terms, error: ToolError, *, only_attempt: bool) -> Exception:
        if self.tries_again(terms, error):
            return NotSent(error)
        if self.had_no_effect(terms, error):
            # "Already exists" may be the work of an earlier attempt, so it speaks for this one alone.
            return Rejected(error) if only_attempt else Denied(error)
        return self.unexplained(error)

    def accept(self, terms: Terms, reply: Any, call: Call) -> Any:
        """Raise for a reply that is an error: by the contract's `error_if`, or with none, by the table of replies."""
        if isinstance(reply, Pending | Partial):
            return reply
        if terms.error_if is None:
            sign = sign_in(reply, call)
            if not (sign and sign.says == "failed"):
                return reply
        elif not (terms.error_if and holds(terms.error_if, self.seen(reply))):
            return vouch(call, reply)
        raise self.error_in(reply)

    # Calls of other tools.

    async def step(self, step: Step, call: Call, untouched: Collection[str] = ()) -> Any:
        try:
            arguments, meta, problem = self.fill(step, call, untouched)
        except Unmapped as error:
            raise Denied(f"{step.tool} was not sent: {error}") from None
        if problem:
            raise Denied(f"{step.tool} was not sent, as the arguments that the contract maps do not fit: {problem}")
        return await self.send_step(step, arguments, meta, call)

    async def look(self, look: Look, call: Call) -> Any:
        try:
            return await self.finish(await self.step(look, call), call)
        except ToolError as error:
            if error.matches(look.missing):
                return None
            raise

    async def snapshot(self, snapshot: Snapshot, call: Call) -> Any:
        self.check(call)
        try:
            scope = self.scope(call) | self.seen(await self.look(snapshot, call))
            if snapshot.only_if and not holds(snapshot.only_if, scope):
                raise Denied(f"it was not sent, as it could not be undone: {snapshot.only_if} does not hold")
            if served.is_the_reply(snapshot.keep):
                return served.as_sent(scope)
            return Filler(scope, {"reply": declared(self.tools[snapshot.tool])}).snapshot(snapshot.keep)
        except (ToolError, Unmapped) as error:
            again = isinstance(error, ToolError) and self.tries_again(self.contract, error)
            raise (NotSent if again else Denied)(f"it was not sent, as the old state cannot be read: {error}") from None

    async def follow_up(self, terms: FollowUp, call: Call) -> Any:
        reply: Any = None
        takes = self.tools[self.name]["inputSchema"].get("properties", {}) if terms is self.contract.undo else {}
        untouched = takes.keys() - self.given(call) - self.contract.arguments.keys()
        for n, step in enumerate(terms.calls, 1):
            try:
                try:
                    reply = await self.step(step, call, untouched)
                    if n < len(terms.calls):
                        reply = await self.finish(reply, call)
                    self.accept(terms, reply, call)
                    if n < len(terms.calls) and sign_in(reply, call):
                        raise NoReply(f"it stopped at step {n}, whose reply says that it is not finished")
                except ToolError as error:
                    raise self.judge(terms, error, only_attempt=call.attempt == 1) from None
            except Failure as failure:
                if n > 1:
                    raise NoReply(f"it stopped at step {n}, after the earlier ones: {failure}") from None
                raise
        return reply

    def verdict(self, probe: Probe, scope: Json) -> Pending | Absent | None:
        """What a probe's conditions say of its reply. None means that it has happened."""
        if probe.rejected and holds(probe.rejected, scope):
            words = self.redact(scope[FOR_A_MODEL if FOR_A_MODEL in scope else "text"])
            raise Rejected(f"{probe.tool} shows that it failed: {words[:300]}")
        if probe.pending and holds(probe.pending, scope):
            return Pending()
        return None if holds(probe.found, scope) else Absent()

    def stand_in(self, probe: Probe, scope: Json) -> Any:
        """What a probe's `result` gives for a lost reply."""
        return served.as_sent(scope) if served.is_the_reply(probe.result) else templates.render(probe.result, scope)

    # Names.

    def names(self, template: str) -> Callable[..., list[str]]:
        def name(args: Json, result: Any = None) -> list[str]:
            try:
                return templates.names(template, self.scope(Call("", args, result=result)))
            except Unmapped:
                if not find_in(args, (Ref,)) and (problem := self.misfit_of_caller(args)):
                    raise ValueError(problem) from None
                raise

        if ("result",) in templates.reads(template):
            return lambda result, **args: name(args, result)
        return lambda **args: name(args)

    def misfit_of_caller(self, args: Json) -> str | None:
        """How the caller's arguments break the tool's schema, if nothing has checked that yet."""
        return None

    def business_key(self, template: str) -> Callable[..., list[str]]:
        used, name = {path[1] for path in templates.reads(template) if path[1:]}, self.names(template)

        def key(**args: Any) -> list[str]:
            if find_in([args.get(argument) for argument in used], (Ref,)):
                raise ValueError("a business key cannot be made from a result that is not confirmed")
            return name(**args)

        return key

    def title(self, template: str) -> Callable[..., str]:
        def title(**args: Any) -> str:
            return templates.text(template, self.scope(Call("", args)))

        # The coordinator makes a title only when the arguments that its function names are known.
        used = sorted({path[1] for path in templates.reads(template) if path[1:]})
        named = [Parameter(it, Parameter.KEYWORD_ONLY) for it in used if it.isidentifier() and not iskeyword(it)]
        title.__signature__ = Signature([*named, Parameter("_others", Parameter.VAR_KEYWORD)])  # type: ignore[attr-defined]
        return title

    # The effect.

    def action_options(self, terms: Terms) -> Json:
        options = {name: getattr(terms, name) for name in terms.model_fields_set & {"idempotent", "timeout", "wait"}}
        return options | ({"retry": Retry(**terms.retry.model_dump())} if "retry" in terms.model_fields_set else {})

    def options(self) -> Json:
        """The options of `effect` that the table sets."""
        contract = self.contract
        said = contract.model_fields_set
        options = {name: getattr(contract, name) for name in said.intersection(_SAME_OPTIONS)}
        options |= {name: list(map(self.names, getattr(contract, name))) for name in said & {"writes", "reads"}}
        if "approval" in said:
            options["approval"] = bool(contract.approval)
        if contract.business_key:
            options["key"] = self.business_key(contract.business_key)
        if contract.title:
            options["title"] = self.title(contract.title)
        return options | self.action_options(contract)

    def probe_timing(self, terms: Terms) -> Json:
        return terms.probe.model_dump(include={"settles_within", "every", "give_up_after"}) if terms.probe else {}

    def attach(self, made: Effect[..., Any]) -> None:
        """Give the effect the table's probe, snapshot, undo and confirm."""
        contract = self.contract

        def add_follow_up(attach: Any, terms: FollowUp, **more: Any) -> None:
            fn = self.function(partial(self.follow_up, terms), terms.calls)
            fn.__name__ = terms.calls[-1].tool  # "rejected" is a success from a tool named reject_claim
            self.add_probe(attach(**self.action_options(terms), **more)(fn), terms)

        self.add_probe(made, contract)
        if contract.snapshot:
            made.snapshot(self.function(partial(self.snapshot, contract.snapshot), [contract.snapshot]))
        if contract.undo:
            add_follow_up(made.compensate, contract.undo)
        if contract.confirm:
            add_follow_up(made.confirm, contract.confirm, expires_in=contract.confirm.expires_in)
