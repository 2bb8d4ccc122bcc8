"""What is read before an effect is sent: a preview at staging, and a snapshot of the old state."""

from decimal import Decimal

import pytest
from pydantic import SecretStr

from saga import Denied, NotSent, Rejected

from .service import as_async, both_stores, lost_reply, lost_request, states


class TestPreview:
    @pytest.mark.parametrize("dress", [lambda fn: fn, as_async], ids=["sync", "async"])
    def test_it_is_there_at_staging(self, make, service, run, dress):
        pay = service.effect("pay", undo=False)
        pay.preview(dress(lambda call: f"quote for {call.args['item']}"))

        async def plan(call):
            staged = await call(pay, "a")
            return staged.state, staged.preview, len(service.requests)

        assert run(make([pay]).saga(), plan) == ("staged", "quote for a", 0)
        assert service.ledger == ["pay a"]

    @both_stores
    def test_it_is_journaled_with_its_type_and_not_asked_again(self, make, service):
        pay, prices = service.effect("pay", undo=False), ["9.90", "12"]

        @pay.preview
        def quote(call) -> Decimal:
            return prices.pop(0)

        with make([pay]).saga("s") as s:
            assert "9.90" in s.invoke("pay", {"item": "a"}).text
            s.suspend(3600)
        with make([pay]).saga("s"):
            assert pay("a").preview == Decimal("9.90")
        assert (prices, service.ledger) == (["12"], ["pay a"])

    @pytest.mark.parametrize(("error", "raised"), [(Rejected("too dear"), Rejected), (OSError("too dear"), NotSent)])
    def test_one_that_fails_fails_the_call_there_and_then(self, make, service, error, raised):
        pay = service.effect("pay", undo=False)

        @pay.preview
        def quote(call):
            if call.args["item"] == "a":
                raise error

        with make([pay]).saga() as s:
            with pytest.raises(raised, match="too dear"):
                pay("a")
            pay("b")
        assert (states(s.receipt), service.ledger) == (["failed", "confirmed"], ["pay b"])

    def test_a_call_that_runs_at_once_has_none(self, make, service):
        book = service.effect()
        book.preview(lambda call: "quote")
        with make([book]).saga():
            assert book("a").preview is None


class TestSnapshot:
    @both_stores
    def test_it_is_read_once_before_the_first_attempt_and_reaches_the_undo_in_a_worker(self, make, service):
        book = service.effect(idempotent=True)
        book.snapshot(lambda call: (Decimal("1.50"), len(service.ledger)))
        service.next("book", lost_reply)
        with make([book]).saga("s") as s:
            book("a")
            s.suspend(3600)
        make([book]).abort("s")
        assert [call.before for _, call in service.requests] == [(Decimal("1.50"), 0)] * 3
        assert service.ledger == ["book a", "unbook a"]

    def test_an_old_state_of_none_is_not_read_again(self, make, service):
        book = service.effect(idempotent=True)
        book.snapshot(lambda call: service.records.get(call.key))
        service.next("book", lost_reply)
        with make([book]).saga():
            book("a")
        assert [call.before for _, call in service.requests] == [None, None]

    def test_a_staged_write_reads_it_at_release(self, make, service):
        book, rows = service.effect(stageable=True), {"a": "at staging"}
        book.snapshot(lambda call: rows[call.args["item"]])
        with make([book]).saga():
            book("a")
            rows["a"] = "at release"
        assert service.calls("book")[0].before == "at release"

    @pytest.mark.parametrize(("read", "raised"), [(lost_request, NotSent), (lambda call: SecretStr("x"), Denied)])
    def test_without_it_nothing_is_sent(self, make, service, read, raised):
        book = service.effect()
        book.snapshot(read)
        with make([book]).saga() as s, pytest.raises(raised):
            book("a")
        assert (states(s.receipt), service.requests) == (["failed"], [])
