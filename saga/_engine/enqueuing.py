"""A saga of one call, written in the application's own transaction. Workers send it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._errors import Conflict
from .._receipt import Receipt
from .._rules.state import Event, SagaState
from ..effects.contract import Contract
from ..effects.outcomes import InvalidCall
from ..stores import outbox
from ..stores.journal import Journal
from . import calling, lifecycle, requests
from .host import Host
from .ownership import Run
from .session import Session
from .steps import Procedure

_SOON = 0.02  # seconds: most transactions have committed by then. The poll finds the others


def enqueue(
    host: Host,
    drive: Callable[[Procedure[requests.Request]], requests.Request],
    connection: Any,
    id: str | None,
    options: Event,
    contract: Contract,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Receipt | Coroutine[Any, Any, Receipt]:
    if contract.read_only or "backout" in options:
        raise InvalidCall(f"{contract.name} was not enqueued: that takes a write, and no backout=")
    uid, now = host.new_uid(), host.store.now()
    run = Run(host, SagaState(id or uid, uid), Journal(id or uid, uid, host.lease))
    run.record(lifecycle.beginning(host, {"enqueued": True, **options}))
    session = Session(run, from_the_top=False)
    requests.create(session, drive(calling.prepare(session, contract, args, kwargs)))
    lifecycle.request_commit(run, None)
    run.journal.release(now, None)
    write = run.journal.seal(now, host.store.rows.pack)
    assert write

    def done(added: bool) -> Receipt:
        if not added:
            raise Conflict(f"saga {id!r} exists, so {contract.name} was not enqueued. The transaction can go on")
        host.nudge(host.store.now() + _SOON)
        return run.receipt()

    async def later() -> Receipt:
        with _explained(run, contract):
            return done(await outbox.aadd(host.store, connection, write))

    if outbox.is_async(connection):
        return later()
    with _explained(run, contract):
        return done(outbox.add(host.store, connection, write))


@contextmanager
def _explained(run: Run, contract: Contract) -> Iterator[None]:
    """The application's own error stays as it is, so that its handling of deadlocks and outages still works."""
    try:
        yield
    except Conflict:
        raise
    except Exception as error:
        error.add_note(
            f"saga {run.saga.id!r}: {contract.name} was not enqueued. The connection must be to {run.host.store.name}"
        )
        raise
