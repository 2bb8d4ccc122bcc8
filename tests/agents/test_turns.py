"""Turns and the answer gate with no framework, judged by the stand-in service's ledger."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import Coordinator, NotFound, Pending, Pruned, Rejected, effect
from saga._engine.core.loading import view
from tests.settling.children import Children
from tests.settling.world import World, on_sqlite, raises, until

either_way = pytest.mark.parametrize("way", ["sync", "async"])
CLAIM = "I've applied it."


class Ask(Exception):
    """What a framework raises in a tool to wait for a person."""


class Awaited:
    """A turn whose methods are its awaited forms."""

    def __init__(self, turn):
        self.turn, self.stream = turn, turn.stream

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(getattr(self.turn, f"a{name}")(*args, **kwargs))


def desk(world):
    world.tool("look", read_only=True)
    world.tool("seat", idempotent=True, undo=True)
    world.tool("book")
    world.tool("cancel")
    world.tool("credit", stageable=False, wait=0)
    world.tool("charge", stageable=False, wait=0, probe={"settles_within": 600, "every": 120})
    world.tool("hotel", undo=True, confirm={"wait": 0})
    world.tool("refund", approval=True, wait=0)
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
def coordinator(make, world):
    coordinator = make(world.effects)
    coordinator._runtime.pauses = (Ask,)
    return coordinator


@pytest.fixture
def turn(coordinator, way):
    """Each call makes a new object, which knows only the journal, as another replica would."""

    def factory(id="1", **options):
        made = coordinator.turn("chat", id, **options)
        return Awaited(made) if way == "async" else made

    return factory


def stored(coordinator):
    return sorted(coordinator._runtime.store.starting_with("turn:chat/", 100), key=lambda saga: saga.id)


def interceptions(coordinator):
    return [why for saga in stored(coordinator) for why in view(saga).gate.interceptions]


def assert_passes(answer, text):
    assert (answer.text, answer.feedback, answer.statement, answer.withheld) == (text, None, None, False)


def assert_withheld(answer, *words):
    assert answer.withheld
    assert answer.text == answer.statement
    assert CLAIM not in answer.text + answer.rest
    for word in words:
        assert word in answer.text


# Clean turns.


@either_way
def test_a_clean_turn_passes_and_writes_no_mail(turn, coordinator, world):
    chat = turn("0")
    assert chat.news() is None
    assert_passes(chat.finish("Hello."), "Hello.")
    assert stored(coordinator) == []
    chat = turn()
    assert [chat.invoke(name, "{}", "c").state for name in ("look", "seat", "hotel")] == ["confirmed"] * 3
    assert_passes(chat.finish("Done.", claims=["look", "seat"]), "Done.")
    assert world.ledger == ["look", "seat", "hotel", "confirm hotel"]
    assert [(saga.state, saga.inbox) for saga in stored(coordinator)] == [("committed", [])]
    assert turn("2").news() is None


@either_way
def test_a_staged_call_is_released_and_the_model_gets_its_result(turn, coordinator, world):
    chat = turn()
    assert chat.invoke("book", {"data": "A"}, "c").state == "staged"
    assert world.requests == []
    first = chat.finish("Booked.")
    assert first.text == first.rest == ""
    assert "book-id" in first.feedback
    assert "not done again" in chat.invoke("book", {"data": "A"}, "c").text
    assert_passes(chat.finish("It is book-id."), "It is book-id.")
    assert world.requests == ["book"]
    assert interceptions(coordinator) == ["unseen"]
    assert turn("2").news() is None


@on_sqlite
def test_an_identical_request_in_a_later_turn_is_a_new_one(turn, world):
    for id in "12":
        chat = turn(id)
        chat.invoke("credit", {"data": 25}, "call_0")
        assert_passes(chat.finish("Done."), "Done.")
    assert world.ledger == ["credit", "credit"]


# The gate.


@either_way
def test_a_credit_that_times_out_is_not_claimed(turn, coordinator, world):
    world.after["credit"] = raises(TimeoutError())
    chat = turn()
    assert chat.invoke("credit", {"data": 25}, "a").state == "unknown"
    assert chat.invoke("credit", {"data": 25}, "b").state == "unknown"
    assert chat.invoke("credit", {"data": "25.00"}, "c").state == "failed"
    answer = chat.finish(CLAIM)
    assert_withheld(answer, "credit: it is not known whether this happened", "A person needs to look")
    assert answer.text == str(coordinator.receipt("turn:chat/1/0"))
    assert "turn:" not in answer.text
    assert world.requests == ["credit"]
    assert interceptions(coordinator) == ["open"]


@on_sqlite
def test_the_statement_says_when_it_is_checked_again_and_can_follow_the_answer(turn, world):
    world.before["charge"] = lambda call: Pending()
    chat = turn(keep_answer=True)
    assert chat.invoke("charge").state == "pending"
    answer = chat.finish(CLAIM)
    assert not answer.withheld
    assert answer.text == answer.rest == f"{CLAIM}\n\n{answer.statement}"
    assert "checked again in about" in answer.statement


@either_way
def test_sold_out_at_the_commit_undoes_the_rest_and_the_model_can_try_again(turn, coordinator, world):
    world.before["book"] = raises(Rejected("sold out"), times=1)
    chat = turn()
    chat.invoke("seat")
    chat.invoke("book", {"data": "A"})
    assert "sold out" in chat.finish(CLAIM).feedback
    assert world.ledger == ["seat", "undo seat"]
    chat.invoke("seat")
    chat.invoke("book", {"data": "B"})
    assert "book-id" in chat.finish("Booked B.").feedback
    answer = chat.finish("Booked B.")
    assert answer.text.startswith("Booked B.")
    assert "book: not done (sold out)" in answer.statement
    assert world.ledger == ["seat", "undo seat", "seat", "book"]
    assert interceptions(coordinator) == ["unseen", "unseen", "retried"]


@on_sqlite
@pytest.mark.parametrize("arguments", [{}, {"wrong": 1}, "{not json"], ids=["rejected", "invalid", "broken"])
@pytest.mark.parametrize("gives_up", [False, True])
def test_a_failed_write_keeps_the_rest_back_unless_it_is_given_up(turn, world, arguments, gives_up):
    world.before["credit"] = raises(Rejected("over the limit"))
    chat = turn()
    chat.invoke("cancel")
    assert "unless the failed call of credit is corrected or given up" in chat.invoke("credit", arguments).text
    assert chat.invoke("proceed_without", {"tool": "seat"}).text == "Not done: tool must be one of: credit."
    for _ in range(2 * gives_up):
        assert chat.invoke("proceed_without", '{"tool": "credit"}').state == "confirmed"
    assert chat.finish(CLAIM).feedback
    assert_withheld(chat.finish(CLAIM), "credit: not ", "cancel: done" if gives_up else "cancel: not done")
    assert world.ledger == ["cancel"] * gives_up


@on_sqlite
def test_a_staged_call_can_be_withdrawn(turn, world):
    chat = turn()
    assert 'call="book#0"' in chat.invoke("book", {"data": "A"}).text
    chat.invoke("book", {"data": "B"})
    assert "book#0, book#1" in chat.invoke("withdraw_staged_call", {"call": "book"}).text
    for _ in range(2):
        assert chat.invoke("withdraw_staged_call", {"call": "book#0"}).state == "confirmed"
    assert chat.finish("B.").feedback
    assert chat.finish("B.").text == "B.\n\nThis is what happened:\n- book: not done\n- book: done"
    assert [row["data"] for row in world.rows("request")] == ["B"]


@on_sqlite
def test_a_claim_with_no_call_is_sent_back_once_and_then_withheld(turn, coordinator):
    assert "no record that this was done: credit" in turn().finish(CLAIM, claims="credit").feedback
    assert_withheld(turn().finish(CLAIM, claims=["credit"]), "no record that this was done: credit")
    assert interceptions(coordinator) == ["claim", "claim"]


@on_sqlite
def test_a_model_that_never_stops_staging_is_stopped(turn, world):
    chat, answers = turn(), []
    for n in range(5):
        chat.invoke("book", {"data": n})
        answers.append(chat.finish(CLAIM))
    assert all(answer.feedback for answer in answers[:4])
    assert_withheld(answers[4])
    assert answers[4].text.count("book: done") == len(world.ledger) == 5


@on_sqlite
def test_a_check_that_rejects_reaches_the_model_and_the_user(make, world):
    def nothing_goes(plan):
        raise Rejected("not today")

    chat = make(world.effects, checks=[nothing_goes]).turn("chat")
    assert chat.news() is None
    assert chat.stream("One moment. ") == "One moment. "
    chat.invoke("seat")
    assert chat.stream(CLAIM) == ""
    assert "not today" in chat.finish(CLAIM).feedback
    assert_withheld(chat.finish(CLAIM), "seat: undone")
    assert world.ledger == ["seat", "undo seat"]


# Later turns.


@either_way
def test_a_late_outcome_is_news_until_the_model_has_answered_on_it(turn, coordinator, world):
    world.after["credit"] = raises(TimeoutError())
    chat = turn()
    key = chat.invoke("credit", {"data": 25}).operation.key
    chat.finish(CLAIM)
    answer = turn("2").finish("It is sunny.")
    assert answer.text.startswith("It is sunny.\n\nAbout an earlier request.")
    coordinator.report(key, {"id": "CR-9"})
    coordinator.recover()
    chat = turn("3")
    assert "CR-9" in chat.news()
    chat.abort("the model was down")
    assert "CR-9" in turn("4").finish("Anything else?").feedback  # its caller never asked for the news
    chat = turn("5")
    assert "CR-9" in chat.news()
    assert_passes(chat.finish("It went through."), "It went through.")
    assert turn("6").news() is None
    assert world.requests == ["credit"]


@on_sqlite
@pytest.mark.parametrize("again", [25, "25 dollars"])
def test_an_open_write_is_not_repeated_in_a_later_turn_nor_is_half_a_plan_committed(turn, world, again):
    world.after["credit"] = raises(TimeoutError())
    chat = turn()
    chat.invoke("credit", {"data": 25})
    chat.finish(CLAIM)
    chat = turn("2")
    chat.invoke("cancel")
    assert "Outcome unknown" in chat.invoke("credit", {"data": again}).text
    assert chat.finish(CLAIM).feedback
    assert_withheld(chat.finish(CLAIM), "cancel: not done", "it is not known whether this happened")
    assert world.requests == ["credit"]


@on_sqlite
def test_news_is_in_the_statement_when_the_answer_that_told_it_is_withheld(turn, coordinator, world):
    world.before["charge"], world.before["credit"] = lambda call: Pending(), raises(Rejected("no"))
    chat = turn()
    key = chat.invoke("charge").operation.key
    chat.finish(CLAIM)
    coordinator.report(key, {"id": "CH-1"})
    coordinator.recover()
    chat = turn("2")
    assert chat.news()
    chat.invoke("credit")
    assert_withheld(chat.finish(CLAIM), "credit: not done", "charge: done")


@on_sqlite
@pytest.mark.parametrize("ending", ["an error", "silence"])
@pytest.mark.parametrize("asks_for_news", [False, True])
def test_what_a_turn_with_no_answer_left_is_told_and_not_repeated(turn, world, ending, asks_for_news):
    chat = turn()
    for name in ("seat", "credit", "book"):
        chat.invoke(name)
    if ending == "an error":
        with pytest.raises(ConnectionError), chat:
            raise ConnectionError
    chat = turn("2")
    told = chat.news() if asks_for_news else chat.invoke("credit").text
    assert "done, and could not be undone" in told
    assert world.ledger == ["seat", "credit", "undo seat"]


@on_sqlite
def test_a_hold_whose_confirm_is_lost_is_not_claimed_and_its_end_is_news(turn, coordinator, world):
    world.after["confirm hotel"] = raises(TimeoutError())
    chat = turn()
    key = chat.invoke("hotel").operation.key
    assert "reserved, but not final" in chat.finish(CLAIM).feedback
    assert_withheld(chat.finish(CLAIM), "reserved, but not final")
    coordinator.resolve(f"{key}-confirm", None, by="on-call")
    coordinator.recover()
    assert "): done." in turn("2").news()


@pytest.mark.parametrize("verdict", ["approve", "deny"])
def test_an_approval_that_is_wanted_at_the_gate(turn, coordinator, world, verdict):
    chat = turn()
    chat.invoke("seat")
    chat.invoke("refund", {"data": 90}, "a")
    assert_withheld(chat.finish(CLAIM), "refund: not done yet, as it waits for approval")
    assert "waits for approval" in turn("2").finish("Yes.").statement
    assert "repeats an earlier call" in turn("3").invoke("refund", {"data": 90}, "b").text
    (wanted,) = coordinator.approvals()
    getattr(coordinator, verdict)(wanted.key, by="a manager")
    coordinator.recover()
    assert ("refund-id" if verdict == "approve" else "undone") in turn("4").news()
    assert world.ledger == ["seat", "refund" if verdict == "approve" else "undo seat"]


@on_sqlite
def test_conversations_and_scopes_do_not_hear_of_each_other(coordinator, world):
    world.after["credit"] = raises(TimeoutError())
    names = [("a", None), ("a/1", None), ("a", "t"), ("t:a", None), ("é" * 200, None), ("é" * 201, None)]
    for conversation, scope in names:
        chat = coordinator.turn(conversation, "1", scope=scope)
        chat.invoke("credit")
        assert "earlier" not in chat.finish(CLAIM).text
    assert len(world.ledger) == len(names)


# Streaming.


@on_sqlite
def test_text_flows_until_a_write_is_unconfirmed(turn):
    chat = turn()
    chat.news()
    for name in ("look", "seat", "look"):
        chat.invoke(name)
        assert chat.stream(name) == name
    chat.invoke("book")
    assert chat.stream(CLAIM) == ""
    assert turn().stream(CLAIM) == ""  # on a replica that has not read the journal
    assert chat.finish(CLAIM).rest == ""
    assert chat.stream("It is book-id.") == "It is book-id."
    assert chat.finish("It is book-id.").rest == ""


@on_sqlite
def test_held_text_is_released_by_the_gate_or_replaced(turn, world):
    chat = turn()
    chat.invoke("hotel")
    assert chat.stream("It is ") + chat.stream("booked.") == ""
    assert chat.finish("It is booked.").rest == "It is booked."
    world.after["credit"] = raises(TimeoutError())
    chat = turn("2")
    chat.news()
    assert chat.stream("One moment.") == "One moment."
    chat.invoke("credit")
    assert chat.stream(CLAIM) == ""
    answer = chat.finish(CLAIM)
    assert answer.rest == f"\n\n{answer.statement}"


@on_sqlite
def test_an_answer_that_was_not_streamed_is_not_lost(turn):
    chat = turn()
    chat.news()
    chat.stream("Let me look.")
    chat.invoke("look")
    assert chat.finish("Here it is.").rest == "Here it is."


@on_sqlite
@pytest.mark.parametrize("other", ["in flight", "refused"])
def test_one_confirmed_call_does_not_release_text_for_its_parallel_neighbour(turn, world, other):
    chat, go = turn(), {name: threading.Event() for name in ("seat", "credit")}
    for name, event in go.items():
        world.before[name] = lambda call, event=event: event.wait(30) and None
    with ThreadPoolExecutor() as pool:
        seat = pool.submit(chat.invoke, "seat")
        until(lambda: world.requests)
        credit = pool.submit(chat.invoke, "credit", {"wrong": 1} if other == "refused" else {})
        until(lambda: credit.done() or "credit" in world.requests)
        go["seat"].set()
        assert seat.result().state == "confirmed"
        shown = chat.stream(CLAIM)
        go["credit"].set()
    assert shown == ""


# Parallel calls and cancellation.


def test_parallel_calls_run_side_by_side_in_one_saga(turn, coordinator, world):
    together = threading.Barrier(6)
    world.before["seat"] = lambda call: [together.wait(30), None][1]

    async def main():
        chat = turn()
        await chat.anews()
        results = await asyncio.gather(*(chat.ainvoke("seat", {"data": n}, "same id") for n in range(6)))
        assert {result.state for result in results} == {"confirmed"}
        return await chat.afinish("Done.")

    assert_passes(asyncio.run(main()), "Done.")
    assert sorted(row["data"] for row in world.rows("request")) == list(range(6))
    assert len(stored(coordinator)) == 1


def test_cancelling_a_turn_undoes_it_with_the_call_in_flight(turn, coordinator, world):
    go = threading.Event()
    world.after["seat"] = lambda call: go.wait(30) and None

    async def talk():
        async with turn() as chat:
            await chat.ainvoke("book")
            await chat.ainvoke("seat")

    async def main():
        task = asyncio.create_task(talk())
        await asyncio.to_thread(until, lambda: world.ledger)
        task.cancel()
        await asyncio.sleep(0.02)
        go.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert world.ledger == ["seat", "undo seat"]
    assert coordinator.receipt("turn:chat/1/0").state == "aborted"


@on_sqlite
def test_a_call_that_is_cancelled_as_it_takes_the_saga_over_gives_the_lease_back(make, world, monkeypatch):
    coordinator = make(world.effects, lease=3600)
    chat, store = coordinator.turn("chat", "1"), coordinator._runtime.store
    coordinator.turn("chat", "1").invoke("seat")
    claim, claiming, go = store.claim, threading.Event(), threading.Event()
    monkeypatch.setattr(store, "claim", lambda *args: (claiming.set(), go.wait(30), claim(*args))[-1])

    async def main():
        task = asyncio.create_task(chat.ainvoke("credit"))
        await asyncio.to_thread(claiming.wait, 30)
        task.cancel()
        await asyncio.sleep(0)
        go.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.wait_for(chat.aabort(), 30)

    asyncio.run(main())
    assert world.requests == ["seat", "undo seat"]


# Pauses, replicas and crashes.


@either_way
def test_a_tool_that_pauses_undoes_nothing_and_resuming_twice_repeats_nothing(turn, coordinator, world):
    world.before["credit"] = raises(Ask(), times=2)
    chat = turn(resume_within=30)
    chat.invoke("seat", {}, "a")
    for amount in (1, 2):  # two calls of one step, and each asks
        with pytest.raises(Ask):
            chat.invoke("credit", {"data": amount}, f"b{amount}")
    assert view(stored(coordinator)[0]).abandon_at > time.time() + 3600
    coordinator.recover()
    assert world.requests == ["seat", "credit", "credit"]
    for _ in range(2):
        chat = turn()
        assert [chat.invoke("credit", {"data": n}, f"b{n}").state for n in (2, 1)] == ["confirmed"] * 2
        assert_passes(chat.finish("Done."), "Done.")
    assert world.ledger == ["seat", "credit", "credit"]


@on_sqlite
def test_a_chunk_or_an_answer_with_no_text_is_taken_and_one_that_is_not_text_commits_nothing(turn, world):
    chat = turn()
    chat.invoke("book")
    assert chat.stream(None) == ""
    with pytest.raises(TypeError, match="the model's text, not list"):
        chat.finish([{"type": "text", "text": CLAIM}])
    assert world.ledger == []
    assert chat.finish(None, claims=None).feedback
    assert chat.stream(None) == ""
    assert chat.finish("Booked.").rest == "Booked."


@on_sqlite
def test_a_paused_call_that_is_never_made_again_is_not_claimed(turn, world):
    world.before["credit"] = raises(Ask())
    with pytest.raises(Ask), turn() as chat:
        chat.invoke("seat")
        chat.invoke("credit")
    chat = turn()
    assert chat.finish(CLAIM).feedback
    assert_withheld(chat.finish(CLAIM), "credit: not done")
    assert world.ledger == ["seat", "undo seat"]


@pytest.mark.parametrize("worker", [False, True])
def test_a_turn_that_timed_out_while_paused_does_not_go_on_as_if_it_had_not(turn, coordinator, world, worker):
    chat = turn()
    chat.invoke("seat", {}, "a")
    chat.pause(0.01)
    time.sleep(0.05)
    if worker:
        coordinator.recover()
    chat = turn()
    result = chat.invoke("credit", {}, "b")
    assert result.state == "failed"
    assert "not resumed in time" in result.text
    assert world.ledger == ["seat", "undo seat"]
    chat.pause()  # what it was told survives another pause
    chat = turn()
    assert [chat.invoke(name, {}, "c").state for name in ("seat", "credit")] == ["confirmed"] * 2
    assert not chat.finish("Done.").withheld
    assert world.ledger == ["seat", "undo seat", "seat", "credit"]


def play(chat, ids):
    for name, id in zip(("seat", "credit", "book"), ids, strict=True):
        for _ in range(2):
            chat.invoke(name, {"data": 1}, id)
    while (answer := chat.finish("Done.")).feedback:
        pass
    return answer


@on_sqlite
@pytest.mark.parametrize("finished", [False, True])
def test_a_turn_that_is_run_again_with_new_call_ids_repeats_nothing(turn, world, finished):
    if finished:
        play(turn(), "abc")
    else:
        turn().invoke("seat", {"data": 1}, "a")
    assert_passes(play(turn(), "xyz"), "Done.")
    assert world.requests == ["seat", "credit", "book"]


def test_two_replicas_that_race_through_one_turn_repeat_nothing(make, world):
    replicas = [make(world.effects) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        for n in range(4):
            turns = [replica.turn(f"chat {n}", "1") for replica in replicas]
            answers = list(pool.map(play, turns, ["abc", "xyz" if n % 2 else "abc"]))
            assert [answer.text for answer in answers] == ["Done."] * 2
            assert world.requests == ["seat", "credit", "book"] * (n + 1)


def killed_in(url, world, name):
    effects = desk(world)
    world.after[name] = lambda call: os.kill(os.getpid(), signal.SIGKILL)
    play(Coordinator(url, effects, lease=0.5, background=False).turn("chat", "1"), "abc")


@pytest.mark.parametrize("name", ["seat", "credit", "book"])
def test_another_replica_goes_on_after_a_kill(url, make, world, name):
    with Children() as children:
        assert children.run(killed_in, url, world, name) == -signal.SIGKILL
    answer = play(make(world.effects).turn("chat", "1"), "xyz")
    if name == "seat":
        assert_passes(answer, "Done.")
    else:
        assert_withheld(answer, f"{name}: it is not known whether this happened")
    assert world.ledger == ["seat", "credit", "book"][: 2 if name == "credit" else 3]


@on_sqlite
def test_the_user_asks_again_after_a_kill_and_the_model_rewords(url, turn, world):
    with Children() as children:
        assert children.run(killed_in, url, world, "credit") == -signal.SIGKILL
    chat = turn("2")
    assert chat.invoke("credit", {"data": "one"}).state == "failed"
    while (answer := chat.finish(CLAIM)).feedback:
        pass
    assert_withheld(answer, "credit: it is not known whether this happened")
    assert world.requests.count("credit") == 1


@on_sqlite
def test_a_pruned_turn_is_not_run_again(turn, coordinator, world):
    play(turn(), "abc")
    coordinator.recover()
    coordinator.prune(0)
    with pytest.raises(Pruned):
        turn().invoke("credit", {"data": 1}, "b")
    with pytest.raises(NotFound):
        coordinator.receipt("turn:chat/1/1")
    assert_passes(turn("2").finish("Hello."), "Hello.")
    assert world.requests == ["seat", "credit", "book"]


@on_sqlite
def test_null_leaves_out_an_optional_argument_unless_it_is_a_value(make):
    got = []

    @effect(stageable=False)
    def pay(cents: int, currency: str = "USD", note: str | None = "none given") -> None:
        got.append((cents, currency, note))

    chat = make([pay]).turn("chat")
    assert chat.invoke("pay", '{"cents": null}').state == "failed"
    assert chat.invoke("pay", '{"cents": 5, "currency": null, "note": null}', "a").state == "confirmed"
    assert "not done again" in chat.invoke("pay", '{"note": null, "cents": 5}', "a").text
    assert_passes(chat.finish("Paid."), "Paid.")
    assert got == [(5, "USD", None)]
