"""Rules broken on purpose. Each replaces one function of the real code, and names the check that must notice."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from saga._engine import joining, lifecycle, reading, sending, settling
from saga._engine.locking import Locks
from saga._engine.ownership import Run
from saga._rules import authority, branches, evidence, order, planner, resolution, sharing
from saga._rules.state import Leg, SagaState
from saga.effects.contract import Contract
from saga.stores import places, sqlite

from .world import simulate

SEEDS = Path(__file__).with_name("seeds.json")  # for each mutant, schedules that caught it; they shorten the search
_SEARCH = 5000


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
            with patch.object(saga, attribute, {}):
                return real(saga, *args)

        return ready

    return make


def _lets_go_while(state):
    def thin_out(run):
        if run.saga.has_places and run.saga.state == state:
            yield from run.locks.let_go(of_all=True)

    return lambda real: thin_out


def _any_groups_commute(real):
    return lambda place, queue: [it for it in real(place, queue) if sharing.WRITE in (it.mode, place.mode)]


def _forgets_backouts(real):
    def notices(saga, kept):
        told = real(saga, kept)
        return {name: {**it, "failed": it["failed"] + it["aborted"], "aborted": []} for name, it in told.items()}

    return notices


def _no_writers(real):
    def ask(run, names, found, question):
        return real(run, names, found, lambda saga, name: [])

    return ask


def _overlooks_failures(real):
    def release(saga, *args):
        with patch.object(order, "OPEN_WORLD", None if saga.walk and saga.walk.stuck else order.OPEN_WORLD):
            real(saga, *args)

    return release


def _open_world_first(real):
    return lambda walk, leg: (real(walk, leg) + 1) % 4


def _loses_in_name_only(real):
    def lose(saga, branch):
        branch.state = "lost"

    return lose


def _drop_late_evidence(real):
    return lambda run, events: None


def _no_fencing(real):
    return real[: real.index("WHERE s.uid")] + "WHERE s.uid = excluded.uid RETURNING mail"


MUTANTS = {
    "blind-resend": Mutant("A1", (resolution, sending), "key_alive", _returns(True)),
    "keys-never-expire": Mutant("A1", (resolution, sending), "key_alive", _any_key_lives),
    "send-before-intent": Mutant("A1", (Run,), "secure", _at_once),
    "absent-is-proof-at-once": Mutant("A1", (evidence, resolution), "absent_at", _absent_at_once),
    "absent-needs-no-bound": Mutant("A1", (evidence, resolution), "absent_at", _unbounded_absent),
    "business-keys-ignored": Mutant("A1", (joining,), "claim", _at_once),
    "claims-are-not-verified": Mutant("A2", (evidence,), "_interpret", _mishears("claimed", "done")),
    "holds-are-not-confirmed": Mutant("A2", (order.ReleaseWalk,), "work", _skip_confirms),
    "commit-with-open-joins": Mutant("A2", (planner,), "_ready", _ready_without("joins")),
    "undo-before-resolving": Mutant("A3", (order.UndoWalk,), "work", _undo_the_unknown),
    "lost-reply-is-failure": Mutant("A4", (evidence,), "_interpret", _mishears("lost", "rejected")),
    "partial-is-not-undone": Mutant("A4", (order.UndoWalk,), "work", _skip_partial),
    "nothing-is-staged": Mutant("A5", (Contract,), "waits_for_commit", lambda _: False),
    "irreversible-jumps-the-queue": Mutant("order", (order,), "in_the_way", _returns(None)),
    "no-point-of-no-return": Mutant("A5", (Leg,), "is_release", lambda _: False),
    "undo-in-any-order": Mutant("order", (order.UndoWalk,), "__init__", _undo_in_any_order),
    "late-evidence-dropped": Mutant("promise", (Run,), "_salvage", _drop_late_evidence),
    "no-fencing": Mutant("promise", (sqlite,), "_UPSERT", _no_fencing),
    "absent-never-counts": Mutant("progress", (evidence, resolution), "absent_at", _returns(None)),
    "never-resends": Mutant("progress", (resolution,), "key_alive", _returns(False)),
    "never-aborts-alone": Mutant("progress", (SagaState,), "can_abort", lambda _: False),
    "reads-are-not-followed": Mutant("early commit", (reading,), "_ask_writers", _no_writers),
    "readers-do-not-wait": Mutant("early commit", (planner,), "_ready", _ready_without("reads")),
    "aborts-do-not-cascade": Mutant("A6", (sharing,), "notices", _forgets_backouts),
    "losers-may-be-used": Mutant("A6", (branches,), "users_of_losers", _returns(())),
    "branches-build-on-nothing": Mutant("A6", (branches,), "built_on", lambda _: lambda *args: set()),
    "writers-do-not-queue": Mutant("A7", (sharing,), "ahead_of", _returns([])),
    "any-groups-commute": Mutant("A7", (sharing,), "ahead_of", _any_groups_commute),
    "places-go-before-the-undo": Mutant("A7", (settling,), "_thin_out", _lets_go_while("aborting")),
    "places-go-at-the-decision": Mutant("A7", (settling,), "_thin_out", _lets_go_while("committing")),
    "writes-interleave": Mutant("serial order", (Locks,), "acquire", _at_once),
    "stale-reads-may-write": Mutant("lost update", (sharing,), "lost_update", _returns(None)),
    "touches-take-no-place": Mutant("turn", (lifecycle,), "_take_places", _at_once),
    "open-world-goes-first": Mutant("release", (order.ReleaseWalk,), "rank", _open_world_first),
    "failures-hold-nothing-back": Mutant("release", (planner,), "_release", _overlooks_failures),
    "losers-are-not-undone": Mutant("A4", (order.LoserWalk,), "work", _returns(None)),
    "losers-are-released": Mutant("losers", (branches,), "_lose", _loses_in_name_only),
    "deadlocks-are-not-found": Mutant("progress", (Locks,), "find_deadlock", _at_once),
    "commits-wait-unseen": Mutant("progress", (Locks,), "declare_waits", _at_once),
    "places-are-never-left": Mutant("places", (places,), "leave", _returns(None)),
    "approval-is-not-needed": Mutant("approval", (authority,), "lacks", _returns(None)),
    "approvals-never-expire": Mutant("approval", (authority,), "lacks", lambda real: lambda op, now: real(op, 0.0)),
}


@contextmanager
def broken(name):
    _, owners, attribute, make = MUTANTS[name]
    replacement = make(getattr(owners[0], attribute))
    with patch.object(owners[0], attribute, replacement), patch.object(owners[-1], attribute, replacement):
        yield


def catching(store, name, first=()):
    """The seeds at which a mutant is caught by its own check. It tries `first`, and then counts up from 0."""
    rule = MUTANTS[name].caught_by
    for seed in dict.fromkeys([*first, *range(_SEARCH)]):
        with broken(name):
            world = simulate(store, seed, until=rule)
        if rule in dict(world.violations):
            yield seed


def pinned():
    return json.loads(SEEDS.read_text())


def pin(seeds):
    SEEDS.write_text("{\n" + ",\n".join(f'  "{name}": {found}' for name, found in seeds.items()) + "\n}\n")
