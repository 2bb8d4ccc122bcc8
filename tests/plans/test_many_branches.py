"""A branch costs the same after any number of others. The cost is counted in function calls and in bytes."""

import sys
from contextlib import contextmanager, suppress

import pytest

from saga import Aborted, Call, Diverged, Rejected, Unsettled, effect
from tests.settling.world import Dropped, on_sqlite, raises

pytestmark = on_sqlite


def undoable(name, **options):
    @effect(name=name, idempotent=True, **options)
    def tool(n: int, on: int = 0) -> str:
        if n < 0:
            raise Rejected("no")
        return f"id{n}"

    @tool.compensate(idempotent=True)
    def undo(call: Call, result: str) -> None: ...

    return tool


@effect(read_only=True, reads="r{on}")
def get(on: int) -> int:
    return on


@effect(writes="r{on}")
def mail(on: int) -> None: ...


hold, put, keyed = undoable("hold"), undoable("put", writes="r{on}"), undoable("keyed", key="k{on}")
add = undoable("add", writes="r{on}", commutes="add")
EFFECTS = [get, mail, hold, put, keyed, add]
BODIES = {
    "plain": hold,
    "one resource": lambda n: [get(0), put(n)][1],
    "own resource": lambda n: put(n, n),
    "commuting": lambda n: [get(0), add(n)][1],
    "staged": lambda n: mail(0),
    "one key": lambda n: keyed(0),
    "rejected": lambda n: put(-1),
}


class Calls:
    """Counts the calls in and from the engine and its rules. The writer's vary with when the heartbeat comes."""

    count = 0

    def __call__(self, frame, event, argument):
        self.count += frame.f_globals.get("__name__", "").startswith(("saga._rules", "saga._engine"))


@contextmanager
def counting():
    sys.setprofile(calls := Calls())
    try:
        yield calls
    finally:
        sys.setprofile(None)


def a_round(s, body, n):
    """A branch that raises from a nested one, one that is kept, and a write that follows the value of that."""
    with suppress(Dropped, Rejected), s.branch(f"lost {n}") as outer, outer.branch("inner"):
        body(2 * n)
        raise Dropped
    if body is not BODIES["one key"]:
        with suppress(Rejected), s.branch(f"kept {n}"):
            body(2 * n + 1)
    with s.branch(f"read {n}"):
        op = hold(n + 10_000)
    hold(len(op.value))


def cost_of(work):
    """The lesser of two, since a heartbeat may make or spare a write."""
    costs = []
    for _ in range(2):
        with counting() as calls:
            work()
        costs.append(calls.count)
    return min(costs)


@pytest.mark.parametrize("body", BODIES)
def test_a_branch_costs_the_same_late_in_a_saga(make, body):
    coordinator, numbers = make(EFFECTS), iter(range(1000))
    with coordinator.saga("s") as s:

        def more():
            a_round(s, BODIES[body], next(numbers))

        more()  # the first has none before it
        early = cost_of(more)
        for _ in range(8):
            more()
        late = cost_of(more)
    assert late < 1.01 * early
    events = coordinator._runtime.store.load("s").events
    assert max(len(repr(event)) for event in events if event["e"] == "called") < 300


def test_so_it_does_after_one_that_cannot_be_backed_out(make, world):
    stuck = world.tool("stuck", undo=True)
    world.before["undo stuck"] = raises(Rejected("too late"))
    numbers = iter(range(1000))
    with pytest.raises(Unsettled), make([*EFFECTS, stuck]).saga() as s:
        with s.branch("first") as first:
            stuck(), stuck()
            first.discard()
        costs = [cost_of(lambda: a_round(s, hold, next(numbers))) for _ in range(5)]
    assert costs[-1] < 1.01 * costs[1]
    assert world.requests == ["stuck", "stuck", "undo stuck"]


def kept_and_then_discarded(s, count):
    branches = []
    for n in range(count):
        with s.branch(f"b{n}") as branch:
            put(n, n)
        branches.append(branch)
    for branch in branches[:-1]:
        s.branch(branch.name).discard()


@pytest.mark.parametrize("ending", ["commit", "abort", "rerun"])
def test_a_saga_of_branches_ends_and_runs_again_in_linear_time(make, ending):
    coordinator = make(EFFECTS)

    def cost(count):
        with counting() as calls:
            if ending == "rerun":
                with coordinator.saga(f"s{count}") as s:
                    kept_and_then_discarded(s, count)
                    s.suspend(600)
            with suppress(Dropped), coordinator.saga(f"s{count}") as s:
                kept_and_then_discarded(s, count)
                if ending == "abort":
                    raise Dropped
            assert coordinator.receipt(f"s{count}").state == ("aborted" if ending == "abort" else "committed")
        return calls.count / count, len(repr(coordinator._runtime.store.load(f"s{count}").events)) / count

    cost(2)
    (few_calls, few_bytes), (many_calls, many_bytes) = cost(10), cost(40)
    assert many_calls < 1.03 * few_calls
    assert many_bytes < 1.1 * few_bytes


@pytest.mark.parametrize("loser", [0, 1, 2])
def test_a_call_uses_every_write_in_its_resource_however_far_back(make, loser):
    with pytest.raises(Aborted, match="which was discarded"), make(EFFECTS).saga() as s:
        for n in range(3):
            with s.branch(f"b{n}"):
                put(n)
        get(0)
        for n in {loser, 2}:
            s.branch(f"b{n}").discard()


@pytest.mark.parametrize("reads_last", [False, True])
def test_so_does_a_read_use_each_write_that_commutes_but_only_while_it_is_in_place(make, reads_last):
    with suppress(Aborted), make(EFFECTS).saga() as s:
        with s.branch("first") as first:
            add(1)
        with s.branch("reader") as reader:
            get(0)
            reader.discard()
        add(2)
        if reads_last:
            first.discard()
        get(0)
        first.discard()
    assert s.receipt.state == ("committed" if reads_last else "aborted")


def test_a_write_follows_a_value_even_if_the_first_one_to_do_so_is_withdrawn(make):
    with pytest.raises(Aborted, match="hold used put"), make(EFFECTS).saga() as s:
        with s.branch("air") as air:
            op = put(1)
        length = len(op.value)
        first = mail(length)
        hold(length)
        s.withdraw(first)
        air.discard()


def test_a_rerun_is_held_to_each_loser_that_it_has_not_discarded_again(make):
    coordinator = make(EFFECTS)
    for discards in ("abc", "ac"):
        with coordinator.saga("s") as s:
            for name in "abc":
                with s.branch(name):
                    hold(1)
            for name in discards:
                s.branch(name).discard()
            s.suspend(600)
    with pytest.raises(Diverged, match="discarding the branch 'b' again"), coordinator.resume("s"):
        pass
