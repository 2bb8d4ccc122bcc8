"""Every combination of stageable, compensable, idempotent and open-world."""

import itertools
from typing import NamedTuple

import pytest

from saga import Aborted, Rejected, Unresolved, Unsettled

from .service import BRIEF, LONG, ChangeOfPlan, lost_reply, raises, states


class Terms(NamedTuple):
    stageable: bool | None
    undo: bool
    idempotent: bool
    open_world: bool

    @property
    def waits(self):
        return (self.open_world or not self.undo) if self.stageable is None else self.stageable


ALL = [Terms(*row) for row in itertools.product([None, True, False], *[[True, False]] * 3)]
pytestmark = pytest.mark.parametrize("terms", ALL, ids=lambda t: ",".join(f"{k}={v}" for k, v in t._asdict().items()))


def test_commit_does_it_once_and_at_the_declared_time(make, service, terms):
    book = service.effect(**terms._asdict())
    with make([book]).saga() as s:
        booked = book("a")
        assert (booked.state, service.ledger) == (("staged", []) if terms.waits else ("confirmed", ["book a"]))
    assert service.ledger == ["book a"]
    assert (s.receipt.state, booked.value) == ("committed", "book-1")
    assert s.receipt.residue == s.receipt.exposed == []


def test_abort_leaves_only_what_the_receipt_names(make, service, terms):
    book = service.effect(**terms._asdict())
    with pytest.raises(ChangeOfPlan), make([book]).saga() as s:
        book("a")
        raise ChangeOfPlan
    if terms.waits:
        expected = [], "discarded", 0, 0
    elif terms.undo:
        expected = ["book a", "unbook a"], "compensated", 0, int(terms.open_world)
    else:
        expected = ["book a"], "confirmed", 1, 0
    receipt = s.receipt
    assert receipt.state == "aborted"
    assert (service.ledger, *states(receipt), len(receipt.residue), len(receipt.exposed)) == expected


def test_a_lost_reply_is_sent_again_only_under_a_key(make, service, terms):
    book = service.effect(**terms._asdict(), wait=LONG if terms.idempotent else BRIEF)
    service.next("book", lost_reply)
    coordinator = make([book])
    if terms.idempotent:
        with coordinator.saga() as s:
            book("a")
        assert (s.receipt.state, len(service.requests)) == ("committed", 2)
    else:
        with pytest.raises(Unsettled if terms.waits else Unresolved), coordinator.saga() as s:
            book("a")
        coordinator.recover()
        receipt = coordinator.receipt(s.id)
        assert receipt.state == ("committing" if terms.waits else "aborting")
        assert (states(receipt), receipt.needs_attention, len(service.requests)) == (["unknown"], True, 1)
    assert service.ledger == ["book a"]


def test_a_rejection_backs_out_the_rest(make, service, terms):
    book, hold = service.effect(**terms._asdict()), service.effect("hold")
    service.next("book", raises(Rejected("sold out")))
    with pytest.raises(Aborted if terms.waits else Rejected), make([book, hold]).saga() as s:
        hold("h")
        book("a")
    assert service.ledger == ["hold h", "unhold h"]
    assert (s.receipt.state, states(s.receipt)) == ("aborted", ["compensated", "failed"])
    assert len(service.calls("book")) == 1
