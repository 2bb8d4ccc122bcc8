"""What each reply of a tool means, and what the caller is given."""

import time

import pytest

from saga import (
    Aborted,
    Denied,
    InvalidCall,
    NoSaga,
    NotSent,
    Partial,
    Pending,
    Rejected,
    Retry,
    SagaError,
    Unresolved,
    Unsettled,
    effect,
)

from .service import BRIEF, QUICK, Later, lost_reply, raises, replies, settle, states


def test_pending_is_polled_with_its_handle_until_it_is_done(make, service):
    book, job, handles = service.effect(idempotent=True), Later(Pending({"job": 7})), []
    service.next("book", job)

    @book.probe
    def poll(call):
        handles.append(call.handle)
        return job.land() if len(handles) == 3 else Pending()

    with make([book]).saga():
        assert book("a").value == "book-1"
    assert handles == [{"job": 7}] * 3
    assert (service.ledger, len(service.requests)) == (["book a"], 1)


def test_start_does_not_wait_for_pending_but_the_commit_does(make, service):
    book, job = service.effect(probe={}), Later(Pending())
    service.next("book", job)
    with make([book]).saga() as s:
        started = s.start(book, "a")
        assert started.state == "pending"
        with pytest.raises(Unresolved):
            _ = started.value
        job.land()
    assert (s.receipt.state, started.value) == ("committed", "book-1")


def test_a_started_call_that_fails_aborts_the_commit(make, service):
    book, hold = service.effect(), service.effect("hold")
    book.probe(lambda call: raises(Rejected("bounced"))(None))
    service.next("book", replies(Pending()))
    with pytest.raises(Aborted, match="bounced"), make([book, hold]).saga() as s:
        hold("h")
        s.start(book, "a")
    assert service.ledger == ["hold h", "unhold h"]


def test_partial_blocks_the_commit_and_its_value_goes_to_the_undo(make, service):
    book = service.effect()
    service.next("book", lambda land: Partial(land()))
    with pytest.raises(Aborted), make([book]).saga() as s:
        with pytest.raises(Unresolved) as caught:
            book("a")
        assert caught.value.operation.state == "partial"
    assert (service.ledger, states(s.receipt)) == (["book a", "unbook a"], ["compensated"])
    assert service.calls("unbook")[0].result == "book-1"


@pytest.mark.parametrize(("kind", "requests"), [(Rejected, 1), (Denied, 1), (NotSent, 5)])
def test_a_failure_keeps_its_kind_and_reason_and_the_caller_may_go_on(make, service, kind, requests):
    book, hold = service.effect(), service.effect("hold")
    service.next("book", *[raises(kind("the service's words"))] * 9)
    with make([book, hold]).saga("trip") as s:
        with pytest.raises(kind, match=r"trip.*book.*the service's words") as caught:
            book("a")
        assert (caught.value.reason, caught.value.operation.state) == ("the service's words", "failed")
        with pytest.raises(kind):
            _ = caught.value.operation.value
        hold("h")
    assert (s.receipt.state, states(s.receipt)) == ("committed", ["failed", "confirmed"])
    assert s.receipt.operations[0].reason == "the service's words"
    assert (service.ledger, len(service.calls("book"))) == (["hold h"], requests)


def test_not_sent_is_tried_again_without_a_key_and_no_sooner_than_asked(make, service):
    book, times = service.effect(), []

    def busy(land):
        times.append(time.monotonic())
        raise NotSent("429", retry_after=0.1)

    service.next("book", busy, lambda land: times.append(time.monotonic()) or land())
    with make([book]).saga():
        book("a")
    assert service.ledger == ["book a"]
    assert times[1] - times[0] >= 0.09


def test_a_retry_after_beyond_the_wait_fails_and_is_never_sent_later(make, service):
    book = service.effect(wait=BRIEF)
    service.next("book", raises(NotSent("429", retry_after=3600)))
    coordinator = make([book])
    with coordinator.saga() as s, pytest.raises(NotSent):
        book("a")
    coordinator.recover()
    assert (states(s.receipt), len(service.requests)) == (["failed"], 1)


@pytest.mark.parametrize("kind", [Denied, NotSent])
def test_a_refused_attempt_says_nothing_of_an_earlier_one(make, service, kind):
    book = service.effect(idempotent=True, wait=0.2)
    service.next("book", lost_reply, *[raises(kind("token expired"))] * 1000)
    with pytest.raises(Unresolved), make([book]).saga() as s:
        book("a")
    assert (states(s.receipt), service.ledger, service.calls("unbook")) == (["unknown"], ["book a"], [])


def test_rejected_is_final_even_after_a_lost_attempt(make, service):
    book = service.effect(idempotent=True)
    service.next("book", raises(TimeoutError()), raises(Rejected("declined")))
    with pytest.raises(Rejected), make([book]).saga() as s:
        book("a")
    assert (s.receipt.state, states(s.receipt), service.ledger) == ("aborted", ["failed"], [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raises(KeyError("id")), "KeyError"),
        (raises(StopIteration()), "StopIteration"),
        (raises(InvalidCall("from a nested library")), "nested"),
        (replies({"seat": "1A"}), "declared shape"),
        (replies(None), "declared shape"),
    ],
)
def test_anything_else_is_unknown(make, service, run, fault, reason):
    book = service.effect(wait=BRIEF)
    service.next("book", fault)
    saga = make([book]).saga()
    with pytest.raises(Unresolved, match=reason) as caught:
        run(saga, lambda call: call(book, "a"))
    assert caught.value.operation.state == "unknown"
    assert (saga.receipt.state, len(service.requests)) == ("aborting", 1)


def test_ctrl_c_in_a_tool_reaches_the_caller_and_the_write_is_found_and_undone(make, service):
    book = service.effect(probe={})
    service.next("book", lambda land: land() and raises(KeyboardInterrupt())(land))
    with pytest.raises(KeyboardInterrupt), make([book]).saga() as s:
        book("a")
    assert (s.receipt.state, service.ledger) == ("aborted", ["book a", "unbook a"])


def test_a_caught_unresolved_blocks_the_commit_until_it_is_resolved(make, service):
    book, mail = service.effect(probe={}, wait=BRIEF), service.effect("mail", undo=False)
    service.next("book", late := Later(ConnectionError()))
    coordinator = make([book, mail])
    with pytest.raises(Unsettled), coordinator.saga("s"):
        mail("m")
        with pytest.raises(Unresolved):
            book("a")
    assert service.ledger == []
    late.land()
    assert settle(coordinator, "s").state == "committed"
    assert service.ledger == ["book a", "mail m"]


def test_a_staged_operation_has_no_value_yet(make, service):
    mail = service.effect("mail", undo=False)
    with make([mail]).saga():
        staged = mail("m")
        with pytest.raises(SagaError, match="staged"):
            _ = staged.value
    assert staged.value == "mail-1"


@pytest.mark.parametrize(
    ("args", "kwargs", "says"),
    [
        ((), {}, "item is missing"),
        ((1,), {}, "item: Input should be a valid string"),
        (("a", "b"), {}, "positional"),
        (("a",), {"item": "b"}, "given twice"),
        (("a",), {"seat": 1}, "no argument 'seat'"),
        (("a",), {"call": 1}, "no argument 'call'"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_sent(make, service, args, kwargs, says):
    book = service.effect()
    with make([book]).saga() as s, pytest.raises(InvalidCall, match=says):
        book(*args, **kwargs)
    assert service.requests == s.receipt.operations == []


@pytest.mark.parametrize("name", ["pay", "book"], ids=["unknown", "another of the same name"])
def test_an_unregistered_effect_is_refused(make, service, name):
    with make([service.effect("book")]).saga(), pytest.raises(InvalidCall, match="not registered"):
        service.effect(name)("a")
    assert service.requests == []


def test_outside_a_saga_nothing_is_sent(make, service):
    book = service.effect()
    with pytest.raises(NoSaga):
        book("before")
    with make([book]).saga() as s:
        pass
    with pytest.raises(NoSaga):
        book("after")
    with pytest.raises(NoSaga):
        s.call(book, "after")
    assert service.requests == []


def test_a_read_is_retried_freely_and_its_failure_blocks_nothing(make):
    tries = []

    @effect(read_only=True, retry=QUICK)
    def look(succeed_on: int) -> int:
        tries.append(succeed_on)
        if tries.count(succeed_on) < succeed_on:
            raise ConnectionError
        return succeed_on

    with make([look]).saga() as s:
        assert look(3).value == 3
        with pytest.raises(NotSent):
            look(99)
    assert (s.receipt.state, s.receipt.needs_attention, tries) == ("committed", False, [3] * 3 + [99] * 5)


@pytest.mark.parametrize(("attempts", "expected"), [(None, 25), (2, 2)])
def test_a_release_is_tried_25_times_unless_told_otherwise(make, service, attempts, expected):
    mail = service.effect("mail", undo=False, retry=Retry(attempts=attempts, backoff=0, max_backoff=0))
    service.next("mail", *[raises(NotSent("down"))] * 99)
    with pytest.raises(Aborted), make([mail]).saga():
        mail("m")
    assert [call.attempt for call in service.calls("mail")] == list(range(1, expected + 1))


def test_a_reason_holds_no_credential(make, service):
    book = service.effect(wait=BRIEF)
    service.next("book", raises(OSError("POST https://me:hunter2@shop.test/?api_key=hunter3 failed")))
    with pytest.raises(Unresolved, match=r"shop\.test") as caught, make([book]).saga() as s:
        book("a")
    assert "hunter" not in f"{caught.value} {s.receipt!r}"


def test_a_second_failure_after_a_rollback_undoes_nothing_again(make, service):
    book, pay = service.effect(), service.effect("pay")
    service.next("pay", raises(Rejected("declined")))
    coordinator = make([book, pay])
    with pytest.raises(Rejected), coordinator.saga("s"):
        book("a")
        pay("b")
    for another in (coordinator, make([book, pay])):
        with pytest.raises(Aborted), another.resume("s"):
            pay("b")
        assert another.abort("s").state == "aborted"
        another.recover()
    assert [verb for verb, _ in service.requests] == ["book", "pay", "unbook"]
