"""A server's tool, with its contract, as an effect."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._internal import action_of, contract_of
from ..effects.call import Call
from ..effects.declarative import served
from ..effects.declarative.tables import Contract, FollowUp, Probe, Step, Terms
from ..effects.declarative.tool import NoReply, Tool, ToolError, Work, offered_schema
from ..effects.declare import Effect, effect
from ..effects.names import literal
from ..effects.outcomes import Absent, Denied, Failure, Pending, Rejected
from ..effects.replies import FailedReply, sign_in, vouch
from ..effects.schemas import misfit
from . import _arguments, _tools
from ._callers import Caller, Hurried
from ._upstream import Json, ServerError, Upstream

_PATIENCE = 1.0  # a poll that is due sooner than this is waited for
_ANSWER_SHARE = 0.8  # of an attempt's time. The rest is for the server to finish, once a question is cancelled


class _ServersTool(Tool):
    """Its functions run on the loop of its server's connection."""

    def __init__(self, upstream: Upstream, name: str, contract: Contract) -> None:
        super().__init__(name, contract, upstream.tools, upstream.server, upstream.name)
        self.upstream, self.offered = upstream, offered_schema(upstream.tools[name], contract)

    def function(self, work: Work, calls: Sequence[Step]) -> Callable[[Call], Any]:
        async def run(call: Call) -> Any:
            return await self.upstream.run(call, work)

        return run

    async def send_step(self, step: Step, arguments: Json, meta: Json, call: Call) -> Json | Pending:
        return await _tools.call(self.upstream, step.tool, arguments, meta, self._caller(call))

    async def finish(self, reply: Json | Pending, call: Call) -> Json:
        return await _tools.finish(self.upstream, reply, self._caller(call))

    def _caller(self, call: Call) -> Caller | None:
        client = self.upstream.callers.get(call.saga_id)
        seconds = self.contract.timeout or self.upstream.server.timeout
        return client and Hurried(client, _ANSWER_SHARE * seconds)

    def misfit(self, tool: str, arguments: Json) -> str | None:
        return misfit(arguments, self.tools[tool]["inputSchema"])

    def misfit_of_caller(self, args: Json) -> str | None:
        return _arguments.misfit(_arguments.as_meant(args, self.offered), self.offered)

    def fill(self, step: Contract | Step, call: Call, untouched: Collection[str] = ()) -> tuple[Json, Json, str | None]:
        """What a contract maps must fit exactly. A caller is allowed what servers allow."""
        arguments, meta, problem = super().fill(step, call, untouched)
        if problem and step is self.contract:
            problem = _arguments.misfit(arguments, self.tools[self.name]["inputSchema"], exact=step.arguments)
        return arguments, meta, problem

    def values(self, call: Call) -> Json:
        result = served.named("result", None if call.result is None else _tools.reply_of(call.result))
        before = served.before(self.contract.snapshot and self.contract.snapshot.keep, call.before)
        return {"args": _arguments.as_meant(dict(call.args), self.offered), **before, **result}

    def seen(self, reply: Json | None) -> Json:
        return {**served.named("reply", reply), "text": _tools.text_of(reply) if reply else ""}

    def redact(self, text: str) -> str:
        return self.upstream.redact(text)

    def error_in(self, reply: Json) -> ToolError:
        return ServerError(self.redact(_tools.text_of(reply) or str(_tools.data_of(reply))))

    def had_no_effect(self, terms: Terms, error: ToolError) -> bool:
        return self.contract.read_only or super().had_no_effect(terms, error)

    def unexplained(self, error: ToolError) -> Exception:
        if not (isinstance(error, ServerError) and error.is_a_reply):
            return error
        # An unforeseen error may quote a sensitive result that never reached us.
        return FailedReply(f"its reply says it failed ({'***' if self.hides_errors else error})")

    @property
    def hides_errors(self) -> bool:
        marked = self.contract.sensitive
        return marked is True or "result" in literal(marked or [], "sensitive")

    def action_options(self, terms: Terms) -> Json:
        return super().action_options(terms) | {"timeout": terms.timeout or self.upstream.server.timeout}

    def add_probe(self, target: Any, terms: Terms) -> None:
        target.probe(**self.probe_timing(terms))(self.function(partial(self.probe, terms), ()))
        action = action_of(target)
        if terms.probe is None and action.probe:  # any call may come back as a task
            action.probe = replace(action.probe, needs_handle=True)

    async def send(self, call: Call) -> Any:
        arguments, meta = self.request(call)
        try:
            reply = await _tools.call(self.upstream, self.name, arguments, meta, self._caller(call))
            return self.accept(self.contract, reply, call)
        except ServerError as error:
            if _arguments.were_refused(self.name, error, arguments, self.tools[self.name]["inputSchema"]):
                raise Denied(f"the server refused its arguments: {error}") from None
            raise self.judge(self.contract, error, only_attempt=call.attempt == 1) from None

    async def probe(self, terms: Terms, call: Call) -> Json | Pending | Absent:
        own = terms is self.contract
        known = _tools.reply_of(call.result) if own and call.result is not None else None
        if _tools.is_task(call.handle):
            try:
                polled = await _tools.poll(self.upstream, call.handle, self._caller(call), _PATIENCE)
                reply: Json | Pending = self.accept(terms, polled, call)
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
                    if whole and isinstance(self.judge(terms, error, only_attempt=True), Failure):
                        raise Rejected(error) from None
                if terms.probe is None:
                    if isinstance(error, _tools.TaskEnded):
                        raise FailedReply("its task did not succeed" if self.hides_errors else str(error)) from None
                    raise (self.unexplained(error) if isinstance(error, ServerError) else error) from None
        elif call.handle is not None and own and known is None:
            known = call.result = _tools.reply_of(call.handle)  # it has the id to ask after, and to undo by
        if terms.probe is None:
            raise NoReply("its reply says that it is not finished, and it has no probe")
        answer = await self._ask(terms.probe, call, known)
        vouch(call, answer)  # `found` has decided
        return answer

    async def _ask(self, probe: Probe, call: Call, known: Json | None) -> Json | Pending | Absent:
        reply = await self.look(probe, call)
        scope = self.scope(call) | self.seen(reply)
        if verdict := self.verdict(probe, scope):
            return verdict
        if known is None and probe.result is not None:
            return _tools.reply_of(self.stand_in(probe, scope))
        return known or reply or _tools.reply_of("Done.")


def _only_takes_turns(contract: Contract) -> bool:
    """A lock on the whole server keeps its calls apart. After an answer, only a call that has more to do needs it."""
    locks_the_server = ["".join(name.split()) for name in contract.writes] == ["{{server}}"]
    return locks_the_server and not (contract.undo or contract.confirm or contract.probe or contract.idempotent)


def build(upstream: Upstream, name: str, contract: Contract) -> Effect[..., Json]:
    tool = _ServersTool(upstream, name, contract)

    async def send(_saga_call: Call, /, **arguments: Any) -> dict[str, Any] | Pending:
        reply: Json | Pending = await upstream.run(_saga_call, tool.send)
        return reply

    send.__doc__ = upstream.tools[name].get("description")
    made: Effect[..., Json] = effect(send, name=upstream.server.prefix + name, **tool.options())
    declared = contract_of(made)
    declared.input_schema, declared.destination = tool.offered, upstream.destination.record
    declared.mutex = _only_takes_turns(contract)
    if not contract.read_only:
        made.preview(tool.check)
    tool.attach(made)
    return made
