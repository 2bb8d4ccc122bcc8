"""Today's code finishes the sagas that a release left unfinished. The service's ledger is the judge."""

import time

import pytest
from sqlalchemy import text

from saga import Busy, Conflict

from . import shop

# How each unfinished saga must end, and everything that lands for it, before and after the upgrade, in order.
RECOVERED = {
    "abort-requested": ("aborted", ["charge 900", "undo_charge"]),
    "approved": ("committed", ["charge 900", "payout 700"]),
    "branches": ("committed", ["charge 900", "undo_charge", "pay branches", "email by rail"]),
    "enqueued": ("committed", ["email welcome"]),
    "hold-expired": ("aborted", ["hold 101", "undo_hold"]),
    "killed-after-release": ("committed", ["charge 900", "ship lamp", "email shipped"]),
    "killed-after-send": ("aborted", ["charge 900", "undo_charge"]),
    "killed-after-sql-commit": ("aborted", []),
    "killed-before-release": ("committed", ["charge 900", "ship lamp", "email shipped"]),
    "killed-before-send": ("aborted", ["charge 900", "undo_charge"]),  # only a re-send can tell what happened
    "killed-in-confirm": ("committed", ["hold 101", "book 101", "email booked"]),
    "killed-in-physical": ("aborted", ["charge 900", "undo_charge"]),
    "killed-in-undo": ("aborted", ["put shelf 3", "charge 900", "undo_charge", "reset shelf 10"]),
    "late-reply": ("aborted", ["slow_wire 500", "undo_slow_wire"]),
    "parked": ("aborted", ["retired", "undo_retired"]),
    "past-deadline": ("aborted", ["charge 900", "undo_charge"]),
    "pending": ("committed", ["transfer 900", "email sent"]),
    "reported": ("committed", ["render 3", "email report.pdf"]),
    "resolved": ("committed", ["charge 900", "wire 500", "email sent"]),
    "staged-values": ("committed", ["archive whole", "open_ticket values", "annotate values"]),
    "stale-reader": ("aborted", []),
    "turn:abandoned/1/0": ("aborted", ["charge 900", "undo_charge"]),
}
# These wait for a person, a webhook, their application or another saga.
HELPED = {
    "approval-expired": ("committed", ["charge 900", "payout 700"]),
    "awaiting-approval": ("committed", ["charge 900", "payout 700"]),
    "awaiting-webhook": ("committed", ["render 3", "email late.pdf"]),
    "holder": ("committed", ["put desk 9", "pay holder", "email resumed"]),
    "joiner": ("committed", ["email paid"]),
    "killed-and-awaited": ("committed", ["enrol 1111", "charge 900", "ship lamp", "email shipped"]),
    "killed-past-key-life": ("aborted", ["top_up 500", "undo_top_up"]),
    "killed-without-key": ("aborted", ["wire 500", "undo_wire"]),
    "queued": ("committed", ["put desk 8"]),
    "reader": ("committed", ["email 9 left"]),
    "stuck-release": ("committed", ["ship lamp", "email shipped"]),
    "stuck-undo": ("aborted", ["charge 900", "undo_charge"]),
    "turn:chat/2/0": ("committed", ["charge 900", "email paid"]),
    "unknown": ("committed", ["charge 900", "wire 500", "email sent"]),
}
ENDINGS = RECOVERED | HELPED
BOOKS = [
    ("commit-reply-lost", 900),
    ("killed-after-sql-commit", -900),
    ("killed-after-sql-commit", 900),
    ("physical", 900),
]
SETTLED = ("committed", "aborted")


def recover(coordinator, ids):
    """Until these have settled. A saga that is queued for a resource looks again only every few seconds."""
    deadline = time.monotonic() + 30
    while left := [id for id in ids if coordinator.receipt(id).state not in SETTLED]:
        assert time.monotonic() < deadline, f"never settled: {left}"
        if not coordinator.recover():
            time.sleep(0.05)


def help_along(pinned, coordinator):
    """Give each waiting saga what it waits for."""
    for it in coordinator.approvals():
        assert (it.args, it.preview, it.scope, it.actor) == ({"cents": 700}, 7, "tenant-1", "billing-agent")
        coordinator.approve(it.key, by="finance")
    with coordinator.resume("holder"):
        shop.email("resumed")
    if "unknown" not in pinned.receipts:  # the encrypted journal has no more
        return
    coordinator.report(pinned.key("awaiting-webhook", "render"), "late.pdf")
    for id, effect in [("unknown", "wire"), ("killed-without-key", "wire"), ("killed-past-key-life", "top_up")]:
        key = pinned.key(id, effect)
        coordinator.resolve(key, next(it["id"] for it in pinned.service.ledger if it["key"] == key), by="on-call")
    coordinator.retry(pinned.key("stuck-release", "email"), by="on-call")
    coordinator.retry(pinned.key("stuck-undo", "charge"), by="on-call")
    with coordinator.saga("killed-and-awaited"):  # from the top
        shop.enrol(shop.CARD)
        shop.charge(900)
        shop.ship("lamp")
        shop.email("shipped")
    with coordinator.turn("chat", "2") as turn:
        turn.invoke("charge", {"cents": 900}, "call_2")
        turn.invoke("email", {"text": "paid"}, "call_3")
        turn.finish("It is paid.")


@pytest.mark.parametrize("journal", ["plain", "encrypted"])
def test_every_unfinished_saga_is_finished(reopen, engine, journal):
    pinned, coordinator = reopen(journal)
    service = pinned.service
    unfinished = [id for id, it in pinned.receipts.items() if it["state"] not in SETTLED]
    settled = {id: service.landed(id) for id in pinned.receipts if id not in unfinished}
    waiting = {id: service.landed(id) for id in unfinished if id in HELPED}
    alone = [id for id in unfinished if id not in waiting]

    def endings(ids):
        return {id: (coordinator.receipt(id).state, service.landed(id)) for id in ids}

    recover(coordinator, alone)
    assert endings(alone) == {id: RECOVERED[id] for id in alone}
    assert {id: landed for id, (state, landed) in endings(waiting).items() if state not in SETTLED} == waiting

    help_along(pinned, coordinator)
    recover(coordinator, waiting)
    assert endings(unfinished) == {id: ENDINGS[id] for id in unfinished}
    assert [id for id in unfinished if coordinator.receipt(id).needs_attention] == []
    assert [id for id in unfinished if ENDINGS[id][0] == "aborted" and service.standing(id)] == []
    assert {id: service.landed(id) for id in settled} == settled
    assert {it["saga"] for it in service.ledger} <= set(pinned.receipts)

    with engine.connect() as db:  # the ledger of the transactional effect
        books = sorted(map(tuple, db.execute(text("SELECT saga, cents FROM books"))))
    assert books == [it for it in BOOKS if it[0] in pinned.receipts]

    with coordinator.saga("after"):  # `put` does not wait, so a lock that was kept raises Busy
        for item in ("desk", "shelf", "chair"):
            shop.put(item, 1)
    assert service.landed("after") == ["put desk 1", "put shelf 1", "put chair 1"]


@pytest.mark.parametrize("journal", ["plain", "encrypted"])
def test_business_keys_stay_used(reopen, journal):
    pinned, coordinator = reopen(journal)
    coordinator.commit("holder")
    for order, scope in [("committed", "tenant-1"), ("pruned", None), ("holder", None)]:
        with coordinator.saga(f"again-{order}", scope=scope):
            paid = shop.pay(order, 900).value
        assert [it["id"] for it in pinned.service.ledger if it["what"] == f"pay {order}"] == [paid]
    for order, cents in [("pruned", 500), ("erased", 900)]:
        with pytest.raises(Conflict), coordinator.saga(f"refused-{order}"):
            shop.pay(order, cents)
        assert pinned.service.landed(f"refused-{order}") == []


def test_an_aborted_saga_has_freed_its_business_key(reopen):
    pinned, coordinator = reopen()
    with coordinator.saga("new"):
        shop.pay("aborted", 900)
    assert pinned.service.landed("new") == ["pay aborted"]


def test_a_lock_is_still_held(reopen):
    pinned, coordinator = reopen()
    with pytest.raises(Busy, match="holder"), coordinator.saga("newcomer"):
        shop.put("desk", 7)
    assert pinned.service.stock("desk") == 9
