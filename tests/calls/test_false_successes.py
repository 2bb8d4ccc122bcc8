"""A tool says "done", and it is not. Under `verify` the reply is only a claim."""

import pytest

from saga import Aborted, Absent, Partial, Pending, Rejected, Unresolved, Unsettled, effect

from .service import BRIEF, replies, states

when = pytest.mark.parametrize("stageable", [False, True], ids=["at once", "staged"])


def plan_for(make, service, book):
    """Books, then tells the customer."""
    mail = service.effect("mail", undo=False, open_world=True)

    async def plan(call):
        await call(mail, await call(book, "a"))

    return make([book, mail]).saga(), plan


@when
def test_accepted_but_never_run(make, service, run, stageable):
    book = service.effect(verify=True, idempotent=True, stageable=stageable, wait=BRIEF)
    book.probe(settles_within=0)(lambda call: Pending())
    service.next("book", replies("ok"))
    saga, plan = plan_for(make, service, book)
    with pytest.raises(Unsettled if stageable else Unresolved):
        run(saga, plan)
    assert (states(saga.receipt)[0], service.ledger, len(service.requests)) == ("pending", [], 1)


@when
def test_written_but_not_yet_on_the_replica(make, service, run, stageable):
    book, reads = service.effect(verify=True, stageable=stageable), []

    @book.probe(settles_within=3600)
    def replica(call):
        reads.append((call.result, list(service.ledger)))
        return service.find(call) if len(reads) > 3 else Absent()

    saga, plan = plan_for(make, service, book)
    run(saga, plan)
    assert reads == [("book-1", ["book a"])] * 4
    assert (service.ledger, len(service.calls("book"))) == (["book a", "mail book-1"], 1)


@when
def test_dropped_silently_by_the_provider(make, service, run, stageable):
    book = service.effect(verify=True, idempotent=True, stageable=stageable, probe={"settles_within": 0.02})
    service.next("book", replies("ok"))
    saga, plan = plan_for(make, service, book)
    with pytest.raises(Aborted if stageable else Rejected, match="reported success"):
        run(saga, plan)
    assert (states(saga.receipt)[0], service.ledger, len(service.requests)) == ("failed", [], 1)


@when
def test_an_error_inside_a_200(make, service, run, stageable):
    book = service.effect(verify=True, stageable=stageable, probe={"settles_within": 0.02})
    service.next("book", replies('{"status": 200, "error": "card declined"}'))
    saga, plan = plan_for(make, service, book)
    with pytest.raises(Aborted if stageable else Rejected):
        run(saga, plan)
    assert (saga.receipt.state, states(saga.receipt)[0], service.ledger) == ("aborted", "failed", [])


@when
def test_half_of_a_compound_action(make, service, run, stageable):
    book = service.effect(verify=True, stageable=stageable)
    book.probe(lambda call: Partial("outbound only"))
    saga, plan = plan_for(make, service, book)
    with pytest.raises(Aborted if stageable else Unresolved):
        run(saga, plan)
    assert (saga.receipt.state, service.ledger) == ("aborted", ["book a", "unbook a"])
    assert service.calls("unbook")[0].result == "outbound only"


def test_with_no_bound_a_dropped_write_is_neither_confirmed_nor_failed(make, service):
    book = service.effect(verify=True, idempotent=True, probe={}, wait=BRIEF)
    service.next("book", replies("ok"))
    with pytest.raises(Unresolved), make([book]).saga() as s:
        book("a")
    assert s.receipt.operations[0].is_open and len(service.requests) == 1


@pytest.mark.parametrize("answer", [None, False, []], ids=repr)
def test_a_probes_answer_of_the_wrong_shape_confirms_nothing(make, service, answer):
    book = service.effect(verify=True, wait=BRIEF)
    book.probe(lambda call: answer)
    service.next("book", replies("ok"))
    with pytest.raises(Unresolved), make([book]).saga() as s:
        book("a")
    assert s.receipt.operations[0].is_open


@pytest.mark.parametrize("answer", [None, False], ids=repr)
def test_a_lookup_that_finds_nothing_does_not_confirm_a_tool_without_annotations(make, answer):
    @effect(verify=True, stageable=False, wait=BRIEF)
    def send(to):
        return {"id": "m-1"}

    send.probe(lambda call: answer)  # as `rows.get(call.key)` or `call.key in rows` would
    with pytest.raises(Unresolved), make([send]).saga() as s:
        send("a")
    assert s.receipt.operations[0].is_open


def test_without_verify_the_same_reply_is_believed(make, service):
    book = service.effect(probe={"settles_within": 0})
    service.next("book", replies("ok"))
    with make([book]).saga() as s:
        book("a")
    assert (states(s.receipt), service.ledger, service.lookups) == (["confirmed"], [], 0)
