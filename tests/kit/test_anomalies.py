"""Each anomaly has a history that trips it, and a near miss that does not."""

import math
from contextlib import suppress
from datetime import datetime

import pytest

from saga import Call, effect
from saga.testing import Counterexample, History, Record, anomalies, explore, histories


def ledger(*lines):
    """Each is `saga key [action]`, or that and its fields. They are a second apart, from 1."""
    pairs = [(line, {}) if isinstance(line, str) else line for line in lines]
    return [Record(at, *line.split(), **fields) for at, (line, fields) in enumerate(pairs, 1)]


def committed(*wanted, saga="a", **fields):
    return History(saga, "committed", wanted, **fields)


def aborted(**fields):
    return History("a", "aborted", **fields)


PAY, FOR_GOOD, UNHEARD = {"intent": "pay"}, {"irreversible": True}, {"landed": False}
X, ADD = {"resources": "row"}, {"resources": "row", "commutes": "add"}
B = committed(saga="b")

# What trips it, with the times of its evidence, and then the near miss. Each is a ledger and its histories.
CASES = {
    "A1 one key": ([1, 2], (["a k", "a k"], []), (["a k", ("a k", UNHEARD)], [])),
    "A1 two keys": ([1, 2], ([("a k", PAY), ("b l", PAY)], []), ([("a k", PAY), "a k undo", ("b l", PAY)], [])),
    "A1 after its undo": ([1, 3], (["a k", "a k undo", "a k"], []), (["a k", "a k undo", ("a k", UNHEARD)], [])),
    "A1 an undo": ([2, 3], (["a k", "a k-undo undo", "a k undo"], []), (["a k", "a k-undo undo"], [])),
    "A1 a confirm": ([2, 3], (["a k", "a k confirm", "a k confirm"], []), (["a k", "a k confirm"], [])),
    "A2 dropped": ([], ([("a k", UNHEARD)], [committed("k")]), ([("a k", UNHEARD)], [History("a", "committing", "k")])),
    "A2 half done": ([1], ([("a k", {"partial": True})], [committed("k")]), ([("a k", PAY)], [committed("pay")])),
    "A2 said early": ([1], (["a k"], [committed("k", settled=0.5)]), (["a k"], [committed("k", settled=1)])),
    "A2 a hold": (
        [1],
        ([("a k", {"hold": True})], [committed("k")]),
        ([("a k", {"hold": True}), "a k confirm"], [committed("k")]),
    ),
    "A3 ahead of its effect": ([1], ([("a k undo", UNHEARD), "a k"], []), (["a k", ("a k undo", UNHEARD)], [])),
    "A3 a lucky guess": (
        [1, 2],
        (["a k", "a k undo"], [aborted(learned={})]),
        (["a k", "a k undo"], [aborted(learned={"k": 1.5})]),
    ),
    "A4 an abort": ([1], (["a k", ("a k undo", UNHEARD)], [aborted()]), (["a k"], [History("a", "aborting")])),
    "A4 said early": ([1], (["a k", "a k undo"], [aborted(settled=1.5)]), (["a k", "a k undo"], [aborted(settled=2)])),
    "A4 a loser": ([1], (["a k"], [committed(discarded="k")]), (["a k", "a k undo"], [committed(discarded="k")])),
    "A5 undecided": ([1], ([("a k", FOR_GOOD)], [committed(decided=2)]), ([("a k", FOR_GOOD)], [committed(decided=1)])),
    "A5 aborted": (
        [1],
        ([("a k", FOR_GOOD), "a k undo"], [aborted()]),
        ([("a k", FOR_GOOD | UNHEARD)], [aborted()]),
    ),
    "A6 a result": (
        [1, 2, 3],
        (["a k", ("b l", {"uses": "k"}), "a k undo"], []),
        (["a k", ("b l", {"uses": "k"}), "b l undo", "a k undo"], []),
    ),
    "A6 a read": (
        [1, 2, 3],
        ([("a k", X), ("b r read", X), "a k undo", "b l"], []),
        ([("a k", X), ("b r read", X), "a k undo", ("b r read", X), "b l"], [B]),
    ),
    "A6 a loser's write": (
        [1, 2, 3],
        ([("b k", X), ("b l", X), "b k undo"], [B]),
        ([("b k", ADD), ("b l", ADD), "b k undo"], [B]),
    ),
    "A7 interleaved": (
        [1, 2, 3],
        ([("a k", X), ("b l", X), ("a m", X)], []),
        ([("a k", ADD), ("b l", ADD), ("a m", ADD)], []),
    ),
    "A7 undone from under": (
        [1, 2, 3],
        ([("a k", X), ("b l", X), "a k undo"], [History("b", "open")]),
        ([("a k", X), "a k undo", ("b l", X)], []),
    ),
    "A7 unsettled": (
        [1, 3],
        ([("a k", X), "a m", ("b l", X)], [committed(decided=1.5, settled=4)]),
        ([("a k", X), ("a m", FOR_GOOD), ("b l", X)], [committed(decided=1.5, settled=4)]),
    ),
    "A8": ([1, 2, 3], (["a k", "a k reaction", "a k undo"], []), (["a k", "a l", "a l reaction", "a k undo"], [])),
}


@pytest.mark.parametrize("case", CASES)
def test_an_anomaly_and_its_near_miss(case):
    times, (lines, said), (near, said_of_it) = CASES[case]
    (found,) = anomalies(reversed(ledger(*lines)), said)
    assert (found.code, [it.at for it in found.evidence], found.admitted) == (case[:2], times, False)
    assert anomalies(ledger(*near), said_of_it) == []


def test_what_a_history_owns_up_to_is_not_silent():
    found = anomalies(ledger(("a k", FOR_GOOD)), [aborted(decided=math.inf, admits={"A4": ["k"], "A5": "key"})])
    assert [(it.code, it.admitted) for it in found] == [("A4", True), ("A5", False)]
    assert str(found[0]).splitlines() == [
        "A4 uncompensated residue in a (admitted): k stands, though it is aborted",
        "  at 1: do k in a",
    ]


def test_a_long_line_of_writers_is_judged():
    records = [Record(n, f"s{n}", f"k{n}", resources="hot") for n in range(20_000)]
    said = [History(f"s{n}", "committed", f"k{n}", decided=n, settled=n + 0.5 + (n == 7)) for n in range(20_000)]
    assert [(it.code, it.key) for it in anomalies(records, said)] == [("A7", "k8")]


def test_a_bad_record_is_refused():
    with pytest.raises(ValueError, match="action is one of"):
        Record(1, "a", "k", "refund")
    with pytest.raises(TypeError, match="time is a number"):
        Record(datetime.now(), "a", "k")
    for state in ("abort", "Committed", "aborted\n"):
        with pytest.raises(ValueError, match="would count as unsettled"):
            History("a", state)


def recording(now, records, keys=True):
    def record(call, action="do", **fields):
        if not (keys and any(it.action == action and call.key.startswith(it.key) for it in records)):
            records.append(Record(now(), call.saga_id, call.key, action, **fields))

    @effect(idempotent=True, writes="seat")
    def book(call: Call) -> None:
        record(call, resources="seat")

    @effect(idempotent=True, open_world=True, stageable=False)
    def offer(call: Call) -> None:
        record(call, irreversible=True)
        record(call, "reaction")

    @effect(idempotent=True)
    def unrecorded() -> None: ...

    for it in (book, offer):
        it.compensate(idempotent=True)(lambda call: record(call, "undo"))
    return book, offer, unrecorded


def test_a_journals_history_against_a_ledger(make):
    records = []
    book, offer, unrecorded = effects = recording(lambda: coordinator._runtime.store.now(), records)
    coordinator = make(effects)
    with coordinator.saga("kept") as s:
        with s.branch("loser") as branch:
            book()
            branch.discard()
        book()
        unrecorded()
    with suppress(LookupError), coordinator.saga("dropped"):
        offer()
        raise LookupError

    def found(records, *effects):
        return [(it.code, it.saga, it.admitted) for it in anomalies(records, histories(coordinator, effects or None))]

    admitted = [("A5", "dropped", True), ("A8", "dropped", True)]
    assert found(records, book, "offer") == admitted
    assert found(records) == [("A2", "kept", False), *admitted]
    assert ("A4", "kept", False) in found([it for it in records if it.action != "undo"], book)


@pytest.mark.parametrize("keys", [True, False])
def test_the_checker_serves_as_an_invariant(keys):
    class World:
        def __init__(self, clock):
            self.records = []
            self.effects = recording(clock, self.records, keys)

    def plan(coordinator, world):
        with coordinator.saga("trip"):
            world.effects[0]()

    def invariant(world, receipt, coordinator):
        assert not (found := anomalies(world.records, histories(coordinator))), found[0]

    if keys:
        assert explore(plan, invariant, effects=lambda world: world.effects, world=World, depth=1).depth == 1
    else:
        with pytest.raises(Counterexample, match="A1 duplicated effect in trip"):
            explore(plan, invariant, effects=lambda world: world.effects, world=World)
