"""The DAG, the order of release, holds and the point of no return."""

import itertools
import time

import pytest

from saga import Aborted, InvalidCall, NotSent, Partial, Pending, Rejected, Retry, Unresolved, Unsettled

from .world import on_sqlite, raises, recovered, states

pytestmark = on_sqlite


def edges(receipt):
    names = {op.key: op.effect for op in receipt.operations}
    return {(names[earlier], names[later]) for earlier, later in receipt.dag.edges}


def test_edges_come_from_the_latest_outcome_seen_and_staging_makes_none(make, world):
    a, b = world.tool("a", undo=True), world.tool("b", undo=True)
    mail, text = world.tool("mail"), world.tool("text")
    with make(world.effects).saga() as s:
        a(), mail(), b(), text()
        assert world.requests == ["a", "b"]
    assert edges(s.receipt) == {("a", "mail"), ("a", "b"), ("b", "text")}
    assert world.ledger == ["a", "b", "mail", "text"]


def test_staged_effects_feed_each_other_against_the_order_of_classes(make, world):
    post, index = world.tool("post", open_world=True), world.tool("index", undo=True)
    with make(world.effects).saga() as s:
        posted = post()
        indexed = index({"whole": posted, "ids": [posted.ref("id")]})
        assert (posted.state, indexed.state, world.requests) == ("staged", "staged", [])
    assert world.ledger == ["post", "index"]
    assert world.rows("landed")[1]["data"] == {"whole": {"id": "post-id"}, "ids": ["post-id"]}
    assert edges(s.receipt) == {("post", "index")}
    assert indexed.value == {"id": "index-id"}


def test_a_ref_to_a_missing_field_aborts_without_sending(make, world):
    draft, mail = world.tool("draft", undo=True, stageable=True), world.tool("mail", retry=Retry(2, 0.001))
    with pytest.raises(Aborted, match="no_such_field"), make(world.effects).saga():
        mail(draft().ref("no_such_field"))
    assert world.requests == ["draft", "undo draft"]


def test_a_write_behind_a_staged_write_is_staged_or_refused(make, world):
    close = world.tool("close", writes="ticket:{data}")
    tag = world.tool("tag", undo=True, writes="ticket:{data}")
    urgent = world.tool("urgent", undo=True, stageable=False, writes="ticket:{data}")
    with make(world.effects).saga():
        close(1)
        assert tag(1).state == "staged"
        assert tag(2).state == "confirmed"
        with pytest.raises(InvalidCall, match=r"close|tag"):
            urgent(1)
    assert [(row["name"], row["data"]) for row in world.rows("request")] == [("tag", 2), ("close", 1), ("tag", 1)]


@pytest.mark.parametrize("called", list(itertools.permutations(["draft", "wire", "mail"])), ids="-".join)
def test_classes_are_released_in_order_whatever_the_order_of_calls(make, world, called):
    hotel = world.tool("hotel", undo=True, confirm=True)
    tools = {
        "draft": world.tool("draft", undo=True, stageable=True),
        "wire": world.tool("wire"),
        "mail": world.tool("mail", undo=True, open_world=True),
    }
    with make(world.effects).saga():
        hotel()
        for name in called:
            tools[name]()
    assert world.requests == ["hotel", "draft", "wire", "confirm hotel", "mail"]


def test_a_class_waits_while_an_earlier_one_is_open(make, world):
    wire, mail = world.tool("wire"), world.tool("mail", open_world=True)
    slow = world.tool("slow", wait=0.05)
    world.after["slow"] = lambda call: Pending()
    coordinator = make(world.effects)
    with pytest.raises(Unsettled) as caught, coordinator.saga("s"):
        mail(), wire()
        waiting = slow()
    assert (caught.value.receipt.state, world.requests) == ("committing", ["wire", "slow"])
    coordinator.report(waiting.key, {"id": "x"})
    recovered(coordinator, "s", "committed")
    assert world.requests == ["wire", "slow", "mail"]


def test_irreversible_effects_go_one_at_a_time_until_one_is_confirmed(make, world):
    charge, first, second = world.tool("charge", undo=True), world.tool("first", wait=0.05), world.tool("second")
    world.before["first"] = lambda call: Pending()
    coordinator = make(world.effects)
    with pytest.raises(Unsettled), coordinator.saga("s"):
        charge()
        waiting = first()
        second()
    assert coordinator.abort("s").state == "committing"
    coordinator.report(waiting.key, Rejected("bounced"))
    assert recovered(coordinator, "s", "aborted").residue == []
    assert world.requests == ["charge", "first", "undo charge"]


@pytest.mark.parametrize("failing", ["draft", "wire"])
@pytest.mark.parametrize("error", [Rejected("no"), NotSent("no")], ids=["rejected", "not-sent"])
def test_a_failure_before_the_point_of_no_return_aborts_cleanly(make, world, failing, error):
    retry = Retry(2, 0.001)
    hotel = world.tool("hotel", undo=True, confirm=True)
    draft, wire = world.tool("draft", undo=True, stageable=True, retry=retry), world.tool("wire", retry=retry)
    mail = world.tool("mail", open_world=True)
    world.before[failing] = raises(error)
    with pytest.raises(Aborted, match=failing) as caught, make(world.effects).saga():
        hotel(), draft(), wire(), mail()
    drafted = ["draft", "undo draft"] if failing == "wire" else []
    assert world.ledger == ["hotel", *drafted, "undo hotel"]
    receipt = caught.value.receipt
    assert (receipt.residue, receipt.needs_attention, states(receipt)["mail"]) == ([], False, "discarded")


def test_a_failure_after_it_holds_back_dependants_and_the_open_world(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail", open_world=True)
    first, broken, dependant, other = map(world.tool, ["first", "broken", "dependant", "other"])
    world.before["broken"] = raises(Rejected("out of stock"), times=1)
    coordinator = make(world.effects)
    with pytest.raises(Unsettled, match="out of stock") as caught, coordinator.saga("s"):
        charge(), first()
        failed = broken()
        dependant(failed), other(), mail()
    assert (caught.value.receipt.state, caught.value.receipt.needs_attention) == ("committing", True)
    assert coordinator.abort("s").state == "committing"
    coordinator.recover()
    assert world.ledger == ["charge", "first", "other"]

    coordinator.retry(failed.key, by="operator", why="restocked")
    assert not recovered(coordinator, "s", "committed").needs_attention
    assert world.ledger == ["charge", "first", "other", "broken", "dependant", "mail"]


def test_an_irreversible_effect_run_at_once_is_not_the_point_of_no_return(make, world):
    charge, now, wire = world.tool("charge", undo=True), world.tool("now", stageable=False), world.tool("wire")
    world.before["wire"] = raises(Rejected("no"))
    with pytest.raises(Aborted, match="now") as caught, make(world.effects).saga():
        charge(), now(), wire()
    assert [op.effect for op in caught.value.receipt.residue] == ["now"]
    assert world.ledger == ["charge", "now", "undo charge"]


def test_a_hold_is_confirmed_at_commit_with_its_result_and_its_own_key(make, world):
    hotel = world.tool("hotel", undo=True, confirm={"expires_in": 600})
    with make(world.effects).saga():
        hotel()
        assert world.ledger == ["hotel"]
    held, confirmed = world.rows("landed")
    assert (confirmed["name"], confirmed["data"]) == ("confirm hotel", {"id": "hotel-id"})
    assert confirmed["key"] != held["key"]


def test_a_hold_too_near_its_expiry_aborts(make, world):
    hotel, wire = world.tool("hotel", undo=True, confirm={"expires_in": 0.1}), world.tool("wire")
    with pytest.raises(Aborted, match="expiry"), make(world.effects).saga():
        hotel(), wire()
        time.sleep(0.1)
    assert world.requests == ["hotel", "undo hotel"]


def test_a_first_confirm_that_is_rejected_releases_every_hold(make, world):
    hotel, car = (world.tool(name, undo=True, confirm=True) for name in ("hotel", "car"))
    world.before["confirm hotel"] = raises(Rejected("expired"))
    with pytest.raises(Aborted), make(world.effects).saga():
        hotel(), car()
    assert world.ledger == ["hotel", "car", "undo car", "undo hotel"]


def test_a_confirm_is_a_point_of_no_return(make, world):
    hotel, car = (world.tool(name, undo=True, confirm=True) for name in ("hotel", "car"))
    world.before["confirm car"] = raises(Rejected("expired"))
    with pytest.raises(Unsettled) as caught, make(world.effects).saga():
        hotel(), car()
    assert caught.value.receipt.needs_attention
    assert world.ledger == ["hotel", "car", "confirm hotel"]


@pytest.mark.parametrize("means", [{"idempotent": True}, {"probe": True}], ids=["key", "probe"])
def test_a_lost_reply_to_a_release_or_a_confirm_is_resolved(make, world, means):
    hotel, wire = world.tool("hotel", undo=True, confirm=means), world.tool("wire", **means)
    world.after = {name: raises(ConnectionError(), times=1) for name in ("wire", "confirm hotel")}
    with make(world.effects).saga():
        hotel(), wire()
    assert world.ledger == ["hotel", "wire", "confirm hotel"]


def test_an_open_operation_blocks_the_commit_even_if_its_error_was_caught(make, world):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    world.after["charge"] = raises(TimeoutError())
    with pytest.raises(Unsettled) as caught, make(world.effects).saga():
        with pytest.raises(Unresolved):
            charge()
        mail()
    assert (caught.value.receipt.state, caught.value.receipt.needs_attention) == ("open", True)
    assert world.requests == ["charge"]


def test_a_partial_effect_blocks_the_commit_and_is_undone(make, world):
    book, mail = world.tool("book", undo=True), world.tool("mail")
    world.after["book"] = lambda call: Partial({"id": "one leg"})
    with pytest.raises(Aborted), make(world.effects).saga():
        with pytest.raises(Unresolved):
            book()
        mail()
    assert world.ledger == ["book", "undo book"]
    assert world.rows("landed")[1]["data"] == {"id": "one leg"}


def test_a_started_operation_that_fails_aborts_the_commit(make, world):
    charge, job, mail = world.tool("charge", undo=True), world.tool("job", undo=True, probe=True), world.tool("mail")
    world.before = {"job": lambda call: Pending(), "probe job": raises(Rejected("dropped"))}
    with pytest.raises(Aborted, match="dropped"), make(world.effects).saga() as s:
        charge()
        assert s.start(job).state == "pending"
        mail()
    assert world.requests == ["charge", "job", "undo charge"]


def test_commit_later_returns_and_leaves_the_release_to_a_worker(make, world):
    mail = world.tool("mail")
    with make(world.effects).saga("s") as s:
        mail()
        s.commit_later(600)
    assert world.requests == []
    recovered(make(world.effects), "s", "committed")
    assert world.requests == ["mail"]


def test_a_commit_that_misses_its_deadline_aborts(make, world):
    job, mail = world.tool("job", undo=True, wait=0.01), world.tool("mail")
    world.after["job"] = lambda call: Pending()
    coordinator = make(world.effects)
    with coordinator.saga("s") as s:
        started = s.start(job)
        mail()
        s.commit_later(0.1)
    assert "deadline" in recovered(coordinator, "s", "aborting").reason
    assert world.requests == ["job"]
    coordinator.report(started.key, {"id": "j"})
    recovered(coordinator, "s", "aborted")
    assert world.requests == ["job", "undo job"]
