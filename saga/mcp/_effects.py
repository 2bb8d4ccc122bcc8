"""From a tool's contract to an effect. Every rule about outcomes is the coordinator's: this only reports them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .._engine.dispatch.call_inputs import find_in
from .._internal import action_of, contract_of
from ..effects.call import Call
from ..effects.contract import Retry
from ..effects.declare import Effect, effect
from ..effects.outcomes import Absent, Denied, Failure, NotSent, Pending, Rejected
from ..effects.replies import FailedReply, sign_in, vouch
from ..effects.values import Ref
from . import _templates, _tools
from ._arguments import Filler, declared
from ._format import Contract, FollowUp, Look, Probe, Snapshot, Step, Terms
from ._templates import Unmapped, holds, render
from ._upstream import Caller, Json, NoReply, ServerError, Upstream

_PATIENCE = 1.0  # a poll that is due sooner than this is waited for


class ErrorReply(ServerError):
    """A reply that says it failed, although it is not marked `isError`."""


def _matches(patterns: list[str], error: Exception) -> bool:
    return any(re.search(pattern, str(error)) for pattern in patterns)


def _merged(given: Mapping[str, Any], ours: Json) -> Json:
    both = {key for key in ours if isinstance(ours[key], dict) and isinstance(given.get(key), dict)}
    return {**given, **ours, **{key: _merged(given[key], ours[key]) for key in both}}


def _seen(reply: Json | None) -> Json:
    return {"reply": reply and _tools.data_of(reply), "text": _tools.text_of(reply) if reply else ""}


def offered_schema(tool: Json, contract: Contract) -> Json:
    """The input schema, less the arguments that the contract fills in."""
    schema, ours = dict(tool["inputSchema"]), {k for k, v in contract.arguments.items() if not isinstance(v, dict)}
    if "properties" in schema:
        schema["properties"] = {name: it for name, it in schema["properties"].items() if name not in ours}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if name not in contract.arguments]
    return schema


class _Tool:
    """The functions of one effect. They run on the loop of its server's connection."""

    def __init__(self, upstream: Upstream, name: str, contract: Contract) -> None:
        self.upstream, self.name, self.contract = upstream, name, contract

    def _scope(self, call: Call) -> Json:
        result = None if call.result is None else _tools.data_of(_tools.reply_of(call.result))
        known = {"args": dict(call.args), "key": call.key, "before": call.before, "result": result}
        return known | {"server": self.upstream.name}

    def _fill(
        self, step: Contract | Step, call: Call, untouched: Collection[str] = ()
    ) -> tuple[Json, Json, str | None]:
        """The arguments and `_meta` to send, and how the arguments break the tool's schema. Raises `Unmapped`."""
        tools, snapshot = self.upstream.tools, self.contract.snapshot
        fields = {"result": declared(tools[self.name])}
        if snapshot and "keep" not in snapshot.model_fields_set:
            fields["before"] = declared(tools[snapshot.tool])
        filler = Filler(self._scope(call), fields, untouched)
        tool, given = (step.tool, {}) if isinstance(step, Step) else (self.name, call.args)
        for sparse in (False, True):
            arguments = _merged(given, filler.arguments(step.arguments, sparse=sparse))
            if not (problem := _tools.misfit(arguments, tools[tool]["inputSchema"])):
                break
        return arguments, filler.arguments(step.meta), problem

    def _request(self, call: Call) -> tuple[Json, Json]:
        """What the schema forbids is refused here, where that is sure."""
        try:
            arguments, meta, problem = self._fill(self.contract, call)
        except Unmapped as error:
            raise Denied(f"it was not sent: {error}") from None
        if problem:
            raise Denied(f"it was not sent, as its arguments do not fit: {problem}")
        return arguments, meta

    def check(self, call: Call) -> None:
        if not _templates.reads([self.contract.arguments, self.contract.meta]) & {("before",)}:
            try:
                self._request(call)
            except Denied as error:
                raise Rejected(error.reason) from None

    def _judge(self, terms: Terms, error: ServerError, *, only_attempt: bool) -> Exception:
        server = self.upstream.server
        if _matches(terms.try_again + server.try_again, error):
            return NotSent(error)
        if self.contract.read_only or _matches(terms.no_effect + server.no_effect, error):
            # "Already exists" may be the work of an earlier attempt, so it speaks for this one alone.
            return Rejected(error) if only_attempt else Denied(error)
        return error

    def _accept(self, terms: Terms, reply: Json | Pending, call: Call) -> Json | Pending:
        """Raise for a reply that is an error: by the contract's `error_if`, or with none, by the table of replies."""
        if isinstance(reply, Pending):
            return reply
        if terms.error_if is None:
            sign = sign_in(reply, call)
            if not (sign and sign.says == "failed"):
                return reply
        elif not (terms.error_if and holds(terms.error_if, _seen(reply))):
            vouch(call, reply)
            return reply
        raise ErrorReply(self.upstream.redact(_tools.text_of(reply) or str(_tools.data_of(reply))))

    def _of_attempt(self, terms: Terms, error: ServerError, call: Call) -> Exception:
        judged = self._judge(terms, error, only_attempt=call.attempt == 1)
        if isinstance(judged, ErrorReply) and not self.contract.sensitive:  # an unforeseen error is masked if need be
            return FailedReply(f"its reply says it failed ({judged})")
        return judged

    async def send(self, call: Call) -> Json | Pending:
        arguments, meta = self._request(call)
        try:
            reply = await _tools.call(self.upstream, self.name, arguments, meta, self._caller(call))
            return self._accept(self.contract, reply, call)
        except ServerError as error:
            raise self._of_attempt(self.contract, error, call) from None

    def _caller(self, call: Call) -> Caller | None:
        return self.upstream.callers.get(call.saga_id)

    async def _step(self, step: Step, call: Call, untouched: Collection[str] = ()) -> Json | Pending:
        try:
            arguments, meta, problem = self._fill(step, call, untouched)
        except Unmapped as error:
            raise Denied(f"{step.tool} was not sent: {error}") from None
        if problem:
            raise Denied(f"{step.tool} was not sent, as the arguments that the contract maps do not fit: {problem}")
        return await _tools.call(self.upstream, step.tool, arguments, meta, self._caller(call))

    async def _look(self, look: Look, call: Call) -> Json | None:
        try:
            return await _tools.finish(self.upstream, await self._step(look, call), self._caller(call))
        except ServerError as error:
            if _matches(look.missing, error):
                return None
            raise

    async def snapshot(self, snapshot: Snapshot, call: Call) -> Any:
        self.check(call)
        try:
            scope = self._scope(call) | _seen(await self._look(snapshot, call))
            if snapshot.only_if and not holds(snapshot.only_if, scope):
                raise Denied(f"it was not sent, as it could not be undone: {snapshot.only_if} does not hold")
            return Filler(scope, {"reply": declared(self.upstream.tools[snapshot.tool])}).snapshot(snapshot.keep)
        except (ServerError, Unmapped) as error:
            again = _matches(self.contract.try_again + self.upstream.server.try_again, error)
            raise (NotSent if again else Denied)(f"it was not sent, as the old state cannot be read: {error}") from None

    async def follow_up(self, terms: FollowUp, call: Call) -> Json | Pending:
        reply: Json | Pending = {}
        takes = (
            self.upstream.tools[self.name]["inputSchema"].get("properties", {}) if terms is self.contract.undo else {}
        )
        untouched = takes.keys() - call.args.keys() - self.contract.arguments.keys()
        for n, step in enumerate(terms.calls, 1):
            try:
                try:
                    reply = await self._step(step, call, untouched)
                    if n < len(terms.calls):
                        reply = await _tools.finish(self.upstream, reply, self._caller(call))
                    self._accept(terms, reply, call)
                    if n < len(terms.calls) and sign_in(reply, call):
                        raise NoReply(f"it stopped at step {n}, whose reply says that it is not finished")
                except ServerError as error:
                    raise self._of_attempt(terms, error, call) from None
            except Failure as failure:
                if n > 1:
                    raise NoReply(f"it stopped at step {n}, after the earlier ones: {failure}") from None
                raise
        return reply

    async def probe(self, terms: Terms, call: Call) -> Json | Pending | Absent:
        own = terms is self.contract
        known = _tools.reply_of(call.result) if own and call.result is not None else None
        if _tools.is_task(call.handle):
            try:
                polled = await _tools.poll(self.upstream, call.handle, self._caller(call), _PATIENCE)
                reply = self._accept(terms, polled, call)
                if isinstance(reply, Pending):
                    return reply
                if sign_in(reply, call):
                    if terms.probe is None:
                        raise NoReply("its task's result says that it is not finished, and it has no probe")
                elif not (own and self.contract.verify):
                    vouch(call, reply)
                    return reply
                if own:
                    known = call.result = reply
            except (ServerError, NoReply) as error:
                if isinstance(error, ServerError):
                    whole = call.attempt == 1 and not (isinstance(terms, FollowUp) and len(terms.calls) > 1)
                    if whole and isinstance(self._judge(terms, error, only_attempt=True), Failure):
                        raise Rejected(error) from None
                if terms.probe is None:
                    raise
        elif call.handle is not None and own and known is None:
            known = call.result = _tools.reply_of(call.handle)  # it has the id to ask after, and to undo by
        if terms.probe is None:
            raise NoReply("its reply says that it is not finished, and it has no probe")
        answer = await self._ask(terms.probe, call, known)
        vouch(call, answer)  # `found` has decided
        return answer

    async def _ask(self, probe: Probe, call: Call, known: Json | None) -> Json | Pending | Absent:
        reply = await self._look(probe, call)
        scope = self._scope(call) | _seen(reply)
        if probe.rejected and holds(probe.rejected, scope):
            raise Rejected(f"{probe.tool} shows that it failed: {self.upstream.redact(scope['text'])[:300]}")
        if probe.pending and holds(probe.pending, scope):
            return Pending()
        if not holds(probe.found, scope):
            return Absent()
        if known is None and probe.result is not None:
            return _tools.reply_of(render(probe.result, scope))
        return known or reply or _tools.reply_of("Done.")

    def business_key(self, template: str) -> Any:
        used, name = {path[1] for path in _templates.reads(template) if path[1:]}, self.names(template)

        def key(**args: Any) -> Any:
            if find_in([args.get(argument) for argument in used], (Ref,)):
                raise ValueError("a business key cannot be made from a result that is not confirmed")
            return name(**args)

        return key

    def names(self, template: str) -> Any:
        def name(args: Json, result: Any = None) -> list[str]:
            scope = self._scope(Call("", args, result=result))
            try:
                return _templates.names(template, scope)
            except Unmapped:
                schema = offered_schema(self.upstream.tools[self.name], self.contract)
                if not find_in(args, (Ref,)) and (problem := _tools.misfit(args, schema)):
                    raise ValueError(problem) from None
                raise

        if ("result",) in _templates.reads(template):
            return lambda result, **args: name(args, result)
        return lambda **args: name(args)


def build(upstream: Upstream, name: str, contract: Contract) -> Effect[..., Json]:
    tool, run = _Tool(upstream, name, contract), upstream.run

    def options(terms: Terms) -> Any:
        timeout, retry = terms.timeout or upstream.server.timeout, Retry(**terms.retry.model_dump())
        return {"idempotent": terms.idempotent, "timeout": timeout, "wait": terms.wait, "retry": retry}

    def add_probe(target: Any, terms: Terms) -> None:
        async def probe(call: Call) -> dict[str, Any] | Pending | Absent:
            return await run(call, partial(tool.probe, terms))

        timing = terms.probe.model_dump(include={"settles_within", "every", "give_up_after"}) if terms.probe else {}
        target.probe(**timing)(probe)
        action = action_of(target)
        if terms.probe is None and action.probe:  # any call may come back as a task
            action.probe = replace(action.probe, needs_handle=True)

    def add_follow_up(attach: Any, terms: FollowUp, **more: Any) -> None:
        async def follow_up(call: Call) -> dict[str, Any] | Pending:
            return await run(call, partial(tool.follow_up, terms))

        follow_up.__name__ = terms.calls[-1].tool  # "rejected" is a success from a tool named reject_claim
        add_probe(attach(**options(terms), **more)(follow_up), terms)

    async def send(_saga_call: Call, /, **arguments: Any) -> dict[str, Any] | Pending:
        return await run(_saga_call, tool.send)

    send.__doc__ = upstream.tools[name].get("description")
    made: Effect[..., Json] = effect(
        send,
        name=upstream.server.prefix + name,
        read_only=contract.read_only,
        open_world=contract.open_world,
        stageable=contract.stageable,
        verify=contract.verify,
        approval=contract.approval,
        sensitive=contract.sensitive,
        commutes=contract.commutes,
        writes=[tool.names(template) for template in contract.writes],
        reads=[tool.names(template) for template in contract.reads],
        key=tool.business_key(contract.business_key) if contract.business_key else None,
        **options(contract),
    )
    contract_of(made).input_schema = offered_schema(upstream.tools[name], contract)
    add_probe(made, contract)
    if not contract.read_only:
        made.preview(tool.check)
    if snapshot := contract.snapshot:

        @made.snapshot
        async def read_old_state(call: Call) -> Any:
            return await run(call, partial(tool.snapshot, snapshot))

    if contract.undo:
        add_follow_up(made.compensate, contract.undo)
    if contract.confirm:
        add_follow_up(made.confirm, contract.confirm, expires_in=contract.confirm.expires_in)
    return made
