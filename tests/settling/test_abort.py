"""Undoing, a person's verdicts, the receipt and `on_event`."""

import sqlite3
import threading
from contextlib import closing, suppress

import pytest
from sqlalchemy import select

from saga import Aborted, InvalidCall, NotFound, NotSent, Pending, Rejected, Retry, Unresolved, Unsettled
from saga._engine.core.execution import LeaseLost
from saga.stores.connect import open_store
from saga.stores.schema import history

from .world import Dropped, on_sqlite, raises, recovered, states, until

pytestmark = on_sqlite


def drop(coordinator, *tools, error=Dropped):
    with pytest.raises(error), coordinator.saga("s") as s:
        for tool in tools:
            tool()
        raise Dropped
    return s.receipt


def test_an_exception_undoes_in_reverse_and_is_raised_as_it_was(make, world):
    a, b, c = (world.tool(name, undo=True) for name in "abc")
    mail, error = world.tool("mail"), Dropped("mine")
    with pytest.raises(Dropped) as caught, make(world.effects).saga() as s:
        a(), b(), mail(), c()
        raise error
    assert caught.value is error and error.__context__ is None
    assert world.requests == ["a", "b", "c", "undo c", "undo b", "undo a"]
    assert s.receipt.state == "aborted"
    assert states(s.receipt) == {"a": "compensated", "b": "compensated", "mail": "discarded", "c": "compensated"}


def test_independent_parts_are_undone_in_parallel(make, world):
    base = world.tool("base", undo=True)
    left, right = (world.tool(name, undo=True, stageable=True) for name in ("left", "right"))
    wire, both = world.tool("wire"), threading.Barrier(2, timeout=20)

    def meet(call):
        both.wait()

    world.before = {"wire": raises(Rejected("no"))}
    world.before["undo left"] = world.before["undo right"] = meet
    with pytest.raises(Aborted), make(world.effects).saga():
        base(), left(), right(), wire()
    assert sorted(world.ledger[3:5]) == ["undo left", "undo right"]
    assert world.ledger[5:] == ["undo base"]


def test_a_rejected_undo_keeps_its_prerequisites_and_the_rest_goes_on(make, world):
    base = world.tool("base", undo=True)
    left, right = (world.tool(name, undo=True, stageable=True) for name in ("left", "right"))
    wire = world.tool("wire")
    world.before = {"wire": raises(Rejected("no")), "undo left": raises(Rejected("locked"))}
    with pytest.raises(Unsettled, match="locked") as caught, make(world.effects).saga():
        base(), left(), right(), wire()
    assert (caught.value.receipt.state, caught.value.receipt.needs_attention) == ("aborting", True)
    assert world.ledger == ["base", "left", "right", "undo right"]


@pytest.mark.parametrize("error", [Rejected("frozen"), NotSent("down", retry_after=600)], ids=["no", "down"])
def test_an_undo_refused_for_ever_is_flagged_and_a_retry_finishes_the_abort(make, world, error):
    a, b = world.tool("a", undo=True), world.tool("b", undo={"retry": Retry(1)})
    world.before["undo b"] = raises(error)
    coordinator = make(world.effects)
    receipt = drop(coordinator, a, b)
    assert (receipt.state, receipt.needs_attention) == ("aborting", True)
    coordinator.recover()
    assert world.requests == ["a", "b", "undo b"]

    world.before.clear()
    coordinator.retry(receipt.operations[1].key, by="operator", why="repaired")
    assert not recovered(coordinator, "s", "aborted").needs_attention
    assert world.ledger == ["a", "b", "undo b", "undo a"]


def test_an_undo_that_keeps_erring_is_flagged_and_an_answer_clears_the_flag(make, world):
    a = world.tool("a", undo={"idempotent": True, "retry": Retry(2, 0.01, 0.02), "wait": 0.05})
    world.before["undo a"] = raises(ConnectionError())
    coordinator = make(world.effects)
    drop(coordinator, a)
    assert recovered(coordinator, "s", "flagged").state == "aborting"
    world.before.clear()
    assert not recovered(coordinator, "s", "aborted").needs_attention
    assert world.ledger == ["a", "undo a"]
    assert len({row["key"] for row in world.rows("request")}) == 2


@pytest.mark.parametrize("landed", [True, False])
def test_what_is_open_is_resolved_before_any_undo(make, world, landed):
    a, b = world.tool("a", undo=True), world.tool("b", undo=True, probe=True, wait=0.02)
    (world.after if landed else world.before)["b"] = raises(ConnectionError())
    world.before["probe b"] = raises(ConnectionError())
    coordinator = make(world.effects)
    assert drop(coordinator, a, b, error=Unresolved).state == "aborting"
    assert world.requests == ["a", "b"]
    del world.before["probe b"]
    recovered(coordinator, "s", "aborted")
    assert world.requests == ["a", "b", *["undo b"] * landed, "undo a"]


@pytest.mark.parametrize("happened", [True, False])
def test_a_person_resolves_an_unknown_outcome(make, world, url, happened):
    a, b = world.tool("a", undo=True), world.tool("b", undo=True)
    (world.after if happened else world.before)["b"] = raises(ConnectionError())
    coordinator = make(world.effects)
    receipt = drop(coordinator, a, b, error=Unresolved)
    assert (receipt.state, receipt.needs_attention, world.requests) == ("aborting", True, ["a", "b"])

    outcome = {"id": "found"} if happened else Rejected("not there")
    make().resolve(receipt.operations[1].key, outcome, by="night operator", why="read the statement")
    assert not recovered(coordinator, "s", "aborted").needs_attention
    assert world.requests == ["a", "b", *["undo b"] * happened, "undo a"]
    store = open_store(url)
    with store.connection() as connection:
        trail = "".join(connection.scalars(select(history.c.events)))
    store.close()
    assert "night operator" in trail and "read the statement" in trail


def test_a_waived_undo_is_residue(make, world):
    a, b = world.tool("a", undo=True), world.tool("b", undo=True)
    world.before["undo b"] = raises(Rejected("shipped"))
    coordinator = make(world.effects)
    coordinator.waive(drop(coordinator, a, b).operations[1].key, by="operator")
    receipt = recovered(coordinator, "s", "aborted")
    assert ([op.effect for op in receipt.residue], receipt.needs_attention) == (["b"], False)
    assert world.ledger == ["a", "b", "undo a"]


def test_a_waived_release_lets_the_commit_finish_and_the_receipt_says_so(make, world):
    first, broken, mail = world.tool("first"), world.tool("broken"), world.tool("mail", open_world=True)
    world.before["broken"] = raises(Rejected("no"))
    coordinator = make(world.effects)
    with pytest.raises(Unsettled), coordinator.saga("s"):
        first()
        failed = broken()
        mail()
    coordinator.waive(failed.key, by="operator")
    entry = recovered(coordinator, "s", "committed").operations[1]
    assert entry.state == "failed" and "waived" in entry.reason
    assert world.ledger == ["first", "mail"]


def test_a_retry_of_an_unknown_call_sends_it_once_more_however_often_it_is_clicked(make, world):
    wire = world.tool("wire")
    world.before["wire"] = raises(ConnectionError(), times=1)
    coordinator = make(world.effects)
    with pytest.raises(Unsettled), coordinator.saga("s"):
        operation = wire()
    coordinator.retry(operation.key, by="operator")
    coordinator.retry(operation.key, by="operator")
    recovered(coordinator, "s", "committed")
    assert (world.requests, world.ledger) == (["wire", "wire"], ["wire"])


def test_verdicts_that_make_no_sense_are_refused(make, world):
    a = world.tool("a", undo=True)
    coordinator = make(world.effects)
    with coordinator.saga():
        done = a()
    for verdict in (coordinator.retry, coordinator.waive):
        with pytest.raises(InvalidCall, match="needs no verdict"):
            verdict(done.key, by="operator")
        with pytest.raises(NotFound):
            verdict("no-such-key", by="operator")
        with pytest.raises(ValueError, match="by="):
            verdict(done.key, by=" ")
    coordinator.recover()
    assert world.requests == ["a"]


def test_a_late_success_after_an_abort_is_undone(make, world):
    a = world.tool("a", undo=True, probe=True, wait=0.01)
    world.before["a"] = raises(TimeoutError())
    coordinator = make(world.effects)
    drop(coordinator, a, error=Unresolved)
    key = recovered(coordinator, "s", "aborted").operations[0].key
    world.note("landed", "a", key)
    coordinator.report(key, {"id": "late"})
    coordinator.report(key, {"id": "late"})
    assert states(recovered(coordinator, "s", "aborted")) == {"a": "compensated"}
    assert world.ledger == ["a", "undo a"]


def test_a_report_that_contradicts_a_commit_flags_it(make, world):
    a = world.tool("a", undo=True)
    coordinator = make(world.effects)
    with coordinator.saga("s"):
        done = a()
    coordinator.report(done.key, Rejected("charged back"))
    assert recovered(coordinator, "s", "flagged").state == "committed"
    assert world.requests == ["a"]


def test_the_receipt_names_residue_and_exposure_and_needs_no_application_code(make, world):
    post = world.tool("post", undo=True, open_world=True, stageable=False)
    wire, mail = world.tool("wire", stageable=False), world.tool("mail")
    receipt = drop(make(world.effects), lambda: post("hello"), wire, mail)
    assert world.ledger == ["post", "wire", "undo post"]
    assert ([op.effect for op in receipt.exposed], [op.effect for op in receipt.residue]) == (["post"], ["wire"])
    assert (receipt.operations[0].args, receipt.operations[0].key) == (
        {"data": "hello"},
        world.rows("landed")[0]["key"],
    )
    assert make().receipt("s") == receipt
    assert str(receipt).splitlines()[1:] == [
        "- post: undone, but others may already have seen it",
        "- wire: done, and could not be undone",
        "- mail: not done",
    ]


def test_the_receipts_text_holds_no_control_codes_or_credentials(make, world):
    a = world.tool("a", undo=True)
    world.before["a"] = raises(Rejected("no\x1b[2J\n- a: done https://u:hunter2@host/"))
    text = str(drop(make(world.effects), a, error=Rejected))
    assert len(text.splitlines()) == 2 and "\x1b" not in text and "hunter2" not in text


def test_on_event_hears_of_attention_and_then_of_settlement(make, world):
    a, heard = world.tool("a", undo=True), []
    world.before["undo a"] = raises(Rejected("no"), times=1)
    coordinator = make(world.effects, on_event=heard.append)
    coordinator.retry(drop(coordinator, a).operations[0].key, by="operator")
    recovered(coordinator, "s", "aborted")
    assert [(event.kind, event.saga_id, event.receipt.state) for event in heard] == [
        ("attention", "s", "aborting"),
        ("settled", "s", "aborted"),
    ]
    assert coordinator.recover() == 0


def test_an_async_listener_hears_of_a_commit_that_is_already_durable(make, world):
    mail, heard, other = world.tool("mail"), [], make()

    async def listen(event):
        heard.append((event.kind, other.receipt(event.saga_id).state))

    with make(world.effects, on_event=listen).saga():
        mail()
    assert heard == [("settled", "committed")]


def test_a_listener_that_raises_does_not_spoil_the_commit_and_is_told_again(make, world, monkeypatch):
    monkeypatch.setattr("saga._engine.core.execution._ANNOUNCE_AGAIN", 0.05)
    mail, heard = world.tool("mail"), []

    def listen(event):
        heard.append(event.kind)
        if len(heard) == 1:
            raise ConnectionError

    coordinator = make(world.effects, on_event=listen)
    with coordinator.saga():
        mail()
    until(coordinator.recover)
    assert (heard, world.requests) == (["settled", "settled"], ["mail"])


def test_an_abort_holds_its_caller_for_a_pending_undo(make, world):
    a = world.tool("a", undo={"probe": {"every": 0.01}})
    answers = iter([Pending(), Pending()])
    world.after["undo a"] = lambda call: Pending()
    world.before["probe undo a"] = lambda call: next(answers, None)
    assert drop(make(world.effects), a).state == "aborted"
    assert world.requests == ["a", "undo a"]


def test_a_former_owner_does_not_report_an_abort_that_it_could_not_write(make, world, url):
    tool = world.tool("hold", undo=True)
    with pytest.raises(Unsettled, match="is open"), make(world.effects).saga() as s:
        tool()
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as successor, successor:
            successor.execute("UPDATE saga_sagas SET epoch = epoch + 1")
        execution = s._session.execution
        with suppress(LeaseLost):  # the heartbeat may have found out first
            execution.begin_abort("a call beside this one found a reason")
            next(execution.release_lease())  # and has come as far as its last write
        tool()
