"""A person closes a torn saga. No call is sent, since what is left of its history cannot say which are needed."""

from __future__ import annotations

from functools import partial

from .._engine.core.access import JournalAccess
from .._engine.core.steps import Procedure, Query
from .._engine.dispatch.business_keys import digest_of
from .._errors import Busy
from .._rules import chats, torn
from .._rules.events import AbortRequested, Signed
from .._rules.isolation import READ
from ..stores import torn as torn_rows
from ..stores.store import Stored
from . import verdicts


def close(access: JournalAccess, id: str, signed: Signed) -> Procedure[None]:
    """Does nothing to a saga that is whole, or that somebody else closes first."""
    store = access.store
    while (stored := (yield Query(partial(store.load, id, even_torn=True)))) and stored.torn:
        if stored.held and (stored.due or 0.0) > store.now():
            raise Busy(
                f"saga {id!r} has lost part of its history, but has a live owner, which knows all of it and carries"
                " on. Nothing was recorded. Try again once that owner has finished or stopped"
            )
        yield Query(partial(torn_rows.close, store, stored, _closing(stored, signed), READ))


def _closing(stored: Stored, signed: Signed) -> torn_rows.Closing:
    remains = stored.remains()
    scope = torn.beginning(remains, signed["t"])
    named = [event["business_key"] for event in stored.events if event["e"] == "called" and "business_key" in event]
    reason = f"it read what saga {stored.id!r} had locked, and what that saga wrote is not known, as it was torn"
    notice: AbortRequested = {**verdicts.abort_request(signed), "why": "", "reason": reason}
    chat = chats.prefix_of(stored.id)
    return torn_rows.Closing(
        state=torn.closed_as(stored.state),
        history=torn.closing(stored.state, remains, signed),
        notice=notice,
        business_keys={digest_of(scope["scope"], key) for key in named if "scope" in scope},
        labels=[(chat, chats.ANY_LABEL)] if chat else [],
    )
