"""A turn repeats nothing that its model was not told of, and passes no answer over a call that was never sent."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import make_url

from saga import Denied, Rejected
from saga._agents import deduplication, invoke
from saga._engine.core.steps import sleep
from saga.checks import confine
from tests.settling.cancelling import CancelAt, leases, sweep
from tests.settling.world import World, on_sqlite, raises, recovered, until

pytestmark = on_sqlite


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger.jsonl")


def answered(turn):
    """The gate's last word on a model that says that all is done."""
    while (answer := turn.finish("All done.")).feedback:
        pass
    return answer


def landed(world):
    return [(row["name"], row["data"]) for row in world.rows("landed")]


# Calls that were never sent.


@pytest.mark.parametrize("asked_again", [False, True])
def test_another_call_of_its_effect_does_not_hide_one_that_found_its_resource_locked(make, world, asked_again):
    world.tool("seat", writes="{data}", undo=True, idempotent=True, wait=0)
    coordinator = make(world.effects)
    rival, turn = coordinator.turn("rival"), coordinator.turn("chat")
    rival.invoke("seat", {"data": "A"})
    assert [turn.invoke("seat", {"data": seat}).state for seat in "AB"] == ["failed", "confirmed"]
    rival.abort()
    if asked_again:
        assert turn.invoke("seat", {"data": "A"}).state == "confirmed"
    answer = answered(turn)
    assert answer.statement is None if asked_again else answer.withheld
    assert world.ledger == ["seat", "seat", "undo seat", "seat" if asked_again else "undo seat"]


def test_a_call_that_was_taken_for_a_rewording_is_stated_once_the_first_is_done(make, world):
    world.tool("credit", stageable=False, wait=0)
    world.after["credit"] = raises(TimeoutError())
    coordinator = make(world.effects)
    turn = coordinator.turn("chat")
    first = turn.invoke("credit", {"data": "Ann"})
    assert turn.invoke("credit", {"data": "Bob"}).state == "failed"
    coordinator.report(first.operation.key, {"id": "credit-id"})
    answer = answered(turn)
    assert landed(world) == [("credit", "Ann")]
    assert answer.statement.endswith("- credit: done\n- credit: not sent")


def lose_the_lease(url):
    with closing(sqlite3.connect(make_url(url).database)) as database, database:
        database.execute("UPDATE saga_sagas SET epoch = epoch + 1, held = 0")


@pytest.mark.parametrize("aborted_meanwhile", [False, True])
def test_a_call_that_was_lost_with_the_lease_keeps_the_answer_back(make, world, url, aborted_meanwhile):
    def needs_approval(call):
        lose_the_lease(url)
        if aborted_meanwhile:
            other.abort("turn:chat/1/0")
        return False

    world.tool("look", read_only=True)
    world.tool("pay", approval=needs_approval)
    coordinator, other = make(world.effects), make(world.effects)
    turn = coordinator.turn("chat", "1")
    turn.invoke("look")
    assert turn.invoke("pay").operation is None
    answer = answered(coordinator.turn("chat", "1"))
    assert answer.withheld
    assert answer.text == "This did not go through:\n- pay: not sent"
    assert world.ledger == ["look"]


def test_a_call_is_not_said_to_be_withdrawn_until_that_is_journaled(make, world, url, monkeypatch):
    def withdraw(*args):
        lose_the_lease(url)
        real(*args)

    real = invoke.withdraw
    monkeypatch.setattr(invoke, "withdraw", withdraw)
    world.tool("book")
    turn = make(world.effects).turn("chat")
    turn.invoke("book")
    assert turn.invoke("withdraw_staged_call", {"call": "book"}).state == "unknown"
    monkeypatch.undo()
    assert turn.invoke("withdraw_staged_call", {"call": "book"}).state == "confirmed"
    answered(turn)
    assert world.requests == []


def test_a_hold_that_an_abort_left_unconfirmed_does_not_pass_for_done(make, world):
    world.tool("hotel", stageable=False, confirm=True)
    turn = make(world.effects, checks=[lambda plan: False]).turn("chat")
    assert turn.invoke("hotel").state == "confirmed"
    assert answered(turn).withheld
    assert "no record that this was done: hotel" in turn.finish("Booked.", claims=["hotel"]).feedback
    assert world.ledger == ["hotel"]


@pytest.mark.parametrize("run_again", [False, True])
def test_a_later_turn_does_not_take_a_hold_that_was_never_confirmed_for_its_own_call(make, world, run_again):
    world.tool("hotel", stageable=False, confirm=True)
    coordinator = make(world.effects)
    coordinator.turn("chat", "1").invoke("hotel")
    for _ in range(1 + run_again):
        turn = coordinator.turn("chat", "2")
        again = turn.invoke("hotel")
        assert (again.state, "only reserved, and could not be undone" in again.text) == ("partial", True)
        assert answered(turn).withheld
    assert world.ledger == ["hotel"]


def test_a_model_that_hears_of_a_hold_that_was_never_confirmed_can_make_another(make, world):
    world.tool("hotel", stageable=False, confirm=True)
    coordinator = make(world.effects)
    coordinator.turn("chat", "1").invoke("hotel")
    turn = coordinator.turn("chat", "2")
    assert [turn.invoke("hotel").state for _ in "12"] == ["partial", "confirmed"]
    assert not answered(turn).withheld
    assert world.ledger == ["hotel", "hotel", "confirm hotel"]


def test_a_hold_whose_undo_has_no_reply_is_not_called_done(make, world):
    world.tool("hotel", confirm=True, undo={"wait": 0})
    world.after["undo hotel"] = raises(TimeoutError())
    turn = make(world.effects, checks=[lambda plan: False]).turn("chat")
    turn.invoke("hotel")
    assert "- hotel: only reserved, and its undo is not confirmed" in answered(turn).text


@pytest.mark.parametrize("joiner_aborts", [False, True])
def test_a_call_that_joins_a_hold_is_only_reserved_until_that_is_confirmed(make, world, joiner_aborts):
    world.tool("hotel", confirm=True, undo=True, key="room", wait=0)
    coordinator = make(world.effects)
    owner, joiner = coordinator.turn("one", "1"), coordinator.turn("other", "1")
    owner.invoke("hotel")
    assert "This is reserved" in joiner.invoke("hotel").text
    joiner.abort() if joiner_aborts else answered(joiner)
    assert "- hotel: only reserved, by an earlier request" in str(coordinator.receipt("turn:other/1/0"))
    assert not answered(owner).withheld
    receipt = recovered(coordinator, "turn:other/1/0", "aborted" if joiner_aborts else "committed")
    assert "- hotel: done, by an earlier request" in str(receipt)
    assert world.ledger == ["hotel", "confirm hotel"]


def test_a_cancelled_pause_is_dropped_quietly_if_another_caller_has_taken_the_turn(make, world, caplog):
    world.tool("book", stageable=False)
    go = threading.Event()
    world.before["book"] = lambda call: go.wait(45) and None
    first, second = make(world.effects, lease=0.2), make(world.effects)

    async def pause():
        await CancelAt(first.turn("chat", "1").apause(), [0])

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(second.turn("chat", "1").invoke, "book")
        until(lambda: world.requests)
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(pause())
        until(lambda: not first._runtime.drivers._detached)
        go.set()
    assert (call.result().state, caplog.messages) == ("confirmed", [])


# Repeats.


@pytest.mark.parametrize("leg", ["confirm", "undo"])
def test_a_call_whose_confirm_or_undo_is_in_doubt_is_not_made_again_in_other_words(make, world, leg):
    world.tool("hotel", stageable=False, **{leg: {"wait": 0}})
    world.after[f"{leg} hotel"] = raises(TimeoutError())
    coordinator = make(world.effects, checks=[lambda plan: leg == "confirm"])
    first, second = coordinator.turn("chat", "1"), coordinator.turn("chat", "2")
    first.invoke("hotel", {"data": "room 1"})
    assert answered(first).withheld
    assert "may repeat" in second.invoke("hotel", {"data": "Room one"}).text
    assert world.ledger == ["hotel", f"{leg} hotel"]


def test_a_failed_release_that_a_person_may_retry_is_not_sent_again_by_a_later_turn(make, world):
    world.tool("book")
    world.tool("pay")
    world.before["pay"] = raises(Denied("the token has expired"), times=1)
    coordinator = make(world.effects)
    first, second = coordinator.turn("chat", "1"), coordinator.turn("chat", "2")
    first.invoke("book")
    key = first.invoke("pay").operation.key
    assert answered(first).withheld
    again = second.invoke("pay")
    assert answered(second).withheld
    coordinator.retry(key, by="operator")
    recovered(coordinator, "turn:chat/1/0", "committed")
    assert world.ledger == ["book", "pay"]
    assert "Do not repeat it" in again.text


def test_a_turn_that_is_run_again_does_not_repeat_an_earlier_call_that_it_had_heard_of(make, world):
    world.tool("credit", stageable=False, wait=0)
    world.after["credit"] = raises(TimeoutError(), times=1)
    coordinator = make(world.effects)
    turn = coordinator.turn("chat", "1")
    key = turn.invoke("credit").operation.key
    answered(turn)
    coordinator.report(key, {"id": "credit-id"})
    coordinator.commit("turn:chat/1/0")
    for call_id in "ab":  # the first answer is lost on its way to the user
        turn = coordinator.turn("chat", "2")
        assert "not done again" in turn.invoke("credit", {}, call_id).text
        assert answered(turn).text == "All done."
    assert world.ledger == ["credit"]
    coordinator.turn("chat", "3").invoke("credit")
    assert world.ledger == ["credit", "credit"]


def test_a_turn_that_is_run_again_replays_the_call_that_succeeded_under_the_id_of_one_that_failed(make, world):
    world.tool("seat", undo=True)
    world.before["seat"] = raises(Rejected("try again"), times=1)
    coordinator = make(world.effects)
    first, again = coordinator.turn("chat", "1"), coordinator.turn("chat", "1")
    assert [first.invoke("seat", {}, "a").state for _ in range(2)] == ["failed", "confirmed"]
    assert [again.invoke("seat", {}, "b").state for _ in range(2)] == ["confirmed", "confirmed"]
    assert world.ledger == ["seat"]


def test_a_cancelled_call_that_is_made_again_happens_once(make, world):
    world.tool("seat", undo=True, idempotent=True)
    coordinator, turns = make(world.effects), {}

    async def start(id):
        turns[id] = coordinator.turn(id, "1")
        return turns[id].ainvoke("seat", {"data": id}, "first")

    async def run():
        *cancelled, _ = await sweep(start)
        for id in cancelled:
            assert (await turns[id].ainvoke("seat", {"data": id}, "second")).state == "confirmed"

    asyncio.run(run())
    assert sorted(landed(world)) == [("seat", id) for id in sorted(turns)]


def test_no_cancel_undoes_a_write_that_stands_alone(make, world):
    world.tool("look", read_only=True, reads="stock")
    world.tool("seat", writes="{data}", undo=True, idempotent=True)
    coordinator = make(world.effects)

    async def start(id):
        turn = coordinator.turn(id, "1", atomic=False)
        await turn.ainvoke("look")
        return turn.ainvoke("seat", {"data": id})

    asyncio.run(sweep(start))
    until(lambda: not leases(coordinator))
    assert set(world.ledger) == {"look", "seat"}


# Labels.


def test_a_secret_that_an_earlier_turn_releases_late_binds_the_turn_that_hears_it(make, world):
    world.tool("look", read_only=True)
    world.tool("unseal", approval=True, wait=0, labels="secret")
    world.tool("post", open_world=True)
    coordinator = make(world.effects, checks=[confine("secret")])
    first, second = coordinator.turn("chat", "1"), coordinator.turn("chat", "2")
    key = first.invoke("unseal").operation.key
    answered(first)
    second.invoke("look")
    coordinator.approve(key, by="manager")
    recovered(coordinator, "turn:chat/1/0", "committed")
    assert "unseal-id" in second.news()
    second.invoke("post", {"data": "unseal-id"})
    assert answered(second).withheld
    assert world.ledger == ["look", "unseal"]


def test_news_in_one_calls_result_does_not_make_the_next_call_of_that_response_a_new_one(make, world):
    world.tool("mail", open_world=True)
    world.tool("credit", stageable=False)
    coordinator = make(world.effects)
    for run in ("aborted", "again"):
        turn = coordinator.turn("chat", "1")
        results = [turn.invoke(name, {"data": "Ann"}, f"{name} {run}") for name in ("mail", "credit")]
        if run == "aborted":
            turn.abort()
    assert "credit" in results[0].text
    assert landed(world) == [("credit", "Ann")]


@pytest.mark.parametrize("staged", [False, True])
def test_a_repeat_that_is_told_as_unknown_is_not_made_again_in_other_words(make, world, url, staged):
    def losing_the_lease(*args):
        patch.undo()
        lose_the_lease(url)
        return real(*args)

    world.tool("credit", stageable=staged)
    coordinator = make(world.effects)
    coordinator.turn("chat", "1").invoke("credit", {"data": "Ann"})
    turn, real = coordinator.turn("chat", "1"), invoke.arguments_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deduplication, "arguments_of", losing_the_lease)
        assert turn.invoke("credit", {"data": "Ann"}, "again").state == "unknown"
    assert "may repeat your earlier call" in turn.invoke("credit", {"data": "Anne"}).text
    answered(turn)
    assert landed(world) == [("credit", "Ann")]


def test_a_replay_that_was_told_as_unknown_is_news_at_the_gate(make, world, url, monkeypatch):
    def losing_the_lease(*args):
        monkeypatch.undo()
        session, *_ = args
        session.execution.runtime.drivers.run(session.execution.flush())  # which takes the lease back
        lose_the_lease(url)
        session.execution.record({"e": "heard", "ops": []}, urgent=True)  # so that it has something to flush
        return real(*args)

    world.tool("credit", stageable=False)
    turn, real = make(world.effects).turn("chat", "1"), invoke.arguments_of
    turn.invoke("credit", {}, "first")
    monkeypatch.setattr(deduplication, "arguments_of", losing_the_lease)
    assert turn.invoke("credit", {}, "first").state == "unknown"
    assert "credit-id" in turn.finish("I do not know if that went through.").feedback
    assert world.ledger == ["credit"]


def test_a_call_that_a_refusal_spoke_of_is_not_made_again_when_its_turn_is(make, world):
    world.tool("credit", stageable=False)
    coordinator = make(world.effects)
    coordinator.turn("chat", "1").invoke("credit", {"data": "Ann"})
    turn = coordinator.turn("chat", "1")
    turn.news()
    assert "may repeat your earlier call" in turn.invoke("credit", {"data": "Bob"}).text
    assert "it was not done again" in turn.invoke("credit", {"data": "Ann"}).text
    assert landed(world) == [("credit", "Ann")]


def test_a_cancelled_write_that_another_process_committed_is_not_made_again(make, world, url):
    async def slow_at_first(saga):
        if not checking.is_set():
            checking.set()
            await taken_over.wait()
            calls[0].cancel()

    async def run():
        calls.append(asyncio.create_task(turn.ainvoke("credit", {}, "first")))
        await checking.wait()
        lose_the_lease(url)
        await replica.turn("chat", "1", atomic=False).afinish("Done.")
        assert world.ledger == ["credit"]
        taken_over.set()
        await asyncio.wait(calls)
        assert calls[0].cancelled()
        assert (await turn.ainvoke("credit", {}, "second")).state == "confirmed"

    world.tool("credit")
    calls, checking, taken_over = [], asyncio.Event(), asyncio.Event()
    coordinator, replica = (make(world.effects, checks=[slow_at_first], lease=60) for _ in range(2))
    turn = coordinator.turn("chat", "1", atomic=False)
    asyncio.run(run())
    assert world.ledger == ["credit"]


@pytest.mark.parametrize("atomic", [True, False])
def test_news_in_one_calls_refusal_does_not_let_a_rewording_in_the_same_response_through(make, world, atomic):
    world.tool("credit", stageable=False, wait=0)
    world.after["credit"] = raises(TimeoutError(), times=1)
    coordinator = make(world.effects)
    first = coordinator.turn("chat", "1", atomic=atomic)
    key = first.invoke("credit", {"data": "for the delay"}).operation.key
    answered(first)
    coordinator.report(key, {"id": "credit-id"})
    coordinator.recover()
    turn = coordinator.turn("chat", "2", atomic=atomic)
    for data in ("for the bag", "for being late"):
        assert "may repeat your earlier call" in turn.invoke("credit", {"data": data}).text
    assert turn.invoke("credit", {"data": "for the bag"}).state == "confirmed"
    assert [data for _, data in landed(world)] == ["for the delay", "for the bag"]


def test_a_pause_does_not_vouch_for_news_that_a_restart_had_lost(make, world):
    world.tool("credit", stageable=False, wait=0)
    world.tool("seat", undo=True)
    world.after["credit"] = raises(TimeoutError(), times=1)
    coordinator = make(world.effects)
    first = coordinator.turn("chat", "1")
    key = first.invoke("credit", {"data": "for the delay"}).operation.key
    answered(first)
    coordinator.report(key, {"id": "credit-id"})
    coordinator.recover()
    lost, restarted, resumed = (coordinator.turn("chat", "2") for _ in range(3))
    assert "credit" in lost.news()
    lost.pause()
    restarted.invoke("seat", {"data": "A"})
    restarted.pause()
    assert "may repeat your earlier call" in resumed.invoke("credit", {"data": "for being late"}).text
    assert landed(world) == [("credit", "for the delay"), ("seat", "A")]


def test_a_write_that_is_undone_is_news_though_the_lease_was_lost_as_it_was_told(make, world, url):
    def losing_the_lease(session, *args, **kwargs):
        coordinator._runtime.drivers.run(session.execution.flush())
        lose_the_lease(url)
        return real(session, *args, **kwargs)

    world.tool("seat", undo=True)
    coordinator, real = make(world.effects), invoke.result_of
    turn = coordinator.turn("chat", "1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(invoke, "result_of", losing_the_lease)
        assert turn.invoke("seat", {"data": "A"}).state == "confirmed"
    turn.abort()
    assert "undone" in coordinator.turn("chat", "1").invoke("seat", {"data": "B"}).text
    assert world.ledger == ["seat", "undo seat"]


def test_a_withdrawn_call_does_not_stand_for_its_repeat_that_was_lost_with_the_lease(make, world, url, monkeypatch):
    def losing_the_lease(*args):
        monkeypatch.undo()
        lose_the_lease(url)
        return real(*args)

    world.tool("book")
    coordinator, real = make(world.effects), invoke.arguments_of
    turn = coordinator.turn("chat", "1")
    turn.invoke("book")
    turn.invoke("withdraw_staged_call", {"call": "book"})
    monkeypatch.setattr(deduplication, "arguments_of", losing_the_lease)
    assert turn.invoke("book").operation is None
    assert answered(coordinator.turn("chat", "1")).withheld


def test_a_cancelled_call_does_not_make_it_forget_what_the_call_beside_it_was_told(make, world, monkeypatch):
    world.tool("set")
    turn, real = make(world.effects).turn("chat"), deduplication.Calls.invoke

    def slowly(calls, session, name, arguments, *rest):
        result = yield from real(calls, session, name, arguments, *rest)
        yield sleep(60 if arguments["data"] == "B" else 0)
        return result

    async def batch():
        with monkeypatch.context() as patched:
            patched.setattr(deduplication.Calls, "invoke", slowly)
            first, second = (asyncio.create_task(turn.ainvoke("set", {"data": it}, it)) for it in "AB")
            await asyncio.wait([first, second], timeout=1)
            second.cancel()
            await asyncio.wait([first, second])
        for it in "BA":
            await turn.ainvoke("set", {"data": it}, f"{it} again")

    asyncio.run(batch())
    answered(turn)
    assert landed(world)[-2:] == [("set", "B"), ("set", "A")]
