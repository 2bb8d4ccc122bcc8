"""A person's request to abort. It is mail, so it needs neither the application's code nor the saga's lease."""

from __future__ import annotations

from functools import partial

from .._rules.state import SagaState
from ..effects.outcomes import InvalidCall
from . import lifecycle, verdicts
from .host import Host
from .ownership import MAIL_POLL
from .steps import Procedure, Query, sleep


def request(host: Host, id: str, by: str, why: str) -> Procedure[SagaState]:
    """Returns the saga as it stands afterwards. One that is already backing out is left alone."""
    signed = verdicts.signature(host, by, why)
    saga = yield from lifecycle.look(host, id)
    if saga.backing_out:
        return saga
    if not saga.can_abort:
        step = "Reversing it needs a new saga" if saga.state == "committed" else "It can only go forward"
        raise InvalidCall(f"saga {id!r} cannot be aborted: {_too_late(saga)}. Nothing was recorded. {step}")
    yield from verdicts.post(host, saga, {"e": "abort_requested", **signed})
    stored = yield Query(partial(host.store.load, id))
    if stored and stored.held:  # after this, its owner has either decided, or looks at its mail before it does
        yield sleep(2 * MAIL_POLL)
    saga = yield from lifecycle.look(host, id)
    if not (saga.can_abort or saga.backing_out):
        rest = "" if saga.state == "committed" else ". The saga aborts only if that fails"
        raise InvalidCall(f"saga {id!r}: the request to abort is recorded, but came too late: {_too_late(saga)}{rest}")
    return saga


def _too_late(saga: SagaState) -> str:
    if saga.state == "committed":
        return "it is committed"
    leg = next(iter(saga.no_return))
    return f"it is past its point of no return, as {verdicts.subject(leg)} ({leg.key}) is {leg.state}"
