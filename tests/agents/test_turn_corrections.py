"""Which call corrects a failed one, which is a repeat, and what becomes of a plan that is refused or withdrawn."""

import asyncio
import time

import pytest

from saga import Aborted, NotSent, Pending, Rejected, effect
from tests.agents.test_turn_gaps import answered, landed
from tests.settling.world import World, on_sqlite, raises, recovered

pytestmark = on_sqlite


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger.jsonl")


@pytest.fixture
def shop(make):
    def open_shop(**options):
        ledger = []

        @effect
        def notify() -> None:
            ledger.append("notify")

        @effect(stageable=False, wait=0, **options)
        def refund_order(order: str, cents: int, note: str = "") -> str | Pending:
            if cents > 100:
                raise Rejected("over the limit")
            ledger.append((order, cents))
            return Pending() if cents == 99 else "ok"

        @effect(read_only=True)
        def get_order(order: str) -> str:
            return "paid"

        return make([notify, refund_order, get_order]), ledger

    return open_shop


FIRST_CALLS = {
    "refused": ("refund_order", {"order": "A", "cents": 500}),
    "invalid": ("refund_order", {"order": "A", "cents": "five"}),
    "not JSON": ("refund_order", '{"order": "A", "cents": 5,}'),
    "in single quotes": ("refund_order", "{'order': 'A', 'cents': 5}"),
    "cut short": ("refund_order", '{"order": "A", "cents": 1'),
    "incomplete": ("refund_order", {"order": "A"}),
    "wrong argument name": ("refund_order", {"order_id": "A"}),
    "misspelt": ("refundOrder", {"order": "A", "cents": 5}),
    "shortened": ("refund", {"order": "A", "cents": "5"}),
    "invented": ("give_money_back", {"id": "A", "amount": 5}),
}


@pytest.mark.parametrize("first", FIRST_CALLS)
@pytest.mark.parametrize("declared", [None, "order:{order}"])
@pytest.mark.parametrize("order", ["A", "B"])
def test_only_a_call_about_the_same_thing_lets_the_rest_go(shop, first, declared, order):
    coordinator, ledger = shop(writes=declared)
    turn = coordinator.turn("chat")
    turn.invoke("notify")
    assert turn.invoke(*FIRST_CALLS[first]).state == "failed"
    later = turn.invoke("refund_order", {"order": order, "cents": 5})
    answer = answered(turn)
    corrected = order == "A"
    assert ledger == [(order, 5), "notify"][: 1 + corrected]
    assert (answer.withheld, "dropped or undone" in later.text) == (not corrected, not corrected)
    assert (answer.statement is None) == (corrected and first != "refused")


@pytest.mark.parametrize(("name", "is_a_write"), [("get_orders", False), ("gt_order", False), ("pay_order", True)])
def test_a_name_that_is_like_a_reads_is_no_write(shop, name, is_a_write):
    coordinator, ledger = shop()
    turn = coordinator.turn("chat")
    turn.invoke("notify")
    turn.invoke(name, {"order": "A"})
    assert (answered(turn).withheld, ledger) == ((True, []) if is_a_write else (False, ["notify"]))


def test_a_misspelt_call_keeps_a_plain_saga_back_until_it_is_given_up(shop):
    coordinator, ledger = shop()
    with pytest.raises(Aborted, match="refnd"), coordinator.saga() as s:
        s.invoke("notify")
        s.invoke("refnd")
    with coordinator.saga() as s:
        s.invoke("notify")
        s.invoke("refnd")
        s.proceed_without("refnd")
    assert ledger == ["notify"]


def test_a_correction_that_is_withdrawn_corrects_nothing(make, world):
    world.tool("cancel")
    world.tool("book")
    turn = make(world.effects).turn("chat")
    turn.invoke("cancel")
    turn.invoke("book", "{broken")
    turn.invoke("book")
    turn.invoke("withdraw_staged_call", {"call": "book"})
    assert answered(turn).withheld
    assert world.requests == []


def test_the_rest_of_an_aborted_plan_is_no_alternative_to_the_call_that_failed(make, world):
    world.tool("cancel")
    world.before["cancel"] = raises(Rejected("shipped"), times=1)
    turn = make(world.effects).turn("chat")
    for order in "AB":
        turn.invoke("cancel", {"data": order})
    assert turn.finish("Both are cancelled.").feedback
    turn.invoke("cancel", {"data": "B"})
    assert answered(turn).withheld
    assert landed(world) == [("cancel", "B")]


@pytest.mark.parametrize(("cents", "commits"), [(500, True), ("five", False)])
def test_only_a_call_that_its_service_refused_has_an_alternative(shop, cents, commits):
    coordinator, _ = shop()
    turn = coordinator.turn("chat", "1")
    turn.invoke("refund_order", {"order": "A", "cents": cents})
    turn.invoke("refund_order", {"order": "B", "cents": 5})
    assert answered(turn).withheld != commits
    assert (coordinator.receipt("turn:chat/1/0").state == "committed") == commits


def test_a_paused_turn_that_a_later_one_aborted_does_not_send_its_second_half(make, world):
    world.tool("book")
    world.tool("cancel")
    coordinator = make(world.effects)
    paused, later = coordinator.turn("chat", "1"), coordinator.turn("chat", "2")
    paused.invoke("book")
    paused.pause()
    assert "not done" in later.news()
    answered(later)
    for _ in range(2):
        resumed = coordinator.turn("chat", "1")
        assert resumed.invoke("cancel", {}, "approved").state == "failed"
        assert answered(resumed).text == "This did not go through:\n- book: not done\n- cancel: not sent"
    assert world.requests == []


# Repeats.


@pytest.mark.parametrize("ids", ["ab", "cd"])
def test_the_retry_of_an_aborted_turn_makes_its_plan_again_and_says_nothing_of_that(make, world, ids):
    world.tool("seat", undo=True)
    world.tool("book")
    coordinator = make(world.effects)
    for call_ids, fails in (("ab", True), (ids, False)):
        turn = coordinator.turn("chat", "1")
        turn.news()
        states = [turn.invoke(name, {}, id).state for name, id in zip(("seat", "book"), call_ids, strict=True)]
        assert states == ["confirmed", "staged"]
        if fails:
            turn.abort()
    assert answered(turn).text == "All done."
    assert world.ledger == ["seat", "undo seat", "seat", "book"]


def test_a_call_that_a_rerun_took_for_a_rewording_of_another_subject_withholds_the_answer(shop):
    coordinator, ledger = shop()
    for orders in ("A", "BA"):
        turn = coordinator.turn("chat", "1", atomic=False)
        turn.news()
        for order in orders:
            turn.invoke("refund_order", {"order": order, "cents": 5})
    assert (answered(turn).withheld, ledger) == (True, [("A", 5)])


def test_a_model_that_has_one_id_for_all_its_calls_can_go_back_with_writes_that_stand_alone(make, world):
    world.tool("move")
    turn = make(world.effects).turn("chat", atomic=False)
    for city in ("Oslo", "Rome", "Oslo"):
        turn.invoke("move", {"data": city}, "call_0")
    assert [city for _, city in landed(world)] == ["Oslo", "Rome", "Oslo"]


@pytest.mark.parametrize("ids", ["abc", "aaa"])
def test_going_back_to_a_staged_value_comes_last_and_says_so(make, world, ids):
    world.tool("move")
    turn = make(world.effects).turn("chat")
    results = [turn.invoke("move", {"data": city}, id) for city, id in zip(("Oslo", "Rome", "Oslo"), ids, strict=True)]
    assert "repeats an earlier call" in turn.invoke("move", {"data": "Oslo"}, "d").text
    assert ["second, separate call" in it.text for it in results] == [False, False, True]
    answered(turn)
    assert [city for _, city in landed(world)] == ["Oslo", "Rome", "Oslo"]


def test_a_turn_that_is_run_again_matches_each_of_its_identical_calls(make, world):
    world.tool("move")
    coordinator = make(world.effects)
    for run in "12":
        turn = coordinator.turn("chat", "1")
        for n, city in enumerate(("Oslo", "Rome", "Oslo")):
            turn.invoke("move", {"data": city}, f"{run}.{n}")
    assert answered(turn).statement is None
    assert [city for _, city in landed(world)] == ["Oslo", "Rome", "Oslo"]


@pytest.mark.parametrize("ids", ["new", "the same"])
@pytest.mark.parametrize(("asked", "sent"), [("ABABAB", "AB"), ("ZABCABC", "ZABC"), ("ABAC", "ABAC"), ("ABBA", "ABA")])
def test_a_batch_that_is_staged_again_in_its_order_runs_once(make, world, ids, asked, sent):
    world.tool("pay")
    turn = make(world.effects).turn("chat")
    for n, payee in enumerate(asked):
        assert turn.invoke("pay", {"data": payee}, str(n if ids == "new" else 0)).state == "staged"
    assert answered(turn).statement is None
    assert "".join(payee for _, payee in landed(world)) == sent


def test_what_an_earlier_run_staged_does_not_come_between_a_call_and_its_repeat(make, world):
    world.tool("pay")
    coordinator = make(world.effects)
    for run, payees in enumerate(("AB", "AAB")):
        turn = coordinator.turn("chat", "1")
        for n, payee in enumerate(payees):
            turn.invoke("pay", {"data": payee}, f"{run}.{n}")
    answered(turn)
    assert [payee for _, payee in landed(world)] == ["A", "B"]


def test_a_release_that_is_tried_again_is_not_overtaken_by_the_next_of_its_effect(make, world):
    world.tool("move")
    once = raises(NotSent("no route"), times=1)
    world.before["move"] = lambda call: once(call) if call.args["data"] == "Rome" else None
    turn = make(world.effects).turn("chat")
    for city in ("Bern", "Rome", "Oslo"):
        turn.invoke("move", {"data": city})
    answered(turn)
    assert [city for _, city in landed(world)] == ["Bern", "Rome", "Oslo"]


def test_a_change_of_mind_after_a_pause_comes_last_and_is_made_once(make, world):
    world.tool("move")
    coordinator = make(world.effects)
    for run, cities in enumerate([("Oslo", "Rome"), ("Oslo", "Bern"), ("Oslo", "Bern")]):
        turn = coordinator.turn("chat", "1")
        for city in cities:
            turn.invoke("move", {"data": city}, f"{run} {city}")
        if not run:
            turn.pause()
    answered(turn)
    assert [city for _, city in landed(world)] == ["Rome", "Oslo", "Bern"]


def test_after_feedback_a_repeat_joins_unless_its_resource_was_written_since(make, world):
    world.tool("move", writes="address")
    turn = make(world.effects).turn("chat")
    turn.invoke("move", {"data": "Oslo"})
    assert turn.finish("Done.").feedback
    assert [turn.invoke("move", {"data": it}).state for it in ("Oslo", "Rome", "Oslo")] == [
        "confirmed",
        *["staged"] * 2,
    ]
    answered(turn)
    assert [city for _, city in landed(world)] == ["Oslo", "Rome", "Oslo"]


@pytest.mark.parametrize("atomic", [True, False])
def test_after_feedback_a_repeat_of_an_earlier_turns_call_is_answered_from_it(make, world, atomic):
    world.tool("refund", approval=True, wait=0)
    coordinator = make(world.effects)
    first, turn = (coordinator.turn("chat", id, atomic=atomic) for id in "12")
    first.invoke("refund")
    (waiting,) = answered(first).pending
    assert turn.news() is None
    coordinator.approve(waiting.key, by="a manager")
    coordinator.recover()
    assert "refund-id" in turn.finish("It waits.").feedback
    assert "it was not done again" in turn.invoke("refund").text
    assert answered(turn).text == "All done."
    assert (world.ledger, coordinator.approvals()) == (["refund"], [])


def test_a_call_that_has_gone_is_not_taken_for_an_earlier_one_that_was_withdrawn(make, world):
    world.tool("book")
    coordinator = make(world.effects)
    first, turn = (coordinator.turn("chat", id) for id in "12")
    first.invoke("book")
    assert first.invoke("withdraw_staged_call", {"call": "book#0"}).state == "confirmed"
    answered(first)
    assert 'call="book#1"' in turn.invoke("book").text
    assert turn.finish("Done.").feedback
    assert turn.invoke("withdraw_staged_call", {"call": "book#1"}).state == "failed"
    assert world.ledger == ["book"]


@pytest.mark.parametrize("turns_between", [0, 1])
def test_the_name_of_a_call_that_has_gone_does_not_withdraw_a_later_call(make, world, turns_between):
    world.tool("book")
    world.tool("look", read_only=True)
    coordinator = make(world.effects)
    first = coordinator.turn("chat")
    assert 'call="book#0"' in first.invoke("book", {"data": 1}).text
    answered(first)
    for _ in range(turns_between):
        between = coordinator.turn("chat")
        between.invoke("look")
        answered(between)
    turn = coordinator.turn("chat")
    turn.invoke("book", {"data": 2})
    assert turn.invoke("withdraw_staged_call", {"call": "book#0"}).state == "failed"
    answered(turn)
    assert world.ledger.count("book") == 2


def test_a_repeat_is_no_change_of_mind_if_only_a_forgotten_run_staged_a_call_between(make, world):
    world.tool("move")
    coordinator = make(world.effects)
    for remembered, calls in [([], {"a": "Oslo", "b": "Rome"}), ([], {"c": "Oslo"}), (["c"], {"d": "Oslo"})]:
        turn = coordinator.turn("chat", "1")
        turn._state.remember(remembered)
        for id, city in calls.items():
            turn.invoke("move", {"data": city}, id)
    answered(turn)
    assert [city for _, city in landed(world)] == ["Oslo", "Rome"]


def test_writes_that_are_gathered_are_staged_in_their_order(make, world):
    world.tool("append", approval=lambda call: time.sleep(0.02 * (call.args["data"] == 0)) or False)
    turn = make(world.effects).turn("chat")

    async def respond():
        await asyncio.gather(*(turn.ainvoke("append", {"data": n}) for n in range(5)))

    asyncio.run(respond())
    answered(turn)
    assert [n for _, n in landed(world)] == list(range(5))


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("first_run", ["answered", "raised", "died"])
def test_a_turn_that_starts_again_is_told_of_a_call_that_it_rewords(shop, atomic, first_run):
    coordinator, ledger = shop()
    for note in ("outage", "the outage", "the outage"):
        turn = coordinator.turn("chat", "1", atomic=atomic)
        turn.news()
        result = turn.invoke("refund_order", {"order": "A", "cents": 5, "note": note})
        if note != "outage" or first_run == "answered":
            answered(turn)
        elif first_run == "raised":
            turn.abort()
    assert (ledger, '"note":"outage"' in result.text) == ([("A", 5)], True)


@pytest.mark.parametrize("atomic", [True, False])
def test_a_model_that_is_told_of_the_earlier_call_may_insist_and_a_resumed_one_need_not(shop, atomic):
    coordinator, ledger = shop()

    def run(orders, *, from_the_start=True):
        turn = coordinator.turn("chat", "1", atomic=atomic)
        if from_the_start:
            turn.news()
        return [turn.invoke("refund_order", {"order": order, "cents": 5}).state for order in orders]

    assert [run("A"), run("B"), run("B")] == [["confirmed"], ["failed"], ["failed"]]
    assert run("B", from_the_start=False) == ["confirmed"]
    assert run("ABC") == ["confirmed"] * 3
    coordinator.turn("chat", "1", atomic=atomic).pause()
    assert run("D") == ["confirmed"]
    assert [order for order, _ in ledger] == ["A", "B", "C", "D"]


@pytest.mark.parametrize(("order", "goes"), [("A", False), ("B", True), ("the first one", False)])
def test_a_later_turn_does_not_reword_a_pending_call(shop, order, goes):
    coordinator, ledger = shop()
    first = coordinator.turn("chat")
    first.invoke("refund_order", {"order": "A", "cents": 99})
    answered(first)
    coordinator.turn("chat").invoke("refund_order", {"order": order, "cents": 98})
    assert len(ledger) == 1 + goes


def test_an_object_that_is_sent_as_json_text_is_taken_unless_text_is_valid_there(make):
    got = []

    @effect(stageable=False)
    def save(address: dict[str, str], items: list[int], note: str) -> None:
        got.append((address, items, note))

    make([save]).turn("chat").invoke("save", {"address": '{"city": "Oslo"}', "items": " [1, 2]", "note": "[1]"})
    assert got == [({"city": "Oslo"}, [1, 2], "[1]")]


# A final refusal past the point of no return.


def refused_in_the_middle(make, world, **options):
    world.tool("cancel", writes="order:{data}")
    world.tool("send_back", writes="order:{data}", stageable=False, wait=0)
    world.tool("mail", open_world=True)
    world.before["cancel"] = lambda call: raises(Rejected("delivered"))(call) if call.args["data"] == 2 else None
    events = []
    coordinator = make(world.effects, on_event=lambda event: events.append(event.kind))
    turn = coordinator.turn("chat", "1", **options)
    for name, data in (("cancel", 1), ("cancel", 2), ("mail", None)):
        turn.invoke(name, {"data": data})
    assert "delivered" in turn.finish("Both are cancelled.").feedback
    return coordinator, turn, events


def offered(turn):
    return [name for tool in turn.tools("anthropic") if "_" in (name := tool["name"]) and name != "send_back"]


@pytest.mark.parametrize("then", ["gives it up", "answers", "dies"])
def test_what_waits_on_a_final_refusal_is_sent_only_if_the_model_gives_that_up(make, world, then):
    coordinator, turn, events = refused_in_the_middle(make, world, resume_within=0.5 if then == "dies" else 60)
    if then != "dies":
        assert offered(turn) == ["proceed_without"]
        assert turn.invoke("send_back", {"data": 2}).state == "confirmed"
        if then == "gives it up":
            assert "mail-id" in turn.invoke("proceed_without", {"tool": "cancel"}).text
        assert "cancel: not done (delivered)" in answered(turn).text
    receipt = recovered(coordinator, "turn:chat/1/0", "committed")
    assert ("mail" in world.ledger) == (then == "gives it up")
    assert not receipt.needs_attention
    assert "attention" not in events


def test_a_batch_goes_on_past_a_final_refusal_and_the_next_step_does_not(make, world):
    world.tool("cancel")
    world.tool("ship")
    world.before["cancel"] = lambda call: raises(Rejected("delivered"))(call) if call.args["data"] == 2 else None
    turn = make(world.effects).turn("chat")
    for name, data in (("cancel", 1), ("cancel", 2), ("cancel", 3), ("ship", 4)):
        turn.invoke(name, {"data": data})
    assert answered(turn).withheld
    assert landed(world) == [("cancel", 1), ("cancel", 3)]


# Withdrawing in a later turn.


@pytest.mark.parametrize("another_waits", [False, True])
def test_withdrawing_a_call_that_waits_calls_its_plan_off_unless_a_person_has_more_to_approve(
    make, world, another_waits
):
    world.tool("seat", undo=True)
    world.tool("cancel")
    world.tool("refund", approval=True, wait=0)
    coordinator = make(world.effects)
    first = coordinator.turn("chat")
    for name, data in [("refund", 1), ("seat", 0), ("cancel", 0), *[("refund", 2)] * another_waits]:
        first.invoke(name, {"data": data})
    assert [fact.args for fact in answered(first).pending] == [{"data": 1}, {"data": 2}][: 1 + another_waits]
    turn = coordinator.turn("chat")
    turn.news()
    assert offered(turn) == ["withdraw_staged_call"]
    assert 'call="refund#0"' not in turn.invoke("refund", {"data": 3}).text
    assert turn.invoke("withdraw_staged_call", {"call": "refund#0"}).state == "confirmed"
    answer = answered(turn)
    assert [it.args["data"] for it in coordinator.approvals()] == [2, 3][not another_waits :]
    assert [(fact.state, fact.earlier) for fact in answer.facts if fact.args == {"data": 1}] == [("discarded", True)]
    assert world.ledger == ["seat", "undo seat"][: 2 - another_waits]


def test_a_call_that_has_gone_is_not_said_to_be_withdrawn(make, world):
    world.tool("refund", approval=True, wait=0)
    world.tool("look", read_only=True)
    coordinator = make(world.effects)
    first, second = coordinator.turn("chat", "1"), coordinator.turn("chat", "2")
    key = first.invoke("refund").operation.key
    answered(first)
    second.news()
    coordinator.approve(key, by="a manager")
    coordinator.recover()
    assert second.invoke("withdraw_staged_call", {"call": "refund#0"}).state == "failed"
    assert world.ledger == ["refund"]


def test_another_actors_call_cannot_be_withdrawn(make, world):
    world.tool("refund", approval=True, wait=0)
    coordinator = make(world.effects)
    first = coordinator.turn("chat", actor="ann")
    first.invoke("refund")
    answered(first)
    assert coordinator.turn("chat", actor="bob").invoke("withdraw_staged_call", {"call": "refund#0"}).state == "failed"
    assert len(coordinator.approvals()) == 1
