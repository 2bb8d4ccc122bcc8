"""Rules of transactions, broken on purpose."""

from unittest.mock import patch

from saga._engine.core.transaction import SagaTransaction
from saga._engine.dispatch import transactional
from saga._engine.session import lifecycle
from saga._rules import planner
from saga._rules.state import Op
from saga.stores import outbox
from saga.stores.store import Store
from saga.stores.transaction import Transaction

from ..mutants import Mutant


def _unfenced(real):
    return lambda store, connection, uid, events, *fence: real(store, connection, uid, events)


def _on_another_connection(real):
    def post_on(store, connection, uid, events, *fence):
        if not fence:
            return real(store, connection, uid, events)
        with store.transaction() as other:
            return real(store, other, uid, events, *fence)

    return post_on


def _never_committed(real):
    def was_committed(*args):
        yield from ()
        return False

    return was_committed


def _enqueues_apart(real):
    def add(store, connection, write):
        with store.transaction() as other:
            return real(store, other, write)

    return add


def _looks_at_once(real):
    """It does not write the saga's row first, and so does not wait for a commit that is on its way."""

    def was_committed(execution, *args):
        with patch.object(execution, "flush", lambda: iter(())):
            return (yield from real(execution, *args))

    return was_committed


def _returns(value):
    return lambda real: lambda *args: value


def _keeps_every_part(real):
    return lambda tx, keep: real(tx, True)


def _never_closes(real):
    def dry_run(execution, step, call):
        tx = SagaTransaction(execution, "")
        yield from tx.connect()
        return (yield from tx.invoke(step, call))

    return dry_run


def _takes_any_id(real):
    return lambda *args: real(*args) or True


def _aborts_when_enqueued(real):
    def reason_to_abort(saga, *args):
        with patch.object(saga, "enqueued", False):
            return real(saga, *args)

    return reason_to_abort


MUTANTS = {
    "the-token-is-not-fenced": Mutant("A1", (Store,), "post_on", _unfenced),
    "the-token-commits-apart": Mutant("A2", (Store,), "post_on", _on_another_connection),
    "a-lost-reply-is-a-rollback": Mutant("promise", (transactional,), "_was_committed", _never_committed),
    "enqueue-commits-apart": Mutant("enqueue", (outbox,), "add", _enqueues_apart),
    "a-late-commit-is-not-awaited": Mutant("promise", (transactional,), "_was_committed", _looks_at_once),
    "savepoints-are-not-rolled-back": Mutant("dry run", (Transaction,), "end_mark", _keeps_every_part),
    "a-preview-is-left-open": Mutant("left open", (transactional,), "dry_run", _never_closes),
    "slots-are-not-given-back": Mutant("queue", (SagaTransaction,), "_closed", _returns(None)),
    "a-physical-saga-is-resumed": Mutant("A2", (lifecycle,), "_abort_if_physical", _returns(None)),
    "releases-do-not-share": Mutant("group", (planner,), "_shares_transaction", _returns(False)),
    "a-taken-id-is-not-refused": Mutant("enqueue", (outbox,), "add", _takes_any_id),
    "an-enqueued-saga-may-abort": Mutant("enqueue", (planner,), "_reason_to_abort", _aborts_when_enqueued),
    "physical-calls-commit-alone": Mutant("physical", (Op,), "physical", lambda _: False),
}
