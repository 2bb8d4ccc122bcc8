"""Rules broken on purpose. Each replaces one function of the real code, and names the check that must notice."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from saga._engine import joining, sending
from saga._engine.ownership import Run
from saga._rules import evidence, order, planner, resolution
from saga._rules.state import Leg, SagaState
from saga.effects.contract import Contract
from saga.stores import sqlite


class Mutant(NamedTuple):
    caught_by: str
    owners: tuple[Any, ...]
    attribute: str
    make: Any  # from the real thing to the broken one
    look_from: int = 0  # for a fault that few schedules show, a seed that did; it only shortens the search


def _returns(value):
    return lambda real: lambda *args, **kwargs: value


def _at_once(real):
    def procedure(*args):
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


def _decide_at_once(real):
    return lambda saga, contracts, now, busy, plan: plan.records.append(planner.moved("committing"))


def _drop_late_evidence(real):
    return lambda run, events: None


def _no_fencing(real):
    return real[: real.index("WHERE s.uid")] + "WHERE s.uid = excluded.uid RETURNING mail"


MUTANTS = {
    "blind-resend": Mutant("A1", (resolution, sending), "key_alive", _returns(True)),
    "keys-never-expire": Mutant("A1", (resolution, sending), "key_alive", _any_key_lives, 374),
    "send-before-intent": Mutant("A1", (Run,), "secure", _at_once, 376),
    "absent-is-proof-at-once": Mutant("A1", (evidence, resolution), "absent_at", _absent_at_once, 58),
    "absent-needs-no-bound": Mutant("A1", (evidence, resolution), "absent_at", _unbounded_absent, 58),
    "business-keys-ignored": Mutant("A1", (joining,), "claim", _at_once, 81),
    "claims-are-not-verified": Mutant("A2", (evidence,), "_interpret", _mishears("claimed", "done")),
    "holds-are-not-confirmed": Mutant("A2", (order.ReleaseWalk,), "work", _skip_confirms),
    "commit-with-open-joins": Mutant("A2", (planner,), "_decide", _decide_at_once, 337),
    "undo-before-resolving": Mutant("A3", (order.UndoWalk,), "work", _undo_the_unknown),
    "lost-reply-is-failure": Mutant("A4", (evidence,), "_interpret", _mishears("lost", "rejected")),
    "partial-is-not-undone": Mutant("A4", (order.UndoWalk,), "work", _skip_partial),
    "nothing-is-staged": Mutant("A5", (Contract,), "waits_for_commit", lambda _: False),
    "irreversible-jumps-the-queue": Mutant("A5", (order,), "in_the_way", _returns(None)),
    "no-point-of-no-return": Mutant("A5", (Leg,), "is_release", lambda _: False, 39),
    "undo-in-any-order": Mutant("order", (order.UndoWalk,), "__init__", _undo_in_any_order, 46),
    "late-evidence-dropped": Mutant("promise", (Run,), "_salvage", _drop_late_evidence, 454),
    "no-fencing": Mutant("promise", (sqlite,), "_UPSERT", _no_fencing, 116),
    "absent-never-counts": Mutant("progress", (evidence, resolution), "absent_at", _returns(None)),
    "never-resends": Mutant("progress", (resolution,), "key_alive", _returns(False)),
    "never-aborts-alone": Mutant("progress", (SagaState,), "can_abort", lambda _: False),
}


@contextmanager
def broken(name):
    _, owners, attribute, make, _ = MUTANTS[name]
    replacement = make(getattr(owners[0], attribute))
    with patch.object(owners[0], attribute, replacement), patch.object(owners[-1], attribute, replacement):
        yield
