"""An approval is for one operation, expires, can be taken back, and is looked at again at release."""

import signal
import time
from functools import partial

import pytest
from sqlalchemy import text

from saga import (
    Aborted,
    Call,
    Conflict,
    Coordinator,
    Diverged,
    InvalidCall,
    NotFound,
    NotSent,
    Pending,
    Retry,
    Unsettled,
    effect,
)
from saga._rules import approvals
from saga.stores import lock_queue
from tests.settling.world import on_sqlite, raises, recovered, until

from .policies import both_callers, die, play

BRIEF = 0.05  # the life of an approval that is meant to expire


def payment(world, **options):
    return world.tool("pay", **{"approval": True, "idempotent": True, "wait": 0, **options})


def paid(world):
    return [row["data"] for row in world.rows("landed") if row["name"] == "pay"]


def staged(coordinator, id, *calls):
    """Ask for the commit, and return the last call's key."""
    with coordinator.saga(id) as s:
        keys = [call().key for call in calls]
        s.commit_later(600)
    return keys[-1]


@both_callers
def test_nothing_is_sent_until_a_coordinator_with_no_effects_approves(make, world, caller):
    pay, events = payment(world, undo=True), []
    coordinator, desk = make([pay], on_event=lambda event: events.append(event.kind)), make()
    with pytest.raises(Unsettled) as waiting:
        play(caller, coordinator.saga("s", scope="t", actor="a"), lambda call: call(pay, 10))
    assert "pay: not done yet, as it waits for approval" in str(waiting.value.receipt)
    coordinator.recover()
    (it,) = desk.approvals()
    assert (it.saga_id, it.effect, it.args, it.scope, it.actor) == ("s", "pay", {"data": 10}, "t", "a")
    assert (world.requests, events) == ([], ["approval"])

    desk.approve(f" {it.key}\n", by="manager")
    assert desk.approvals() == []
    assert recovered(coordinator, "s", "committed").operations[0].approved_by == "manager"
    assert (paid(world), events) == ([10], ["approval", "settled"])
    with pytest.raises(InvalidCall, match="is confirmed"):
        desk.approve(it.key, by="manager")


@on_sqlite
@both_callers
def test_a_caller_that_waits_gets_the_answer_given_by_on_event(make, world, caller):
    async def over_five(call):
        return call.args["data"] > 5

    def answer(event):
        for it in desk.approvals() if event.kind == "approval" else ():
            (desk.approve if it.args["data"] < 50 else desk.deny)(it.key, by="manager", why="the limit")

    pay, desk = payment(world, approval=over_five, wait=30), make()
    coordinator = make([pay], on_event=answer)
    play(caller, coordinator.saga(), lambda call: call(pay, 1))
    play(caller, coordinator.saga(), lambda call: call(pay, 10))
    with pytest.raises(Aborted, match="manager denied it: the limit"):
        play(caller, coordinator.saga(), lambda call: call(pay, 100))
    assert paid(world) == [1, 10]


@on_sqlite
@pytest.mark.parametrize("key", [None, "the payment"])
def test_100_never_runs_under_the_approval_for_10(make, world, key):
    pay = payment(world, key=key)
    coordinator = make([pay])
    with coordinator.saga("s") as s:
        ten = s.invoke("pay", {"data": 10}, "call-1").operation
        s.suspend(600)
    coordinator.approve(ten.key, by="manager")
    with pytest.raises(Conflict if key else Diverged), coordinator.saga("s") as s:
        s.suspend(600)
        pay(100)
    with coordinator.resume("s") as s:
        assert s.invoke("pay", {"data": 100}, "call-1").state == ("failed" if key else "staged")
        s.withdraw(ten)
        assert "needs a person's approval" in s.invoke("pay", {"data": 100}, "call-1").text
        s.commit_later(600)
    coordinator.recover()
    assert [it.args for it in coordinator.approvals()] == [{"data": 100}]
    assert world.requests == []


@on_sqlite
def test_an_approval_is_used_once(make, world):
    pay = payment(world)
    coordinator = make([pay])
    second = staged(coordinator, "s", partial(pay, 10), partial(pay, 10))
    coordinator.approve(coordinator.approvals()[0].key, by="manager")
    coordinator.recover()
    assert ([it.key for it in coordinator.approvals()], world.requests) == ([second], [])


@on_sqlite
@pytest.mark.parametrize("approved_first", [False, True])
def test_a_denial_aborts_and_is_final(make, world, approved_first):
    reserve, pay = world.tool("reserve", undo=True), payment(world)
    coordinator = make(world.effects)
    key = staged(coordinator, "s", reserve, pay)
    if approved_first:
        coordinator.approve(key, by="manager")
    coordinator.deny(key, by="auditor", why="fraud")
    with pytest.raises(InvalidCall, match="auditor denied it: fraud"):
        coordinator.approve(key, by="manager")
    assert coordinator.approvals() == []
    assert "auditor denied it: fraud" in recovered(coordinator, "s", "aborted").reason
    assert world.requests == ["reserve", "undo reserve"]


@on_sqlite
def test_an_approval_that_never_comes_aborts_at_the_deadline(make, world):
    pay = payment(world)
    with (coordinator := make([pay])).saga("s") as s:
        pay()
        s.commit_later(BRIEF)
    assert "deadline" in recovered(coordinator, "s", "aborted").reason
    assert (coordinator.approvals(), world.requests) == ([], [])


@on_sqlite
def test_answers_that_cannot_be_used_are_refused(make, world):
    mail, pay = world.tool("mail"), payment(world)
    coordinator = make(world.effects)
    other, key = staged(coordinator, "other", mail), staged(coordinator, "s", pay)
    with pytest.raises(InvalidCall, match="needs no approval"):
        coordinator.approve(other, by="manager")
    with pytest.raises(NotFound):
        coordinator.deny("s", by="manager")
    with pytest.raises(ValueError, match="by="):
        coordinator.approve(key, by=" ")
    with pytest.raises(ValueError, match="expires_in"):
        coordinator.approve(key, by="manager", expires_in=0)
    assert [it.key for it in coordinator.approvals()] == [key]


@on_sqlite
def test_one_that_expires_before_the_decision_is_asked_for_again(make, world):
    verify, pay, events = world.tool("verify", stageable=False, wait=0), payment(world), []
    world.before["verify"] = lambda call: Pending()
    coordinator = make(world.effects, on_event=lambda event: events.append(event.kind))
    with coordinator.saga("s") as s:
        verification, key = s.start(verify).key, pay(10).key
        s.commit_later(600)
    coordinator.approve(key, by="manager", expires_in=0.3)
    until(lambda: coordinator.recover() and events == ["approval", "approval"])
    coordinator.report(verification, {})
    coordinator.recover()
    assert ([it.key for it in coordinator.approvals()], paid(world)) == ([key], [])
    coordinator.approve(key, by="manager")
    recovered(coordinator, "s", "committed")
    assert paid(world) == [10]


def lose_authority(coordinator, key, how):
    if how == "expired":
        coordinator.approve(key, by="manager", expires_in=BRIEF)
        time.sleep(2 * BRIEF)
    else:
        coordinator.deny(key, by="auditor")


@on_sqlite
@pytest.mark.parametrize("how", ["expired", "denied"])
def test_authority_lost_before_the_point_of_no_return_aborts(make, world, how):
    first, pay = world.tool("first", undo=True, stageable=True), payment(world)
    coordinator = make(world.effects)
    key = staged(coordinator, "s", first, pay)
    coordinator.approve(key, by="manager")
    world.after["first"] = lambda call: lose_authority(make(), key, how)
    assert how in recovered(coordinator, "s", "aborted").reason
    assert world.requests == ["first", "undo first"]


@on_sqlite
@pytest.mark.parametrize("how", ["expired", "denied"])
def test_authority_lost_after_it_flags_the_saga_until_it_is_given_again(make, world, how):
    first, pay = world.tool("first"), payment(world)
    coordinator = make(world.effects)
    key = staged(coordinator, "s", first, pay)
    coordinator.approve(key, by="manager")
    world.after["first"] = lambda call: lose_authority(make(), key, how)
    receipt = recovered(coordinator, "s", "flagged")
    assert (receipt.state, how in receipt.operations[1].reason) == ("committing", True)

    coordinator.retry(key, by="operator")
    recovered(coordinator, "s", "flagged")
    assert world.requests == ["first"]
    coordinator.approve(key, by="director")
    assert recovered(coordinator, "s", "committed").operations[1].approved_by == "director"
    assert world.requests == ["first", "pay"]


@on_sqlite
def test_one_that_is_renewed_during_the_release_holds(make, world):
    first, second, pay = world.tool("first"), world.tool("second"), payment(world)
    key = staged(coordinator := make(world.effects), "s", first, second, pay)
    (desk := make()).approve(key, by="manager")
    world.after["first"] = lambda call: lose_authority(desk, key, "expired")
    world.after["second"] = lambda call: desk.approve(key, by="director")
    coordinator.recover()
    assert world.requests == ["first", "second", "pay"]


@on_sqlite
def test_it_can_be_taken_back_while_the_service_is_down(make, world):
    pay = payment(world, retry=Retry(backoff=600))
    world.before["pay"] = raises(NotSent("down"), times=1)
    key = staged(coordinator := make([pay]), "s", pay)
    coordinator.approve(key, by="manager")
    coordinator.recover()
    coordinator.deny(key, by="auditor")
    recovered(coordinator, "s", "aborted")
    assert (world.requests, world.ledger) == (["pay"], [])


@on_sqlite
def test_a_denial_that_comes_too_late_does_not_erase_who_approved(make, world):
    pay = payment(world)
    coordinator, desk = make([pay]), make()
    key = staged(coordinator, "s", pay)
    desk.approve(key, by="manager")
    post = desk._runtime.store.post

    def overtaken(*args):
        coordinator.recover()
        return post(*args)

    desk._runtime.store.post = overtaken
    with pytest.raises(InvalidCall, match="too late"):
        desk.deny(key, by="auditor")
    receipt = recovered(coordinator, "s", "committed")
    assert (receipt.operations[0].approved_by, world.ledger) == ("manager", ["pay"])


@on_sqlite
def test_the_predicate_is_asked_again_at_release(make, world):
    limits = {"agent": 100}
    pay = payment(world, approval=lambda call: call.args["data"] > call.deps[call.context["who"]])
    coordinator = make([pay], deps=lambda: limits)
    with coordinator.saga("s", context={"who": "agent"}) as s:
        pay(50)
        s.commit_later(600)
    limits["agent"] = 10
    assert "needs approval" in recovered(coordinator, "s", "aborted").reason
    assert world.requests == []


@on_sqlite
@pytest.mark.parametrize("answer", [None, 0, "", [], "no", ZeroDivisionError])
def test_only_false_says_no(make, world, answer):
    def large(call):
        if call.args["data"] == "small":
            return False
        return 1 / 0 if answer is ZeroDivisionError else answer

    pay = payment(world, approval=large)
    coordinator = make([pay])
    with coordinator.saga():
        pay("small")
    key = staged(coordinator, "s", partial(pay, "large"))
    coordinator.recover()
    assert ([it.key for it in coordinator.approvals()], paid(world)) == ([key], ["small"])
    coordinator.approve(key, by="manager")
    recovered(coordinator, "s", "committed")
    assert paid(world) == ["small", "large"]


@on_sqlite
@pytest.mark.parametrize("rule", [True, lambda call: call.args["data"] == "invoice-id"], ids=["always", "predicate"])
def test_a_call_that_nobody_could_see_before_the_commit_is_refused(make, world, rule):
    invoice, pay = world.tool("invoice"), payment(world, approval=rule)
    cure = "Declare invoice with stageable=False, or make this call in a later saga"
    with pytest.raises(InvalidCall, match=cure), make(world.effects).saga():
        pay(invoice().ref("id"))
    assert world.requests == []


@on_sqlite
def test_a_ref_does_not_hold_up_a_call_that_needs_no_approval(make, world):
    invoice, pay = world.tool("invoice"), payment(world, approval=lambda call: call.args["data"]["cents"] > 100)
    with make(world.effects).saga():
        pay({"cents": 5, "for": invoice().ref("id")})
    assert paid(world) == [{"cents": 5, "for": "invoice-id"}]


@pytest.mark.parametrize("suspended", [False, True])
def test_a_call_is_put_before_a_person_once_its_refs_are_filled_in(make, world, suspended):
    assess, pay, events = world.tool("assess", stageable=False, wait=0), payment(world), []
    pay.preview(lambda call: f"pays {call.args['data']}" if isinstance(call.args["data"], str) else None)
    world.before["assess"] = lambda call: Pending()
    coordinator = make(world.effects, on_event=lambda event: events.append(event.kind))
    with coordinator.saga("s") as s:
        assessment = s.start(assess)
        key = pay(assessment.ref("id")).key
        (s.suspend if suspended else s.commit_later)(600)
    coordinator.recover()
    assert (coordinator.approvals(), events) == ([], [])
    with pytest.raises(InvalidCall, match="still a ref"):
        coordinator.approve(key, by="manager")

    coordinator.report(assessment.key, {"id": "900"})
    coordinator.recover()
    assert [(it.args, it.preview) for it in coordinator.approvals()] == [({"data": "900"}, "pays 900")]
    assert (events, paid(world)) == (["approval"], [])
    coordinator.approve(key, by="manager")
    assert (coordinator.commit("s").state, paid(world)) == ("committed", ["900"])


def approve_blindly(coordinator, id, op):
    """Post an approval as 0.1.0 did, whatever the arguments hold."""
    store = coordinator._runtime.store
    event = {"e": "approved", "op": op, "by": "manager", "why": "", "t": store.now(), "until": store.now() + 600}
    store.post(store.load(id).uid, [event])


@on_sqlite
def test_a_stored_approval_of_a_ref_is_asked_for_again(make, world):
    assess, pay = world.tool("assess", stageable=False, wait=0), payment(world)
    world.before["assess"] = lambda call: Pending()
    with (coordinator := make(world.effects)).saga("s") as s:
        assessment = s.start(assess)
        pay(assessment.ref("id"))
        s.commit_later(600)
    approve_blindly(coordinator, "s", 1)
    coordinator.report(assessment.key, {"id": "900"})
    coordinator.recover()
    assert ([it.args for it in coordinator.approvals()], paid(world)) == ([{"data": "900"}], [])


@on_sqlite
@pytest.mark.parametrize("decided", [False, True])
def test_a_stored_approval_of_a_ref_to_a_staged_call_releases_nothing(make, world, monkeypatch, decided):
    invoice, pay = world.tool("invoice"), payment(world)
    coordinator = make(world.effects)
    with monkeypatch.context() as released:
        released.setattr(approvals, "filled_at_release", lambda saga, uses: None)
        key = staged(coordinator, "s", lambda: pay(invoice().ref("id")))
    approve_blindly(coordinator, "s", 1)
    if not decided:
        assert "nobody could see" in recovered(coordinator, "s", "aborted").reason
        assert world.requests == []
        return
    store = coordinator._runtime.store
    store.post(store.load("s").uid, [{"e": "moved", "to": "committing", "t": store.now()}])
    flagged = recovered(coordinator, "s", "flagged").operations[1]
    assert (flagged.args, world.requests) == ({"data": "invoice-id"}, ["invoice"])
    coordinator.approve(key, by="manager")
    recovered(coordinator, "s", "committed")
    assert paid(world) == ["invoice-id"]


@on_sqlite
def test_a_ref_that_is_known_is_shown_as_its_value(make, world):
    quote, pay = world.tool("quote", read_only=True), payment(world)
    staged(coordinator := make(world.effects), "s", lambda: pay(quote().ref("id")))
    assert [it.args for it in coordinator.approvals()] == [{"data": "quote-id"}]


@on_sqlite
def test_a_discarded_branch_needs_no_approval(make, world):
    pay, mail = payment(world), world.tool("mail")
    with (coordinator := make(world.effects)).saga() as s:
        with s.branch("dear") as dear:
            pay(100)
        dear.discard()
        assert coordinator.approvals() == []
        mail()
    assert world.requests == ["mail"]


def killed(url, world, where):
    pay = payment(world)
    coordinator = Coordinator(url, [pay], lease=0.5, background=False, on_event=die if where == "asking" else None)
    getattr(world, where, {})["pay"] = die
    with coordinator.saga(where):
        coordinator.approve(pay(where).key, by="manager")


def test_requests_and_approvals_outlive_a_kill(make, url, world, children):
    points, events = ("asking", "before", "after"), []
    for where in points:
        assert children.run(killed, url, world, where) == -signal.SIGKILL
    pay = payment(world)
    worker = make([pay], on_event=lambda event: events.append((event.saga_id, event.kind)))
    for where in points[1:]:
        recovered(worker, where, "committed")
    (waiting,) = worker.approvals()
    assert ("asking", "approval") in events
    worker.approve(waiting.key, by="manager")
    with worker.saga("asking"):
        pay("asking")
    assert sorted(paid(world)) == sorted(points)


def test_what_is_enqueued_waits_for_its_approval(make, world):
    pay = payment(world)
    coordinator = make([pay])
    coordinator.recover()
    with coordinator._runtime.store.transaction() as connection:
        good, bad = (coordinator.enqueue(connection, pay, n) for n in (1, 2))
    coordinator.recover()
    assert ({it.saga_id for it in coordinator.approvals()}, world.requests) == ({good.id, bad.id}, [])
    coordinator.approve(good.operations[0].key, by="manager")
    coordinator.deny(bad.operations[0].key, by="manager")
    recovered(coordinator, good.id, "committed")
    recovered(coordinator, bad.id, "aborted")
    assert paid(world) == [1]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_physical_backout_waits_for_an_approval_only_as_long_as_its_caller(make):
    @effect(transactional=True, approval=lambda call: call.args["n"] >= 100, wait=0)
    def insert(call: Call, n: int) -> None:
        call.connection.execute(text("insert into numbers values (:n)"), {"n": n})

    coordinator = make([insert])
    with coordinator._runtime.store.transaction() as connection:
        connection.execute(text("create table numbers (n int)"))
    with pytest.raises((Aborted, Unsettled)), coordinator.saga("unanswered", backout="physical"):
        insert(1)
        insert(100)
    recovered(coordinator, "unanswered", "aborted")
    with coordinator.saga(backout="physical"):
        insert(2)
        coordinator.approve(insert(200).key, by="manager")
    with coordinator._runtime.store.connection() as connection:
        assert connection.scalars(text("select n from numbers order by n")).all() == [2, 200]
    assert coordinator.approvals() == []


def test_asking_for_approval_reads_no_other_request(make, world, monkeypatch):
    pay, join, read = world.tool("pay", approval=True), lock_queue.join, []
    coordinator = make(world.effects)
    monkeypatch.setattr(lock_queue, "join", lambda *args: read.append(join(*args)) or read[-1])
    for id in "abc":
        with coordinator.saga(id) as s:
            pay()
            s.commit_later(60)
    assert [[place.id for place in found] for found in read] == [["a"], ["b"], ["c"]]
    assert sorted(request.saga_id for request in coordinator.approvals()) == ["a", "b", "c"]
