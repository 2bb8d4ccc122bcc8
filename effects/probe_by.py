"""`probe_by`: a probe made from a read that exists already, and a condition on what it returns."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import envelopes, replies
from .call import Call
from .envelopes import Envelope
from .outcomes import Absent, Denied, Failure, Partial, Pending, Unknown, describe
from .signatures import Function

_MISSING = re.compile(r"not.?found|no such|does not exist|\b404\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Seen:
    """The write has happened, by what a read shows. That is not the write's own reply."""

    value: Any


def probe(read: Function, done: Function, write: Function, envelope: Envelope | None = None) -> Callable[[Call], Any]:
    """`envelope` is the read's."""
    if not done.takes(2) or done.is_async is not False:
        raise TypeError("done is a plain function of the read's result and the call: lambda order, call: order.paid")
    wanted = [it for it in read.signature.parameters.values() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    takes_call = [it.name for it in wanted if it.annotation in (Call, "Call") or it.name == "call"]
    offered = [name for name in write.signature.parameters if name != "call"]
    for it in wanted:
        if not _takes_any(write) and it.default is it.empty and it.name not in (*offered, *takes_call):
            raise TypeError(
                f"{read.name} needs {it.name!r}, and the write has only {', '.join(offered) or 'no arguments'}."
                " Give probe_by a function that takes those, or attach a probe"
            )

    def look(call: Call) -> Any:
        known = {**call.args, **dict.fromkeys(takes_call, call)}
        given = known if _takes_any(read) else {it.name: known[it.name] for it in wanted if it.name in known}
        return read.fn(*[given.pop(it.name, it.default) for it in wanted if it.kind is it.POSITIONAL_ONLY], **given)

    def ask(call: Call) -> Any:
        with _about_the_read():
            value = look(call)
        return finish(value, call) if inspect.isawaitable(value) else _judge(done, value, call, envelope)

    async def finish(reading: Awaitable[Any], call: Call) -> Any:
        with _about_the_read():
            value = await reading
        return _judge(done, value, call, envelope)

    async def on_the_callers_loop(call: Call) -> Any:
        return await ask(call)

    return on_the_callers_loop if read.is_async else ask


def _takes_any(function: Function) -> bool:
    return any(it.kind is it.VAR_KEYWORD for it in function.signature.parameters.values())


@contextmanager
def _about_the_read() -> Iterator[None]:
    """From a probe, `Rejected` would be the last word on the write."""
    try:
        yield
    except Failure as refusal:
        raise Denied(refusal.reason) from None


def _judge(done: Function, value: Any, call: Call, envelope: Envelope | None) -> Any:
    said = envelope(value) if envelope else value
    sign = None if envelopes.reply_in(said) is False else replies.sign_in(said, call)
    if sign and sign.says == "failed" and not (sign.of_a_record or _MISSING.search(str(sign))):
        raise Unknown(f"the read failed: {describe(sign)}")
    verdict = done.fn(value, call)
    if isinstance(verdict, Pending | Partial | Absent | Failure):
        return verdict
    if verdict is None and value is not None and done.name != "<lambda>":
        raise Unknown(f"{done.name} returned None; it must return True or False")
    return Seen(value) if verdict else Absent()
