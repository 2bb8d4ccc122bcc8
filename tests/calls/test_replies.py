"""What a saga does about a reply that is no success, and the one-line cures: `refuses`, `classify` and `probe_by`."""

import json
import sqlite3
from contextlib import suppress
from dataclasses import dataclass

import httpx
import pytest

from saga import Aborted, Absent, Call, Pending, Rejected, Retry, Unresolved, Unsettled, effect
from tests.settling.world import recovered, until

from .service import BRIEF, LONG, QUICK, ChangeOfPlan, as_async, lost_reply, lost_request, raises, replies, states


def answering(reply, **options):
    def pay(cents: int):
        if isinstance(reply, Exception):
            raise reply
        return reply

    stays_open = isinstance(reply, Pending | ConnectionError) or reply == "queued"
    return effect(pay, **{"wait": BRIEF if stays_open else LONG, "retry": QUICK, **options})


def then_mail(make, service, pay):
    """The saga's receipt, after a plan that pays and then tells the customer."""
    mail = service.effect("mail", undo=False, open_world=True)
    coordinator = make([pay, mail])
    with suppress(Aborted, Unsettled), coordinator.saga("s"):
        pay(900)
        mail("kim")
    return coordinator, coordinator.receipt("s")


@pytest.mark.parametrize(
    ("reply", "state", "cure"),
    [("Error: no funds", "unknown", "refuses="), (False, "unknown", "refuses="), ("queued", "pending", "probe_by")],
)
def test_a_bare_effect_does_not_commit_on_it_and_names_the_cure(make, service, reply, state, cure):
    coordinator, _ = then_mail(make, service, answering(reply))
    receipt = recovered(coordinator, "s", "flagged")
    assert (receipt.state, states(receipt), service.ledger) == ("committing", [state, "staged"], [])
    assert cure in receipt.operations[0].reason and str(reply) in receipt.operations[0].reason


def test_a_declared_pending_waits_for_its_webhook_without_a_flag(make, service):
    coordinator, _ = then_mail(make, service, answering(Pending()))
    coordinator.recover()
    assert not coordinator.receipt("s").needs_attention


def test_a_read_may_say_anything(make):
    check = answering("Error: no such user", read_only=True)
    with make([check]).saga():
        assert check(1).value == "Error: no such user"


def test_a_queued_reply_is_the_handle_for_the_probe(make, service):
    pay, answers = answering({"job_id": "j1", "status": "queued"}, wait=20), ["running", "running", "done"]
    pay.probe(lambda call: {"job_id": call.handle["job_id"], "status": answers.pop(0)})
    _, receipt = then_mail(make, service, pay)
    assert (receipt.operations[0].result, service.ledger) == ({"job_id": "j1", "status": "done"}, ["mail kim"])


@pytest.mark.parametrize("leg", ["compensate", "confirm"])
@pytest.mark.parametrize("refuses", [None, "Error:"])
def test_an_undo_or_a_confirm_that_says_it_failed_is_not_done(make, leg, refuses):
    book = answering("b1", stageable=False)
    getattr(book, leg)(refuses=refuses)(lambda call, result: "Error: too late")
    coordinator = make([book])
    with suppress(ChangeOfPlan, Aborted, Unsettled), coordinator.saga("s"):
        book(1)
        if leg == "compensate":
            raise ChangeOfPlan
    receipt = coordinator.receipt("s")
    assert receipt.state != "committed" and states(receipt) == ["confirmed"]
    assert f"is {'failed' if refuses else 'unknown'}" in receipt.operations[0].reason


class TestRefuses:
    @pytest.mark.parametrize(
        ("answer", "refuses", "text"),
        [
            ("Error: no funds", "Error:", "not done (Error: no funds)"),
            (ValueError("no funds"), (KeyError, ValueError), "not done (no funds)"),
            (RuntimeError("Error: no funds"), ["Nope", "Error:"], "not done (Error: no funds)"),
            ("no funds", lambda reply: reply.endswith("funds"), "not done (no funds)"),
            ("Error: total is 500", "Error:", "not done (Error: total is 500)"),
            ("Error: (psycopg.errors.UniqueViolation) Key (email)=(kim)", "Error:", "not done"),
            ({"code": 7}, lambda reply: reply["code"] == 7, "not done"),
        ],
    )
    def test_a_match_fails_the_call(self, make, service, answer, refuses, text):
        _, receipt = then_mail(make, service, answering(answer, refuses=refuses))
        assert (receipt.state, receipt.operations[0].text, service.ledger) == ("aborted", text, [])

    def test_a_success_passes_a_predicate_that_was_written_for_errors(self, make, service):
        pay = answering({"id": "p1"}, refuses=lambda error: error.response.status_code == 404)
        assert then_mail(make, service, pay)[1].state == "committed"

    def test_a_predicate_that_breaks_confirms_nothing(self, make, service):
        assert states(then_mail(make, service, answering("p1", refuses=lambda reply: 1 / 0))[1])[0] == "unknown"

    def test_a_read_is_not_retried(self, make, service):
        look = service.effect("look", undo=False, read_only=True, refuses=LookupError)
        service.next("look", raises(KeyError("no such order")))
        with make([look]).saga(), pytest.raises(Rejected, match="no such order"):
            look("a")
        assert len(service.requests) == 1

    def test_it_settles_nothing_while_an_earlier_attempt_is_open(self, make, service):
        book = service.effect(idempotent=True, refuses="Error:")
        service.next("book", lost_reply, *[replies("Error: already booked")] * 4)
        with make([book]).saga() as s:
            s.suspend(60)
            with pytest.raises(Unresolved):
                book("a")
        assert (states(s.receipt), service.ledger) == (["unknown"], ["book a"])

    def test_it_is_final_once_a_probe_has_closed_the_earlier_attempt(self, make, service):
        book = service.effect(refuses="Error:", probe={"settles_within": 0})
        service.next("book", lost_request, replies("Error: sold out"))
        with make([book]).saga(), pytest.raises(Rejected, match="sold out"):
            book("a")

    @pytest.mark.parametrize(
        ("answer", "refuses"),
        [
            (json.JSONDecodeError("Expecting value", "<html>", 0), ValueError),
            (ConnectionResetError(), Exception),
            (TimeoutError(), lambda error: True),
            ("Error: the request timed out", "Error:"),
            ("Error: Server disconnected without sending a response.", "Error:"),
            ("Error: Server error '502 Bad Gateway'", "Error:"),
            (httpx.HTTPStatusError("no", request=None, response=httpx.Response(500)), httpx.HTTPStatusError),
        ],
    )
    def test_a_broad_rule_does_not_cover_a_lost_reply(self, make, service, answer, refuses):
        assert states(then_mail(make, service, answering(answer, refuses=refuses))[1])[0] == "unknown"

    def test_nor_an_error_that_was_raised_over_one(self, make, service):
        error = ValueError("could not pay")
        error.__cause__ = TimeoutError()
        assert states(then_mail(make, service, answering(error, refuses=ValueError))[1])[0] == "unknown"

    def test_a_librarys_words_reach_the_model_and_not_the_user(self, make):
        @effect(refuses=sqlite3.Error, stageable=False)
        def refund(cents: int) -> None:
            sqlite3.connect(":memory:").execute("SELECT risk_note FROM refunds")

        with make([refund]).turn("chat") as turn:
            assert "no such table" in turn.invoke("refund", {"cents": 1}, "1").text
            assert turn.finish("Refunded.").text == "This did not go through:\n- refund: not done"

    @pytest.mark.parametrize("refuses", ["", 404, KeyboardInterrupt, ValueError("x"), lambda: 1, as_async(bool)])
    def test_a_rule_that_makes_no_sense_is_refused(self, refuses):
        with pytest.raises(TypeError, match="refuses takes"):
            answering(None, refuses=refuses)


class TestClassify:
    @pytest.mark.parametrize("reply", ["Error: 0 rows were stale", False, {"status": "queued"}])
    def test_returning_the_reply_means_done(self, make, service, reply):
        _, receipt = then_mail(make, service, answering(reply, classify=lambda reply: reply))
        assert (receipt.state, receipt.operations[0].result) == ("committed", reply)

    def test_a_falsy_verdict_leaves_the_result(self, make, service):
        pay = answering({"id": "p1", "errors": []}, classify=lambda it: it["errors"] and Rejected(it["errors"]))
        assert then_mail(make, service, pay)[1].operations[0].result == {"id": "p1", "errors": []}

    @pytest.mark.parametrize(
        ("reply", "classify"),
        [
            (False, lambda it: isinstance(it, str) and Rejected(it)),
            ({"error": "no"}, lambda it: it.get("error")),
            ("no", lambda it: "failed"),
        ],
    )
    def test_a_careless_verdict_does_not_pass_a_failure(self, make, service, reply, classify):
        assert states(then_mail(make, service, answering(reply, classify=classify))[1])[0] == "unknown"


class TestProbes:
    @staticmethod
    def lost(probe, wait=LONG):
        @effect(stageable=False, retry=QUICK, wait=wait)
        def ship(order: int) -> None:
            raise ConnectionError

        ship.probe(settles_within=0)(probe)
        return ship

    def test_an_optional_result_is_not_found(self, make, service):
        def find(call) -> dict | None: ...

        for probe in find, lambda call: None:
            coordinator = make([ship := self.lost(probe, BRIEF)])
            with pytest.raises(Unresolved), coordinator.saga() as s:
                ship(1)
            assert "return Absent()" in recovered(coordinator, s.id, "flagged").operations[0].reason

    def test_none_is_found_where_the_probe_says_not_found_another_way(self, make):
        def find(call) -> Absent | None: ...

        for probe in find, lambda call: None if call else Absent():
            ship = self.lost(probe)
            with make([ship]).saga() as s:
                ship(1)
            assert s.receipt.state == "committed"

    @pytest.mark.parametrize("found", [[], {"items": [], "total": 0}, "Error: 503", {"status": "failed"}], ids=str)
    def test_an_empty_or_failed_answer_confirms_nothing(self, make, service, found):
        pay = answering(
            ConnectionError(), retry=Retry(2, 0.001), classify=lambda it: Rejected(it) if it == "Error: 503" else None
        )
        pay.probe(settles_within=0)(lambda call: found)
        coordinator, _ = then_mail(make, service, pay)
        assert states(recovered(coordinator, "s", "flagged")) == ["unknown", "staged"]


class TestReports:
    @pytest.mark.parametrize(
        ("body", "options", "state"),
        [
            ({"status": "processing"}, {}, "pending"),
            ({"status": "failed"}, {}, "unknown"),
            ({"status": "failed"}, {"refuses": lambda body: body["status"] == "failed"}, "failed"),
            ({"status": "paid"}, {}, "confirmed"),
        ],
    )
    def test_a_webhooks_body_is_read_as_a_reply(self, make, service, body, options, state):
        coordinator, receipt = then_mail(make, service, answering(Pending(), **options))
        coordinator.report(receipt.operations[0].key, body)
        coordinator.recover()
        receipt = coordinator.receipt("s")
        assert (states(receipt)[0], receipt.needs_attention) == (state, state == "unknown")
        assert service.ledger == ["mail kim"] * (state == "confirmed")

    def test_a_failure_after_the_commit_puts_the_call_in_doubt(self, make, service):
        coordinator, receipt = then_mail(make, service, answering("p1"))
        coordinator.report(receipt.operations[0].key, {"error": "returned by the bank"})
        receipt = coordinator.receipt("s")
        assert receipt.needs_attention and "not known" in receipt.operations[0].text

    def test_a_persons_verdict_stands(self, make, service):
        coordinator, receipt = then_mail(make, service, answering(False))
        coordinator.resolve(receipt.operations[0].key, False, by="ops")
        assert recovered(coordinator, "s", "committed").operations[0].result is False


@dataclass
class Order:
    id: str
    status: str


class TestProbeBy:
    @staticmethod
    def cancelling(service, returns=str, read=None, **options):
        def cancel(call: Call, order_id: str, why: str = ""):
            service.write("cancel", call, order_id)
            return "Cancelled." if returns is str else Order(order_id, "cancelled")

        def get_order(order_id: str, expand: bool = False) -> Order:
            return Order(order_id, "cancelled" if f"cancel {order_id}" in service.ledger else "open")

        cancel.__annotations__["return"] = returns
        declared = effect(cancel, **{"retry": QUICK, "stageable": False, **options})
        read = read(get_order) if read else effect(get_order, read_only=True)
        declared.probe_by(read, done=lambda order, call: order.status == "cancelled", settles_within=0)
        return declared

    @pytest.mark.parametrize("fault", [lost_reply, lost_request])
    @pytest.mark.parametrize("is_async", [False, True])
    def test_it_lands_once(self, make, service, run, fault, is_async):
        def awaited(get_order):
            async def read(order_id):
                return get_order(order_id)

            return read

        cancel = self.cancelling(service, read=awaited if is_async else None)
        service.next("cancel", fault)
        run(saga := make([cancel]).saga(), lambda call: call(cancel, "7"))
        assert (saga.receipt.state, service.ledger) == ("committed", ["cancel 7"])

    def test_a_record_of_the_same_type_stands_in_for_the_reply(self, make, service):
        cancel = self.cancelling(service, returns=Order)
        service.next("cancel", lost_reply)
        with make([cancel]).saga():
            assert cancel("7").value == Order("7", "cancelled")

    def test_under_verify_the_tools_own_reply_is_kept(self, make, service):
        cancel = self.cancelling(service, verify=True)
        with make([cancel]).saga():
            assert cancel("7").value == "Cancelled."

    @pytest.mark.parametrize("needs_result", [False, True])
    def test_an_undo_runs_only_if_it_can_do_without_the_lost_reply(self, make, service, needs_result):
        cancel = self.cancelling(service)
        cancel.compensate(
            lambda call, result: service.write("reopen", call, f"{result}" if needs_result else call.args["order_id"])
        )
        service.next("cancel", lost_reply)
        with pytest.raises(ChangeOfPlan), make([cancel]).saga() as s:
            cancel("7")
            raise ChangeOfPlan
        assert (service.ledger[1:], s.receipt.needs_attention) == ([] if needs_result else ["reopen 7"], needs_result)

    @pytest.mark.parametrize("trouble", ["Error: unavailable", Rejected("no access"), "forgets"], ids=str)
    def test_a_read_or_a_condition_that_fails_shows_nothing(self, make, service, trouble):
        def read(item):
            if isinstance(trouble, Exception):
                raise trouble
            return trouble

        def done(text, call):
            return None if text == "forgets" else "booked" in text

        book = service.effect(stageable=False, undo=False, wait=BRIEF)
        book.probe_by(read, done=done, settles_within=0)
        service.next("book", lost_reply)
        coordinator = make([book])
        with coordinator.saga("s") as s:
            s.suspend(60)
            with pytest.raises(Unresolved):
                book("a")
        until(lambda: coordinator.receipt("s").needs_attention, step=coordinator.recover)
        assert (states(coordinator.receipt("s")), service.ledger) == (["unknown"], ["book a"])

    def test_what_cannot_work_is_refused_when_it_is_attached(self, service):
        with pytest.raises(TypeError, match="needs 'id', and the write has only item"):
            service.effect().probe_by(lambda id: id, done=lambda value, call: True)
        with pytest.raises(TypeError, match="declare look read_only"):
            service.effect().probe_by(service.effect("look"), done=lambda value, call: True)
        with pytest.raises(TypeError, match="done is a plain function"):
            service.effect().probe_by(lambda item: item, done=lambda value: True)


def test_a_result_that_lacks_what_writes_names_is_neither_kept_nor_undone(make):
    undone = []
    create = answering({"number": 7}, writes="doc:{result.id}")
    create.compensate(lambda call, result: undone.append(result))
    with pytest.raises(Unresolved, match="writes="), make([create]).saga() as s:
        create(1)
    assert (s.receipt.needs_attention, undone) == (True, [])
