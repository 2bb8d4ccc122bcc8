"""A person's request to abort. It goes to the inbox, so it needs neither the application's code nor the lease."""

from __future__ import annotations

from functools import partial

from .._engine.core import loading
from .._engine.core.access import JournalAccess
from .._engine.core.execution import INBOX_POLL
from .._engine.core.steps import Procedure, Query, sleep
from .._rules.state import SagaState
from ..effects.outcomes import InvalidCall
from ..stores.errors import Torn
from . import closing, verdicts


def request(access: JournalAccess, id: str, by: str, why: str) -> Procedure[SagaState]:
    """Returns the saga as it stands afterwards. One that is already backing out is left alone.

    A torn one is closed at once.
    """
    signed = verdicts.signature(access, by, why)
    try:
        saga = yield from loading.read_saga(access, id)
    except Torn:
        yield from closing.close(access, id, signed)
        saga = yield from loading.read_saga(access, id)
    if saga.backing_out or saga.closed:
        return saga
    if not saga.can_abort:
        step = "Reversing it needs a new saga" if saga.state == "committed" else "It can only go forward"
        raise InvalidCall(f"saga {id!r} cannot be aborted: {_too_late(saga)}. Nothing was recorded. {step}")
    yield from verdicts.post(access, saga, verdicts.abort_request(signed))
    stored = yield Query(partial(access.store.load, id))
    if stored and stored.held:  # after this, its owner has either decided, or reads its inbox before it does
        yield sleep(2 * INBOX_POLL)
    saga = yield from loading.read_saga(access, id)
    if not (saga.can_abort or saga.backing_out):
        rest = "" if saga.state == "committed" else ". The saga aborts only if that fails"
        raise InvalidCall(f"saga {id!r}: the request to abort is recorded, but came too late: {_too_late(saga)}{rest}")
    return saga


def _too_late(saga: SagaState) -> str:
    if saga.state == "committed":
        return "it is committed"
    leg = next(iter(saga.no_return))
    return f"it is past its point of no return, as {verdicts.subject(leg)} ({leg.key}) is {leg.state}"
