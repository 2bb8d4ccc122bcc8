"""The seven rules for outcomes."""

import threading
import time

import pytest

from saga import InvalidCall, NotFound, Partial, Pending, Rejected, Retry, Unresolved, Unsettled
from tests.settling.world import until

from .service import (
    BRIEF,
    LONG,
    ChangeOfPlan,
    Later,
    Slow,
    both_stores,
    lost_reply,
    lost_request,
    raises,
    replies,
    settle,
    states,
)

ONCE = Retry(attempts=1, backoff=0.001, max_backoff=0.01)


class TestIntentFirst:
    @both_stores
    @pytest.mark.parametrize("stageable", [False, True])
    def test_every_attempt_is_durable_before_it_is_sent(self, make, service, stageable):
        book, onlooker, seen = service.effect(idempotent=True, stageable=stageable), make(), []

        def look(land):
            seen.extend((op.key, op.args, op.is_open) for op in onlooker.receipt(s.id).operations)
            return land()

        service.next("book", look)
        with make([book]).saga() as s:
            booked = book("a")
        assert seen == [(booked.key, {"item": "a"}, True)]

    @pytest.mark.parametrize(
        "terms",
        [
            {},
            {"idempotent": 3600},
            {"idempotent": True, "undo": False},
            {"idempotent": True, "open_world": True},
        ],
        ids=str,
    )
    def test_a_success_that_may_not_be_found_again_is_written_before_it_is_seen(self, make, service, terms):
        book, onlooker = service.effect(stageable=False, **terms), make()
        with make([book]).saga("s"):
            book("a")
            assert states(onlooker.receipt("s")) == ["confirmed"]

    def test_any_other_success_is_written_soon_with_no_further_call(self, make, service):
        book, onlooker = service.effect(idempotent=True), make()
        with make([book]).saga("s"):
            book("a")
            until(lambda: states(onlooker.receipt("s")) == ["confirmed"])

    def test_a_failure_is_written_before_it_is_seen(self, make, service):
        book, onlooker = service.effect(idempotent=True), make()
        service.next("book", raises(Rejected("no")))
        with make([book]).saga("s"):
            with pytest.raises(Rejected):
                book("a")
            assert states(onlooker.receipt("s")) == ["failed"]


class TestUnknownIsResolved:
    def test_by_the_probe(self, make, service):
        book = service.effect(probe={})
        service.next("book", lost_reply)
        with make([book]).saga():
            assert book("a").value == "book-1"
        assert (service.ledger, len(service.requests)) == (["book a"], 1)

    def test_by_the_same_key(self, make, service):
        book = service.effect(idempotent=3600)
        service.next("book", lost_request, lost_reply)
        with make([book]).saga():
            key = book("a").key
        assert [(call.key, call.attempt) for call in service.calls("book")] == [(key, 1), (key, 2), (key, 3)]
        assert service.ledger == ["book a"]

    def test_a_keys_life_is_counted_from_the_first_intent(self, make, service):
        book = service.effect(idempotent=0.3, wait=1)

        def slowly(land):
            time.sleep(0.16)
            lost_reply(land)

        service.next("book", slowly, slowly)
        with pytest.raises(Unresolved), make([book]).saga() as s:
            book("a")
        assert len(service.requests) <= 2
        assert (states(s.receipt), s.receipt.needs_attention) == (["unknown"], True)

    def test_with_neither_it_waits_for_a_person(self, make, service):
        book = service.effect(wait=BRIEF)
        service.next("book", lost_reply)
        coordinator = make([book])
        with pytest.raises(Unsettled) as caught, coordinator.saga("s"), pytest.raises(Unresolved):
            book("a")
        assert caught.value.receipt.needs_attention
        coordinator.recover()
        assert coordinator.abort("s").state == "aborting"
        coordinator.recover()
        assert (states(coordinator.receipt("s")), len(service.requests)) == (["unknown"], 1)

    def test_when_attempts_run_out_it_is_flagged_and_an_answer_clears_the_flag(self, make, service):
        book, up = service.effect(idempotent=True, retry=ONCE, wait=BRIEF), threading.Event()
        service.next("book", *[lambda land: land() if up.is_set() else lost_reply(land)] * 10_000)
        coordinator = make([book])
        with pytest.raises(Unsettled), coordinator.saga("s"), pytest.raises(Unresolved):
            book("a")
        assert coordinator.receipt("s").needs_attention
        up.set()
        receipt = settle(coordinator, "s")
        assert (receipt.state, receipt.needs_attention, service.ledger) == ("committed", False, ["book a"])

    def test_a_broken_probe_decides_nothing(self, make, service):
        book = service.effect(wait=0.1)
        book.probe(settles_within=0)(lambda call: lost_request(None))
        service.next("book", lost_reply)
        with pytest.raises(Unresolved), make([book]).saga() as s:
            book("a")
        assert (states(s.receipt), len(service.requests)) == (["unknown"], 1)

    def test_a_tool_that_writes_and_then_raises_is_resolved_before_any_undo(self, make, service):
        book, visible = service.effect(wait=BRIEF), threading.Event()
        book.probe(lambda call: service.find(call) if visible.is_set() else lost_request(None))
        service.next("book", lost_reply)
        coordinator = make([book])
        with pytest.raises(Unresolved), coordinator.saga("s"):
            book("a")
        assert service.calls("unbook") == []
        visible.set()
        assert settle(coordinator, "s").state == "aborted"
        assert (service.ledger, service.calls("unbook")[0].result) == (["book a", "unbook a"], "book-1")


class TestNotFoundIsNotProof:
    @pytest.mark.parametrize("bound", [None, 3600])
    def test_absent_does_not_count_without_a_bound_or_before_it(self, make, service, bound):
        book = service.effect(probe={"settles_within": bound}, wait=0.1)
        service.next("book", in_flight := Later(TimeoutError()))
        coordinator = make([book])
        with pytest.raises(Unresolved), coordinator.saga("s") as s:
            book("a")
        assert service.lookups and (states(s.receipt), len(service.requests)) == (["unknown"], 1)
        in_flight.land()
        assert settle(coordinator, "s").state == "aborted"
        assert service.ledger == ["book a", "unbook a"]

    def test_once_it_counts_the_operation_is_sent_again(self, make, service):
        book, times = service.effect(probe={"settles_within": 0.1}), []
        service.next(
            "book",
            lambda land: times.append(time.monotonic()) or lost_request(land),
            lambda land: times.append(time.monotonic()) or land(),
        )
        with make([book]).saga():
            book("a")
        assert service.ledger == ["book a"]
        assert times[1] - times[0] >= 0.09

    def test_it_is_the_start_of_the_probe_that_counts(self, make, service):
        book = service.effect()
        service.next("book", in_flight := Later(TimeoutError()))

        @book.probe(settles_within=0.4)
        def slow_read(call):
            found = service.find(call)
            if service.lookups == 1:
                in_flight.land()
                time.sleep(0.45)
            return found

        with make([book]).saga():
            book("a")
        assert (service.ledger, len(service.requests)) == (["book a"], 1)

    def test_it_does_not_count_while_a_timed_out_attempt_still_runs(self, make, service):
        book = service.effect(probe={"settles_within": 0.001}, timeout=0.05, wait=0.2)
        service.next("book", slow := Slow())
        coordinator = make([book])
        with pytest.raises(Unsettled), coordinator.saga("s"), pytest.raises(Unresolved):
            book("a")
        slow.finish()
        assert settle(coordinator, "s").state == "committed"
        assert (service.ledger, len(service.requests)) == (["book a"], 1)

    def test_on_abort_it_is_failed_and_not_undone(self, make, service):
        book = service.effect(probe={"settles_within": 0.3}, wait=0)
        service.next("book", lost_request)
        coordinator = make([book])
        with pytest.raises(Unresolved), coordinator.saga("s"):
            book("a")
        assert (states(settle(coordinator, "s")), len(service.requests)) == (["failed"], 1)

    @both_stores
    def test_a_queued_job_that_is_dropped_over_a_restart_is_unknown_and_not_sent_again(self, make, service):
        book = service.effect(idempotent=True, probe={"settles_within": 0.1}, wait=BRIEF)
        service.next("book", replies(Pending("job-1")))
        with make([book]) as first, first.saga("s") as s:
            assert s.start(book, "a").state == "pending"
            s.commit_later(3600)
        second = make([book])
        until(lambda: states(second.receipt("s")) == ["unknown"], step=second.recover)
        assert (second.receipt("s").needs_attention, len(service.requests)) == (True, 1)


@pytest.mark.parametrize("undo", [True, False])
@pytest.mark.parametrize("open_world", [True, False])
def test_while_aborting_only_what_can_be_taken_back_unseen_is_sent_again(make, service, undo, open_world):
    book = service.effect(idempotent=True, stageable=False, undo=undo, open_world=open_world, wait=0.1)
    service.next("book", raises(KeyboardInterrupt()))
    coordinator = make([book])
    with pytest.raises(KeyboardInterrupt), coordinator.saga("s"):
        book("a")
    if undo and not open_world:
        assert (settle(coordinator, "s").state, service.ledger) == ("aborted", ["book a", "unbook a"])
    else:
        coordinator.recover()
        receipt = coordinator.receipt("s")
        assert (states(receipt), receipt.needs_attention, len(service.requests)) == (["unknown"], True, 1)


class TestLateEvidence:
    def test_a_reply_after_a_timeout_settles_the_saga(self, make, service, run):
        book = service.effect(timeout=0.02, wait=BRIEF)
        service.next("book", slow := Slow())
        coordinator = make([book])
        with pytest.raises(Unresolved):
            run(coordinator.saga("s"), lambda call: call(book, "a"))
        slow.finish()
        receipt = settle(coordinator, "s")
        assert (receipt.state, receipt.needs_attention) == ("aborted", False)
        assert service.ledger == ["book a", "unbook a"]

    @both_stores
    def test_a_success_after_an_abort_is_undone_and_flagged(self, make, service):
        book = service.effect(probe={"settles_within": 0.3}, wait=0)
        service.next("book", straggler := Later(TimeoutError()))
        coordinator = make([book])
        with pytest.raises(Unresolved) as caught, coordinator.saga("s"):
            book("a")
        assert settle(coordinator, "s").state == "aborted"
        coordinator.report(caught.value.operation.key, straggler.land())
        until(lambda: states(coordinator.receipt("s")) == ["compensated"], step=coordinator.recover)
        assert (service.ledger, coordinator.receipt("s").needs_attention) == (["book a", "unbook a"], True)

    @both_stores
    def test_a_repeated_report_from_a_process_without_the_code_settles_pending(self, make, service):
        book = service.effect()
        service.next("book", job := Later(Pending()))
        coordinator, webhook = make([book]), make()
        with coordinator.saga("s") as s:
            key = s.start(book, "a").key
            s.commit_later(3600)
        result = job.land()
        for _ in range(2):
            webhook.report(key, result)
            receipt = settle(coordinator, "s")
            assert (receipt.state, receipt.needs_attention) == ("committed", False)
            assert receipt.operations[0].result == result
        webhook.report(key, Pending())
        coordinator.recover()
        assert (states(coordinator.receipt("s")), len(service.requests)) == (["confirmed"], 1)

    @both_stores
    @pytest.mark.parametrize("own", [True, False], ids=["same process", "another"])
    def test_a_report_may_overtake_the_reply(self, make, service, own):
        book = service.effect()
        coordinator = make([book], lease=3)
        webhook = coordinator if own else make()
        service.next("book", lambda land: webhook.report(service.calls("book")[0].key, land()) or Pending())
        with coordinator.saga():
            assert book("a").value == "book-1"

    @pytest.mark.parametrize("word", [Rejected("charged back"), Partial("half")], ids=["rejected", "partial"])
    def test_a_report_that_contradicts_the_receipt_flags_the_saga(self, make, service, word):
        book = service.effect()
        coordinator = make([book])
        with coordinator.saga("s"):
            key = book("a").key
        coordinator.report(key, word)
        coordinator.recover()
        assert (coordinator.receipt("s").needs_attention, service.ledger) == (True, ["book a"])

    def test_a_report_that_makes_no_sense_is_refused(self, make, service):
        book = service.effect()
        coordinator = make([book])
        with coordinator.saga("s"):
            key = book("a").key
        for stranger in ("", "nobody", key + "9", "a\0b"):
            with pytest.raises(NotFound):
                coordinator.report(stranger, "book-1")
        with pytest.raises(InvalidCall, match="shape"):
            coordinator.report(key, {"not": "text"})
        assert not coordinator.receipt("s").needs_attention


class TestNothingIrreversibleBehindAnOpenOperation:
    @pytest.mark.parametrize("terms", [{"undo": False}, {"open_world": True}], ids=str)
    @pytest.mark.parametrize("stageable", [False, True])
    @pytest.mark.parametrize("fault", [lost_reply, replies(Pending())], ids=["unknown", "pending"])
    def test_even_if_the_caller_caught_the_exception(self, make, service, terms, stageable, fault):
        book, mail = service.effect(wait=BRIEF), service.effect("mail", stageable=stageable, wait=BRIEF, **terms)
        service.next("book", fault)
        coordinator = make([book, mail])
        with pytest.raises(Unsettled if stageable else Unresolved), coordinator.saga():
            with pytest.raises(Unresolved):
                book("a")
            mail("m")
        coordinator.recover()
        assert service.calls("mail") == []

    def test_nor_through_a_reversible_call_in_between(self, make, service):
        book, hold = service.effect(wait=BRIEF), service.effect("hold")
        mail = service.effect("mail", undo=False, stageable=False, wait=BRIEF)
        service.next("book", lost_reply)
        with pytest.raises(ChangeOfPlan), make([book, hold, mail]).saga():
            with pytest.raises(Unresolved):
                book("a")
            hold("h")
            with pytest.raises(Unresolved, match="mail comes after it"):
                mail("m")
            raise ChangeOfPlan
        assert service.calls("mail") == []

    def test_it_goes_once_the_earlier_one_is_confirmed(self, make, service):
        book, mail = service.effect(), service.effect("mail", undo=False, stageable=False, wait=LONG)
        service.next("book", job := Later(Pending()))
        book.probe(lambda call: job.land())
        with make([book, mail]).saga() as s:
            s.start(book, "a")
            mail("m")
        assert service.ledger == ["book a", "mail m"]
