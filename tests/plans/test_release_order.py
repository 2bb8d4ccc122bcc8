"""The order of a commit's releases, and how long locks are kept and waited for."""

from contextlib import nullcontext, suppress

import pytest

from saga import Aborted, Busy, Diverged, NotSent, Rejected, Retry, Unsettled
from tests.settling.world import Dropped, on_sqlite, raises, recovered, states, until

from .bank import beside

pytestmark = on_sqlite
PATIENT = Retry(10_000, backoff=0.005, max_backoff=0.02)


def discarded(s, *calls):
    with suppress(Dropped), s.branch("loser"):
        for call in calls:
            call()
        raise Dropped


@pytest.fixture(params=["joined", "discarded"])
def behind_the_mail(request, make, world):
    """Opens a saga that stages a mail, and then sees an outcome that is behind a write which will never be sent."""
    mail = world.tool("mail", open_world=True, writes="x")
    note = world.tool("note", undo=True, writes="x", key="note")
    look = world.tool("look", read_only=True, reads="x")

    def run(*calls):
        coordinator = make(world.effects)
        if request.param == "joined":
            with coordinator.saga():
                note()
        with coordinator.saga("s") as s:
            mail()
            if request.param == "joined":
                note()
            else:
                discarded(s, note)
                look()
            for call in calls:
                call()

    return run


def written(world):
    return [name for name in world.of("s") if name != "look"]


def test_a_write_that_is_never_sent_puts_no_release_or_confirm_behind_the_mail(behind_the_mail, world):
    behind_the_mail(world.tool("room", undo=True, confirm=True), world.tool("pay"))
    assert written(world) == ["room", "pay", "confirm room", "mail"]


def test_so_no_mail_goes_out_for_a_payment_that_fails(behind_the_mail, world):
    world.before["pay"] = raises(Rejected("declined"))
    with pytest.raises(Aborted):
        behind_the_mail(world.tool("pay"))
    assert written(world) == []


@pytest.mark.parametrize(
    ("last", "ledger"),
    [
        ({"writes": "x"}, ["mail", "pay"]),
        ({"writes": "y"}, ["pay", "mail"]),
        ({"writes": "x", "commutes": "add"}, ["pay", "mail"]),
    ],
)
def test_past_a_discarded_write_only_a_conflict_orders_two_releases(make, world, last, ledger):
    mail = world.tool("mail", open_world=True, writes="x", commutes="add")
    both, pay = world.tool("both", writes=["x", "y"]), world.tool("pay", **last)
    with make(world.effects).saga() as s:
        mail()
        discarded(s, both)
        pay()
    assert world.ledger == ledger


def mail_that_is_overtaken(make, world, error):
    """The mail fails with `error` until a write that follows another open-world effect has been rejected."""
    mail = world.tool("mail", open_world=True, idempotent=True, retry=PATIENT, wait=0.3)
    post, index = world.tool("post", open_world=True), world.tool("index", undo=True)
    world.before["mail"] = lambda call: None if "index" in world.requests else raises(error)(call)
    world.before["index"] = raises(Rejected("no room"))
    pay = world.tool("pay")  # past the point of no return, releases do not wait for each other
    coordinator = make(world.effects)
    with pytest.raises(Unsettled), coordinator.saga("s"):
        pay(), mail()
        indexed = index(post())
    until(lambda: states(coordinator.receipt("s"))["index"] == "failed", step=coordinator.recover)
    return coordinator, indexed


def test_a_failure_holds_back_an_open_world_release_that_has_had_no_effect(make, world):
    coordinator, indexed = mail_that_is_overtaken(make, world, NotSent("down"))
    coordinator.recover()
    assert world.ledger == ["pay", "post"]
    coordinator.waive(indexed.key, by="ann")
    recovered(coordinator, "s", "committed")
    assert world.ledger == ["pay", "post", "mail"]


def test_but_one_that_may_have_been_seen_is_still_resolved(make, world):
    coordinator, _ = mail_that_is_overtaken(make, world, TimeoutError())
    until(lambda: states(coordinator.receipt("s"))["mail"] == "confirmed", step=coordinator.recover)
    assert world.ledger == ["pay", "post", "mail"]


def test_past_the_point_of_no_return_a_resource_in_use_stays_locked_in_every_group(make, world):
    add = world.tool("add", writes="x", commutes="add")
    tag = world.tool("tag", open_world=True, writes="x", commutes="tag")
    rival = world.tool("rival", undo=True, writes="x", commutes="tag", wait=0.05)
    coordinator, errors = make(world.effects), []

    def write():
        with coordinator.saga():
            rival()

    world.before["tag"] = lambda call: errors.append(type(beside(write).exception(60)))
    with coordinator.saga():
        add(), tag()
    assert (world.ledger, errors) == (["add", "tag"], [Busy])


@pytest.mark.parametrize("holder", ["air", "air/seat"])
def test_nobody_waits_for_a_branch_that_a_divergence_has_cut_short(make, world, holder):
    book = world.tool("book", undo=True, writes="x", wait=3600)
    coordinator = make([book])
    with coordinator.saga("s") as s, suppress(Dropped), s.branch("air") as air:
        discarded(air)
        with air.branch("seat") if holder == "air/seat" else nullcontext():
            book("flight")
            s.suspend(600)
            raise Dropped
    with pytest.raises(Diverged), coordinator.saga("s") as s:
        with pytest.raises(Diverged) as diverged, s.branch("air") as air, air.branch("loser"):
            book("something new")
        with s.branch("rail") as rail, pytest.raises(Busy, match="cut that short"):
            beside(rail.call, book, "train").result(60)
        raise diverged.value
    assert world.ledger == ["book"]
