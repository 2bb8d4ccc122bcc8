"""Everyone who asks how a call stands gets the same answer: a model, a receipt, the export and the queues."""

import pytest

from saga import Aborted, Partial, Rejected
from tests.settling.world import on_sqlite, recovered

pytestmark = on_sqlite


def took_effect(export, id):
    return [it["took_effect"] for it in export(id) if it["record"] == "operation"]


def test_a_model_is_not_told_done_once_that_is_doubted(shop, export):
    with shop.coordinator.resume("s") as s:
        key = s.invoke("charge", {}, call_id="1").operation.key
        s.suspend(60)
    shop.coordinator.report(key, Rejected("the bank reversed it"))
    with shop.coordinator.resume("s") as s:
        again = s.invoke("charge", {}, call_id="1")
        s.suspend(60)
    assert (again.state, again.value) == ("unknown", None)
    assert "reported to have no effect" in again.text
    assert s.receipt.operations[0].text == "it is not known whether this happened"
    assert took_effect(export, "s") == ["unknown"]
    assert shop.world.requests == ["charge"]


def test_a_repeat_in_the_same_block_hears_of_a_report(shop):
    with shop.coordinator.saga("s") as s:
        shop.coordinator.report(s.invoke("charge", {}, call_id="1").operation.key, Rejected("the bank reversed it"))
        again = s.invoke("charge", {}, call_id="1")
        s.suspend(60)
    assert (again.state, again.value) == ("unknown", None)
    assert shop.world.requests == ["charge"]


def test_a_repeat_in_the_same_block_is_not_promised_once_it_is_denied(shop):
    told = []
    with pytest.raises(Aborted), shop.coordinator.saga("s") as s:
        shop.coordinator.deny(s.invoke("payout", {}, call_id="1").operation.key, by="operator")
        told.append(s.invoke("payout", {}, call_id="1").text)
    assert not any("will run" in text for text in told)
    assert shop.world.requests == []


def test_giving_up_a_repeat_says_that_the_earlier_request_stands(shop, make):
    coordinator = make([shop.world.tool("payout", approval=True, wait=0)])
    with coordinator.turn("chat", "first") as turn:
        turn.invoke("payout", {}, call_id="1")
        turn.finish()
    with coordinator.turn("chat", "second") as turn:
        assert "repeats an earlier call" in turn.invoke("payout", {}, call_id="2").text
        assert "may still happen" in turn.invoke("proceed_without", {"tool": "payout"}, call_id="3").text
    assert len(coordinator.approvals()) == 1


def test_a_model_that_repeats_a_hold_is_told_again_that_it_is_not_final(shop, make):
    with make([shop.world.tool("room", undo=True, confirm=True)]).saga() as s:
        for _ in range(2):
            text = s.invoke("room", {}, call_id="1").text
            assert "This is reserved" in text and "is done" not in text


def test_a_call_that_joined_one_left_half_done_is_not_called_done(shop, make):
    pay = shop.world.tool("pay", key="order", stageable=False)
    shop.world.after["pay"] = lambda call: Partial({"id": "half"})
    coordinator = make([pay])
    for id in ("first", "second"):
        with coordinator.saga(id) as s:
            s.invoke("pay", {})
            s.suspend(0)
        receipt = recovered(coordinator, id, "aborted")
        assert receipt.operations[0].text.startswith("only partly done")
    assert shop.world.requests == ["pay"]


@pytest.mark.parametrize("ending", ["deny", "abort"])
def test_no_call_waits_for_approval_in_a_saga_that_must_abort(shop, ask, run, ending):
    coordinator = shop.coordinator
    with coordinator.saga("s") as s:
        first, _ = shop.payout(1), shop.payout(2)
        s.commit_later(60)
    assert len(coordinator.approvals()) == len(ask("approvals")) == 2
    assert "waits for approval" in str(coordinator.receipt("s"))
    run(*(("deny", first.key) if ending == "deny" else ("abort", "s")))
    assert coordinator.approvals() == ask("approvals") == []
    assert "waits for approval" not in str(coordinator.receipt("s"))
