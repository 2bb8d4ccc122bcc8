"""A turn keeps its saga between calls. Anyone else can still have it at once, and the turn then knows that."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from saga import Busy, Coordinator, Pending, Rejected
from saga._agents import turn_sagas
from saga._engine.session import keeping
from tests.settling.children import Children
from tests.settling.world import World, on_sqlite, raises, recovered, until

from .test_turns import Awaited, either_way

SAGA = "turn:chat/1/0"
HOUR = 3600  # as a lease, so that a test which waits for one to run out fails


def desk(world):
    world.tool("look", read_only=True)
    world.tool("seat", idempotent=True, undo={"idempotent": True})  # its outcome can be found again
    world.tool("credit", undo=True)
    world.tool("book")
    world.tool("ship", stageable=False, wait=0, probe={"every": 0.01})
    return world.effects


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path / "ledger.jsonl")
    desk(world)
    return world


@pytest.fixture
def way():
    return "sync"


@pytest.fixture
def replica(make, world, way):
    """Makes a coordinator, and returns it with the turn as it has it."""

    def factory(id="1", *, lease=HOUR, **options):
        coordinator = make(world.effects, lease=lease)
        turn = coordinator.turn("chat", id, **options)
        return coordinator, Awaited(turn) if way == "async" else turn

    return factory


@pytest.fixture
def never_in_a_hurry(monkeypatch):
    """A release that may wait does so for as long as the test runs."""
    monkeypatch.setattr("saga._runtime.Runtime.release_after", HOUR)
    monkeypatch.setattr(keeping, "BRIEF", HOUR)


def landed(world):
    return [(row["name"], row["data"]) for row in world.rows("landed") if row["name"] != "look"]


def row(coordinator):
    return coordinator._runtime.store.load(SAGA)


def at_rest(coordinator):
    until(lambda: not row(coordinator).held)


def answered(turn):
    while (answer := turn.finish("Done.")).feedback:
        pass
    return answer.text


@either_way
def test_its_calls_and_its_commit_claim_nothing(replica, world):
    coordinator, turn = replica()
    for name in "seat", "look", "credit", "book":
        turn.invoke(name, {"data": 1})
        at_rest(coordinator)
    assert answered(turn) == "Done."
    assert landed(world) == [("seat", 1), ("credit", 1), ("book", 1)]
    assert row(coordinator).epoch == 1


@either_way
@pytest.mark.parametrize("name", ["seat", "credit", "book"])
def test_two_replicas_take_turns(replica, world, name):
    turns = replica()[1], replica()[1]
    for n in range(4):
        assert turns[n % 2].invoke(name, {"data": n}, f"call-{n}").state != "failed"
    assert "repeats an earlier call" in turns[0].invoke(name, {"data": 3}, "call-3").text
    assert answered(turns[0]) == "Done."
    assert landed(world) == [(name, n) for n in range(4)]


@either_way
@pytest.mark.parametrize("how", ["abort", "next turn", "request"])
@pytest.mark.parametrize("then", ["seat", "book", "replay", "finish"])
@on_sqlite
def test_a_turn_that_was_aborted_elsewhere_does_not_go_on_from_memory(replica, world, how, then):
    (ours, turn), (theirs, next_turn) = replica(), replica("2")
    turn.invoke("seat", {"data": 1}, "first")
    if how == "abort":
        theirs.abort(SAGA)
    elif how == "next turn":
        next_turn.news()
    else:  # it only posts, so the epoch stays as it was
        at_rest(ours)
        request = {"e": "abort_requested", "by": "Ann", "why": "a mistake", "t": theirs._runtime.store.now()}
        theirs._runtime.store.post(row(ours).uid, [request])
    if then == "finish":
        told = turn.finish("Done.").feedback
    else:
        told = turn.invoke(*(("seat", {"data": 1}, "first") if then == "replay" else (then, {"data": 2}))).text
    assert "undone" in told
    assert world.ledger == ["seat", "undo seat"]


@on_sqlite
def test_calls_side_by_side_keep_their_order_when_the_first_must_begin_again(replica, world):
    (_, turn), (_, other) = replica(), replica()
    turn.invoke("book", {"data": 0})
    other.invoke("look")

    async def batch():
        await asyncio.gather(*(turn.ainvoke("book", {"data": n}) for n in (1, 2, 3)))

    asyncio.run(batch())
    assert answered(turn) == "Done."
    assert landed(world) == [("book", n) for n in range(4)]


def test_two_replicas_that_both_begin_the_turn_send_its_call_once(replica, world, monkeypatch):
    monkeypatch.setattr(turn_sagas.TurnSagas, "_is_stale", lambda sagas: not sagas.loaded)  # as if at one moment
    turns = replica()[1], replica()[1]
    for turn in turns:
        turn.news()
    assert [turn.invoke("credit", {"data": 1}, "call-1").state for turn in turns] == ["confirmed"] * 2
    assert world.requests == ["credit"]


def test_a_first_call_knows_what_another_turn_has_done_since_the_news(replica, world):
    (_, first), (_, second) = replica("1"), replica("2")
    first.news()
    world.after["credit"] = raises(TimeoutError())
    assert second.invoke("credit", {"data": 1}).state == "unknown"
    first.invoke("credit", {"data": 1})
    assert world.requests == ["credit"]


def test_nothing_is_released_after_a_report_that_came_while_an_outcome_waited(replica, world, never_in_a_hurry):
    (_, turn), (other, _) = replica(), replica()
    turn.invoke("book")
    other.report(turn.invoke("seat").operation.key, Rejected("it was declined"))
    assert turn.finish("Done.").feedback
    assert "book" not in world.requests


def killed_after(url, world, name):
    keeping.BRIEF = HOUR
    coordinator = Coordinator(url, desk(world), lease=HOUR)
    coordinator._runtime.release_after = HOUR
    turn = coordinator.turn("chat", "1")
    turn.news()
    for n in range(2):
        turn.invoke(name, {"data": n}, f"call-{n}")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("name", ["seat", "credit", "book"])
def test_a_replica_goes_on_at_once_after_a_kill_between_calls(url, replica, world, name, monkeypatch):
    monkeypatch.setattr(keeping, "SILENCE", 0.1)
    with Children() as children:
        assert children.run(killed_after, url, world, name) == -signal.SIGKILL
    coordinator, turn = replica()
    assert row(coordinator).held == (name == "seat")
    for n in range(3):
        assert turn.invoke(name, {"data": n}, f"call-{n}").state != "failed"
    assert answered(turn) == "Done."
    assert landed(world) == [(name, n) for n in range(3)]


@on_sqlite
def test_a_new_call_after_a_kill_is_told_the_outcome_that_was_waiting(url, replica, world, monkeypatch):
    monkeypatch.setattr(keeping, "SILENCE", 0.1)
    with Children() as children:
        assert children.run(killed_after, url, world, "seat") == -signal.SIGKILL
    _, turn = replica()
    assert "seat-id" in turn.invoke("seat", {"data": 2}).text
    assert turn.invoke("seat", {"data": 2}).state == "confirmed"
    assert answered(turn) == "Done."
    assert landed(world) == [("seat", n) for n in range(3)]


@on_sqlite
@pytest.mark.parametrize("name", ["seat", "credit", "book"])
def test_the_next_turn_hears_of_a_killed_one_that_it_aborts(url, replica, world, name, monkeypatch):
    monkeypatch.setattr(keeping, "SILENCE", 0.1)
    with Children() as children:
        assert children.run(killed_after, url, world, name) == -signal.SIGKILL
    assert replica("2")[1].news().count(f"- {name}(") == 2
    assert world.ledger == ([] if name == "book" else [name] * 2 + [f"undo {name}"] * 2)


@on_sqlite
@pytest.mark.parametrize("name", ["seat", "credit"])
def test_a_call_in_flight_is_not_taken_for_silence(replica, world, name, monkeypatch):
    """One whose outcome can be found again says so when it takes long. Any other need not."""
    monkeypatch.setattr(keeping, "BRIEF", 0.01 if name == "seat" else HOUR)
    monkeypatch.setattr(keeping, "SILENCE", 0.0)
    (coordinator, turn), (_, other), go = replica(), replica(lease=0.2), threading.Event()
    world.before[name] = lambda call: go.wait(30) and None
    with ThreadPoolExecutor() as pool:
        call = pool.submit(turn.invoke, name)
        try:
            until(lambda: world.requests and (name != "seat" or row(coordinator).events[-1]["e"] == "attended"), 10)
            with pytest.raises(Busy):
                other.invoke("look")
        finally:
            go.set()
    assert (call.result().state, world.requests) == ("confirmed", [name])


@on_sqlite
@pytest.mark.usefixtures("never_in_a_hurry")
def test_a_turn_that_never_stops_calling_lets_go_when_it_is_asked(replica, world):
    (_, turn), (other, _) = replica(), replica()
    turn.invoke("seat", {"data": 0})
    with ThreadPoolExecutor() as pool:
        aborting, calls = pool.submit(other.abort, SAGA), iter(range(1, 10_000))
        until(lambda: turn.invoke("seat", {"data": next(calls)}).state != "confirmed", 20)
    assert aborting.result().state == "aborted"
    assert world.ledger.count("seat") == world.ledger.count("undo seat")


@on_sqlite
@pytest.mark.usefixtures("never_in_a_hurry")
@pytest.mark.parametrize("how", ["block", "pause", "close", "another object"])
def test_a_release_that_waits_is_written_when_the_turn_is_left(replica, how):
    (coordinator, turn), (reader, _) = replica(), replica()
    turn.invoke("seat")
    assert row(reader).held
    if how == "block":
        with turn:
            pass
    elif how == "pause":
        turn.pause()
    elif how == "close":
        coordinator.close()
    else:
        coordinator.turn("chat", "1").news()
    assert not row(reader).held
    assert reader.receipt(SAGA).operations[0].state == "confirmed"


@on_sqlite
@either_way
def test_a_turn_that_is_dropped_times_out(replica, world):
    coordinator, turn = replica(resume_within=0.2)
    turn.invoke("seat")
    del turn
    gc.collect()
    recovered(coordinator, SAGA, "aborted")
    assert world.ledger == ["seat", "undo seat"]
    until(lambda: not (coordinator._runtime.live or coordinator._runtime.kept))


@on_sqlite
def test_it_times_out_though_no_worker_saw_that(replica, world):
    coordinator, turn = replica(resume_within=0.05)
    turn.invoke("credit")
    until(lambda: coordinator._runtime.store.now() > row(coordinator).due)
    assert "not resumed in time" in turn.invoke("seat").text
    assert world.ledger == ["credit", "undo credit"]


@on_sqlite
def test_a_pending_call_is_probed_while_the_model_thinks(replica, world):
    world.after["ship"] = lambda call: Pending()
    coordinator, turn = replica()
    turn.invoke("seat")
    assert turn.invoke("ship").state == "pending"
    until(lambda: coordinator.receipt(SAGA).operations[1].state == "confirmed", step=coordinator.recover)
    assert "ship-id" in turn.finish("It is on its way.").feedback


def test_a_turn_whose_saga_was_aborted_and_forgotten_begins_a_new_one(replica, world):
    coordinator, turn = replica()
    turn.invoke("credit", {"data": 1})
    coordinator.abort(SAGA)
    coordinator.prune(0, keep_ids=0)
    assert turn.invoke("credit", {"data": 2}).state == "confirmed"
    assert answered(turn) == "Done."
    assert world.ledger == ["credit", "undo credit", "credit"]
    assert coordinator.receipt(SAGA).state == "committed"


def forks_between_calls(url, world):
    with closing(Coordinator(url, desk(world), background=False)) as coordinator:
        turn = coordinator.turn("chat", "1")
        turn.invoke("book", {"data": "before"})
        if (child := os.fork()) == 0:
            turn.invoke("book", {"data": "child"})
            os._exit(0)
        os.waitpid(child, 0)
        turn.invoke("book", {"data": "parent"})
        answered(turn)


def test_a_forked_child_and_its_parent_do_not_write_as_one_owner(url, world):
    with Children() as children:
        assert children.run(forks_between_calls, url, world) == 0
    assert landed(world) == [("book", "before"), ("book", "child"), ("book", "parent")]


@on_sqlite
def test_late_evidence_is_news_though_its_saga_was_taken_for_spent(replica, make, world):
    coordinator, first = replica()
    key = first.invoke("credit").operation.key
    answered(first)
    second = coordinator.turn("chat", "2")
    assert second.news() is None
    assert second.finish("It is there.", claims=[key]).text == "It is there."
    make(world.effects).report(key, Rejected("it bounced"))
    assert "credit" in coordinator.turn("chat", "3").news()
