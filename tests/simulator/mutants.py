"""Rules broken on purpose. Each replaces one function of the real code, and names the check that must notice."""

from typing import Any, NamedTuple
from unittest.mock import patch

from saga._engine.core import execution
from saga._engine.core.execution import Execution
from saga._engine.core.locks import Locks
from saga._engine.dispatch import attempts, business_keys, read_tracking, settle
from saga._engine.session import lifecycle
from saga._rules import approvals, branches, evidence, isolation, order, planner, resolution, uses, write_skew
from saga._rules.state import Leg, SagaState
from saga.effects.contract import Contract
from saga.stores import sqlite


class Mutant(NamedTuple):
    caught_by: str
    owners: tuple[Any, ...]
    attribute: str
    make: Any  # from the real thing to the broken one


def _returns(value):
    return lambda real: lambda *args, **kwargs: value


def _at_once(real):
    def procedure(*args, **kwargs):
        yield from ()

    return procedure


def _mishears(said, as_):
    return lambda real: lambda leg, event: as_ if event["is"] == said else real(leg, event)


def _any_key_lives(real):
    return lambda leg, *_: leg.key_life > 0


def _absent_at_once(real):
    return lambda leg, at_least=0.0: None if leg.settles_within is None else 0.0


def _unbounded_absent(real):
    return lambda leg, at_least=0.0: real(leg, at_least) or 0.0


def _undo_the_unknown(real):
    def work(walk, node):
        leg = real(walk, node)
        if leg and leg.kind == "do" and leg.op.undoable:
            leg.value = f"result of {leg.key}"
            undo = leg.op.leg("undo")
            return None if undo.state == "confirmed" else undo
        return leg

    return work


def _skip_partial(real):
    return lambda walk, node: None if walk.saga.ops[node].do.state == "partial" else real(walk, node)


def _undo_in_any_order(real):
    return lambda walk, saga: order.Walk.__init__(walk, saga, {op.n: [] for op in saga.ops})


def _skip_confirms(real):
    return lambda walk, node: real(walk, node) if node >= 0 else None


def _ready_without(attribute):
    """The wait for the commit overlooks one part of the saga."""

    def make(real):
        def ready(saga, *args):
            with patch.object(saga.isolation if attribute == "reads" else saga, attribute, {}):
                return real(saga, *args)

        return ready

    return make


def _unlocks_while(state):
    def thin_out(execution, soon=False):
        if execution.saga.isolation.has_lock_rows and execution.saga.state == state:
            yield from execution.locks.release_locks(everything=True)

    return lambda real: thin_out


def _any_groups_commute(real):
    return lambda place, queue: [it for it in real(place, queue) if isolation.WRITE in (it.mode, place.mode)]


def _forgets_backouts(real):
    def notices(saga, kept):
        told = real(saga, kept)
        return {name: {**it, "failed": it["failed"] + it["aborted"], "aborted": []} for name, it in told.items()}

    return notices


def _no_writers(real):
    def ask(execution, names, found, question):
        return real(execution, names, found, lambda saga, name: [])

    return ask


def _overlooks_failures(real):
    def release(saga, *args):
        with patch.object(order, "OPEN_WORLD", None if saga.walk and saga.walk.stuck else order.OPEN_WORLD):
            real(saga, *args)

    return release


def _only_irreversibles_wait(real):
    return property(lambda contract: contract.irreversible and contract.stageable is not False)


def _open_world_first(real):
    return lambda walk, leg: (real(walk, leg) + 1) % 4


def _discards_in_name_only(real):
    def lose(saga, branch):
        branch.state = "discarded"

    return lose


def _drop_late_evidence(real):
    return lambda execution, events: None


def _no_fencing(real):
    return real[: real.index("WHERE s.uid")] + "WHERE s.uid = excluded.uid RETURNING mail"


MUTANTS = {
    "blind-resend": Mutant("A1", (resolution, attempts), "key_alive", _returns(True)),
    "keys-never-expire": Mutant("A1", (resolution, attempts), "key_alive", _any_key_lives),
    "send-before-intent": Mutant("A1", (Execution,), "flush_and_check_lease", _at_once),
    "absent-is-proof-at-once": Mutant("A1", (evidence, resolution), "absent_at", _absent_at_once),
    "absent-needs-no-bound": Mutant("A1", (evidence, resolution), "absent_at", _unbounded_absent),
    "business-keys-ignored": Mutant("A1", (business_keys,), "take_or_join", _at_once),
    "claims-are-not-verified": Mutant("A2", (evidence,), "_interpret", _mishears("claimed", "done")),
    "holds-are-not-confirmed": Mutant("A2", (order.ReleaseWalk,), "work", _skip_confirms),
    "commit-with-open-joins": Mutant("A2", (planner,), "_ready", _ready_without("joins")),
    "undo-before-resolving": Mutant("A3", (order.UndoWalk,), "work", _undo_the_unknown),
    "lost-reply-is-failure": Mutant("A4", (evidence,), "_interpret", _mishears("lost", "rejected")),
    "partial-is-not-undone": Mutant("A4", (order.UndoWalk,), "work", _skip_partial),
    "nothing-is-staged": Mutant("A5", (Contract,), "waits_for_commit", lambda _: False),
    "reversibles-are-not-staged": Mutant("staging", (Contract,), "waits_for_commit", _only_irreversibles_wait),
    "irreversible-jumps-the-queue": Mutant("order", (order,), "in_the_way", _returns(None)),
    "no-point-of-no-return": Mutant("A5", (Leg,), "is_release", lambda _: False),
    "undo-in-any-order": Mutant("order", (order.UndoWalk,), "__init__", _undo_in_any_order),
    "late-evidence-dropped": Mutant("promise", (Execution,), "_queue_late_outcomes", _drop_late_evidence),
    "no-fencing": Mutant("promise", (sqlite,), "_UPSERT", _no_fencing),
    "absent-never-counts": Mutant("progress", (evidence, resolution), "absent_at", _returns(None)),
    "never-resends": Mutant("progress", (resolution,), "key_alive", _returns(False)),
    "never-aborts-alone": Mutant("progress", (SagaState,), "can_abort", lambda _: False),
    "reads-are-not-followed": Mutant("early commit", (read_tracking,), "_ask_writers", _no_writers),
    "readers-do-not-wait": Mutant("early commit", (planner,), "_ready", _ready_without("reads")),
    "aborts-do-not-cascade": Mutant("A6", (isolation,), "notices", _forgets_backouts),
    "discarded-branches-may-be-used": Mutant("A6", (branches,), "users_of_discarded", _returns(())),
    "branches-build-on-nothing": Mutant("A6", (uses.Uses,), "_finders", _returns(())),
    "writers-do-not-queue": Mutant("A7", (isolation,), "ahead_of", _returns([])),
    "any-groups-commute": Mutant("A7", (isolation,), "ahead_of", _any_groups_commute),
    "locks-go-before-the-undo": Mutant("A7", (settle,), "_release_finished_locks", _unlocks_while("aborting")),
    "locks-go-at-the-decision": Mutant("A7", (settle,), "_release_finished_locks", _unlocks_while("committing")),
    "writes-interleave": Mutant("serial order", (Locks,), "acquire", _at_once),
    "stale-reads-may-write": Mutant("lost update", (isolation,), "lost_update", _returns(None)),
    "write-skew-is-not-sought": Mutant("write skew", (write_skew,), "is_possible", _returns(False)),
    "reads-are-not-handed-on": Mutant("write skew", (write_skew,), "handed_on", _returns(())),
    "touches-take-no-lock": Mutant("lock order", (lifecycle,), "_lock_declared", _at_once),
    "open-world-goes-first": Mutant("release", (order.ReleaseWalk,), "rank", _open_world_first),
    "any-releases-overlap": Mutant("overlap", (order,), "names_its_resources", _returns(True)),
    "failures-hold-nothing-back": Mutant("release", (planner,), "_release", _overlooks_failures),
    "discarded-branches-are-not-undone": Mutant("A4", (order.BranchUndoWalk,), "work", _returns(None)),
    "discarded-branches-are-released": Mutant("discarded", (branches,), "_discard", _discards_in_name_only),
    "deadlocks-are-not-found": Mutant("progress", (Locks,), "find_deadlock", _at_once),
    "commits-wait-unseen": Mutant("progress", (Locks,), "declare_waits", _at_once),
    "locks-are-never-left": Mutant("locks", (Locks,), "release_locks", _at_once),
    "locks-are-always-free": Mutant("A7", (sqlite,), "_RIVAL", lambda real: real.replace("LIMIT 1", "LIMIT 0")),
    "readers-are-overlooked": Mutant(
        "lost update", (sqlite,), "_READER", lambda real: real.replace("LIMIT 1", "LIMIT 0")
    ),
    "intents-are-not-taken-back": Mutant(
        "error", (sqlite,), "_REPLACE", lambda real: real.replace("REPLACE", "IGNORE")
    ),
    "interrupted-owners-keep-their-lease": Mutant("progress", (settle,), "owning", lambda _: lambda _, work: work),
    "a-release-can-be-interrupted": Mutant("locks", (execution,), "regardless", lambda _: lambda make, *_: make()),
    "approval-is-not-needed": Mutant("approval", (approvals,), "lacks", _returns(None)),
    "approvals-never-expire": Mutant("approval", (approvals,), "lacks", lambda real: lambda op, now: real(op, 0.0)),
}
