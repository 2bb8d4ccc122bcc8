"""The task of docs/applications.md, with Celery's own retries run eagerly. Its service is our list `ledger`."""

import sys
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from saga import Aborted, Call, NotSent, Rejected, Retry, effect
from tests.test_docs import blocks_of, read


@pytest.fixture
def place(make, monkeypatch):
    def place(*errors, refundable=True, staged=False):
        """`ship` raises each of the errors once."""
        ledger, errors = [], list(errors)

        @effect(stageable=False)
        def charge(order_id: int) -> None:
            ledger.append("charge")

        if refundable:
            charge.compensate(lambda call: ledger.append("refund"))

        @effect(stageable=staged, idempotent=staged, retry=Retry(attempts=3 if staged else 1, backoff=0.001))
        def ship(call: Call, order_id: int) -> None:
            if errors:
                raise errors.pop(0)
            ledger.append("ship")

        app = Celery(set_as_current=False, broker="memory://")
        shop = SimpleNamespace(app=app, charge=charge, ship=ship, coordinator=make([charge, ship]))
        monkeypatch.setitem(sys.modules, "project.shop", shop)
        (code,) = (it.code for it in blocks_of(read("docs/applications.md")) if it.marks.get("file") == "tasks.py")
        exec(code.replace("from .shop", "from project.shop"), tasks := {"__name__": "tasks"})
        return tasks["place_order"].apply((7,)).result, ledger

    return place


def test_a_clean_abort_is_tried_again_under_a_new_id(place):
    assert place(NotSent("down")) == (None, ["charge", "refund", "charge", "ship"])


def test_a_saga_that_may_still_commit_keeps_its_id(place):
    assert place(SoftTimeLimitExceeded(), staged=True) == (None, ["charge", "ship"])


def test_an_abort_with_residue_is_not_tried_again(place):
    result, ledger = place(NotSent("down"), refundable=False)
    assert (type(result), ledger) == (Aborted, ["charge"])


def test_a_refusal_is_not_tried_again(place):
    result, ledger = place(Rejected("no stock"))
    assert (type(result), ledger) == (Rejected, ["charge", "refund"])
