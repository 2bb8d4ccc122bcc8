"""Sagas that have lost rows of their history: finding them, seeing what is left, and closing them."""

import time
from types import SimpleNamespace

import pytest
from sqlalchemy import delete, func, select, update

from saga import Aborted, Busy, Call, Conflict, Pruned, SagaError, StoreError, effect
from saga.stores.schema import history, lock_rows, sagas
from tests.monitoring.watching import Watcher
from tests.settling.world import recovered


@pytest.fixture
def hall(make):
    sent = []

    @effect(writes="seat:{seat}", wait=0.05, sensitive=("card",))
    def take(seat: str, card: str = "") -> str:
        sent.append(f"take {seat}")
        return "taken"

    @effect(key="{order}", wait=0.05)
    def pay(order: str) -> str:
        sent.append(f"pay {order}")
        return "paid"

    @effect(read_only=True, reads="seat:{seat}")
    def look(seat: str) -> str:
        return "seen"

    for it in (take, pay):

        @it.compensate
        def undo(call: Call, result: str) -> None:
            sent.append("undo")

    coordinator = make([take, pay, look])
    store = coordinator._runtime.store

    def begin(id="torn", wait=3600):
        with coordinator.saga(id, actor="ada") as s:
            take("1A")
            pay("order-1")
            take("2B", "4111-1111-1111-1111")
            s.suspend(wait)

    def lose(id="torn", rows=lambda seq, last: seq == 2):
        uid = select(sagas.c.uid).where(sagas.c.id == id).scalar_subquery()
        with store.transaction() as connection:
            last = connection.scalar(select(func.max(history.c.seq)).where(history.c.uid == uid))
            assert connection.execute(delete(history).where(history.c.uid == uid, rows(history.c.seq, last))).rowcount

    def locks():
        with store.connection() as connection:
            return connection.scalar(select(func.count()).select_from(lock_rows))

    return SimpleNamespace(**locals())


LOSSES = {
    "a row": lambda seq, last: seq == 2,
    "its beginning": lambda seq, last: seq <= 2,
    "every row": lambda seq, last: seq > 0,
}


@pytest.mark.parametrize("lost", LOSSES)
@pytest.mark.parametrize("due", [False, True])
def test_an_operator_finds_it_and_closes_it_and_nothing_is_sent(hall, run, ask, export, lost, due):
    hall.begin(wait=0 if due else 3600)
    hall.lose(rows=LOSSES[lost])
    hall.coordinator.recover()
    before = list(hall.sent)
    for flags in ((), ("--attention",), ("to", "--attention")):
        assert [(it["saga"], it["torn"], it["needs_attention"]) for it in ask("list", *flags)] == [("torn", True, True)]
    assert "saga abort" in run("attention", "--exit-code", code=3).stdout
    with pytest.raises(Busy, match=r"lost part of its history.*saga abort torn --by"), hall.coordinator.saga():
        hall.take("1A")

    assert "may be left" in run("abort", "torn", "--by", "me", "--why", "reconciled").stdout
    hall.coordinator.recover()
    assert (hall.sent, hall.locks(), ask("attention")) == (before, 0, [])
    with hall.coordinator.saga():
        hall.take("1A")
    receipt = hall.coordinator.receipt("torn")
    assert (receipt.state, receipt.torn, receipt.needs_attention) == ("aborted", True, False)
    assert receipt.residue and {op.state for op in receipt.residue} == {"unknown"}
    assert "not known" in str(receipt) and "did not go through" not in str(receipt)
    assert [(it["by"], it["why"]) for it in export("torn") if it.get("type") == "closed"] == [("me", "reconciled")]
    assert "me closed it" in run("abort", "torn", "--by", "you").stdout


def test_what_is_left_is_shown_before_and_after_with_sensitive_arguments_masked(hall, run, console, ask):
    hall.begin()
    hall.lose()
    uid = ask("list")[0]["uid"]
    for _ in range(2):
        for text in (
            run("show", "torn").stdout,
            run("show", "torn", "--json").stdout,
            console.get(f"/sagas/{uid}").text,
        ):
            assert all(it in text for it in ("Rows are missing here", "order-1", "2B", "had the outcome done", uid))
            assert "4111" not in text
        if ask("attention"):
            assert f"/sagas/{uid}/abort" in console.get("/").text
            assert console.post(f"/sagas/{uid}/abort", data={"by": "me"}).status_code == 200
    assert hall.coordinator.receipt("torn").residue[-2].args == {"seat": "2B", "card": "***"}
    assert "4111" not in run("export", "torn").stdout


def test_the_gauges_count_it(hall, make):
    hall.begin()
    hall.lose()
    make(telemetry=(watcher := Watcher()).telemetry)
    assert [watcher.value(f"saga_{name}") for name in ("torn", "attention", "unread")] == [1, 1, 0]
    hall.coordinator.abort("torn", by="me")
    assert [watcher.value(f"saga_{name}") for name in ("torn", "attention")] == [0, 0]


def test_only_a_person_closes_it_and_not_under_a_live_owner(hall):
    hall.begin()
    hall.lose()
    with pytest.raises(StoreError, match="saga abort torn"):
        hall.coordinator.abort("torn")
    with hall.store.transaction() as connection:
        connection.execute(update(sagas).values(held=True, due=time.time() + 3600))
    with pytest.raises(Busy, match="live owner"):
        hall.coordinator.abort("torn", by="me")
    assert hall.locks() == 2


def test_its_id_and_business_keys_never_run_again_even_once_it_is_pruned(hall):
    hall.begin()
    hall.lose()
    with hall.store.transaction() as connection:  # the key's row was lost too, and the call's event was not
        connection.exec_driver_sql("DELETE FROM saga_keys")
    assert "me closed it: checked" in hall.coordinator.abort("torn", "checked", by="me").reason
    before = list(hall.sent)
    for refusal, words in ((Aborted, "Nothing was undone"), (Pruned, "pruned")):
        with pytest.raises(refusal, match=words):
            hall.begin()
        with pytest.raises(Conflict, match="may have happened"), hall.coordinator.saga():
            hall.pay("order-1")
        hall.coordinator.prune(0)
    assert hall.sent == before
    hall.coordinator.prune(0, keep_ids=0)
    assert hall.store.load("torn") is None


def test_a_reader_aborts_and_a_joiner_does_not_commit(hall):
    hall.begin()
    for id, call in (("reader", lambda: hall.look("1A")), ("joiner", lambda: hall.pay("order-1"))):
        with hall.coordinator.saga(id, actor="ada") as s:
            call()
            s.suspend(3600)
    hall.lose()
    hall.coordinator.abort("torn", by="me")
    assert "'torn' had locked" in recovered(hall.coordinator, "reader", "aborted").reason
    assert hall.coordinator.commit("joiner").state == "aborted"
    joiner = hall.coordinator.receipt("joiner")
    assert (joiner.operations[0].text, joiner.needs_attention) == ("it is not known whether this happened", False)
    assert hall.sent == ["take 1A", "pay order-1", "take 2B"]


@pytest.mark.parametrize("rows", [lambda seq, last: seq == 2, lambda seq, last: seq > 3], ids=["middle", "end"])
@pytest.mark.parametrize("closed", [False, True])
def test_one_that_its_owner_committed_stays_committed_and_keeps_its_keys(hall, rows, closed):
    hall.begin()
    hall.coordinator.commit("torn")
    hall.lose(rows=rows)
    with pytest.raises(StoreError, match="lost part"):
        hall.coordinator.receipt("torn")
    if closed:
        receipt = hall.coordinator.abort("torn", by="me")
        assert (receipt.state, receipt.torn, receipt.residue) == ("committed", True, [])
        with pytest.raises(Pruned, match="committed, and its history has since been lost"):
            hall.begin()
    assert hall.coordinator.prune(0).histories == 1
    with pytest.raises(Conflict, match="may have happened"), hall.coordinator.saga():
        hall.pay("order-1")
    assert len(hall.sent) == 3


def test_a_late_reply_sends_nothing_and_erasure_removes_the_remains(hall):
    hall.begin()
    hall.lose()
    hall.coordinator.abort("torn", by="me")
    uid = hall.store.load("torn").uid
    hall.store.post(uid, [{"e": "outcome", "op": 0, "attempt": 1, "is": "done", "value": "late", "t": time.time()}])
    hall.coordinator.recover()
    hall.coordinator.erase("torn", by="me")
    stored = hall.store.load("torn")
    assert (stored.state, len(hall.sent), hall.coordinator.receipt("torn").torn) == ("aborted", 3, True)
    assert "order-1" not in str(stored.events) and "4111" not in str(stored.events)


def test_a_turn_does_not_repeat_the_calls_of_its_closed_saga(hall):
    def turn():
        with hall.coordinator.turn("chat", "one") as it:
            it.invoke("take", {"seat": "1A"})
            it.invoke("take", {"seat": "2B"})

    turn()
    with hall.store.connection() as connection:
        id = connection.scalar(select(sagas.c.id))
    hall.lose(id)
    with hall.store.transaction() as connection:  # as its owner left it, had it not got to the end
        connection.execute(update(sagas).values(state="open"))
    hall.coordinator.abort(id, by="me")
    with pytest.raises(SagaError, match="not known which of its calls"):
        turn()
    assert len(hall.sent) == 2


def test_a_saga_that_lost_the_record_of_its_lock_does_not_keep_it_once_settled(make):
    @effect(open_world=True, writes="inbox", wait=5)
    def mail() -> None: ...

    coordinator = make([mail])
    with coordinator.saga("first") as s:
        mail()
        s.suspend(600)
    with coordinator._runtime.store.transaction() as connection:
        connection.exec_driver_sql("DELETE FROM saga_history WHERE seq > 1")
    coordinator.abort("first")
    with coordinator.saga() as s:
        mail()
    assert s.receipt.state == "committed"
