"""What others do to a payment, and what Stripe does late. The stand-in is ours, and the clock is virtual."""

import pytest

from tests.ready_made.keyed import KeyedStripe, as_json
from tests.ready_made.services import LossyProxy, stripe_client
from tests.ready_made.virtual import FEW_POLLS, HOUR, Run

CREATE = "POST /v1/payment_intents "


class Account:
    def __init__(self, enter, folder):
        self.enter, self.stripe = enter, enter(KeyedStripe(folder))
        self.proxy = enter(LossyProxy(self.stripe.url))

    def run(self, **options):
        from saga.effects.stripe import Payments

        self.pay = Payments(stripe_client(self.proxy.url), wait=0, retry=FEW_POLLS, **options)
        run = Run(self.enter, self.pay.effects)
        self.stripe.now = run.coordinator.clock
        return run

    def authorize(self):
        self.pay.authorize(900, "usd", "pm_1")

    def earlier_hold(self):
        return self.stripe.add_intent(self.stripe.now(), amount=900)["id"]

    def holds(self):
        return [(it["status"], it["amount_received"]) for it in self.stripe.intents if it["amount"] == 900]


@pytest.fixture
def account(enter, tmp_path):
    return Account(enter, tmp_path)


def error(status, headers=()):
    return as_json(status, {"error": {"type": "invalid_request_error", "message": "No"}}, headers)


@pytest.mark.parametrize("lost", [None, "/capture", "GET"])
@pytest.mark.parametrize("effect", ["authorize", "capture"])
def test_a_partial_capture_by_someone_else_is_neither_the_whole_nor_nothing(account, effect, lost):
    run = account.run()

    def plan():
        account.authorize() if effect == "authorize" else account.pay.capture(account.earlier_hold())
        account.stripe.capture(400)
        if lost:
            account.proxy.lose_reply(lost)

    assert run.commit(plan).after(60)[:2] == ("committing", True)
    if effect == "capture":
        assert (run.receipt.operations[0].state, run.receipt.operations[0].result["amount"]) == ("partial", 400)


@pytest.mark.parametrize(("amount", "final"), [(900, True), (400, False)])
def test_a_capture_by_someone_else_that_adds_up_commits(account, amount, final):
    run = account.run().commit(lambda: (account.authorize(), account.stripe.capture(amount, final=final)))
    assert (run.after(60), account.holds()) == (("committed", False, "confirmed"), [("succeeded", 900)])


@pytest.mark.parametrize("final", [True, False])
def test_an_abort_does_not_pass_over_money_that_was_taken(account, final):
    run = account.run().abort(lambda: (account.authorize(), account.stripe.capture(400, final=final)))
    assert run.after(60)[:2] == ("aborting", True)
    assert not final or "400 of 900 has been captured" in run.receipt.operations[0].reason


@pytest.mark.parametrize("status", ["succeeded", "canceled"])
def test_a_lost_hold_that_is_found_partly_captured_is_partial(account, status):
    run = account.run(capture_at_commit=False)
    account.proxy.lose_reply(CREATE)
    account.proxy.lose_request("GET")
    account.proxy.lose_request(CREATE)
    run.commit(account.authorize)
    account.stripe.capture(400)
    account.stripe.intents[0]["status"] = status
    assert run.after(60) == ("aborting", True, "partial")


@pytest.mark.parametrize(("amount", "state"), [(100, "confirmed"), (60, "partial"), (140, "pending")])
def test_a_refund_is_measured_against_what_was_asked(account, amount, state):
    run, account.stripe.refund_status = account.run(), "requires_action"
    assert run.commit(lambda: account.pay.refund("pi_0", 100)).after(20)[2] == "pending"
    account.stripe.refunds[0].update(status="succeeded", amount=amount)
    assert run.after(HOUR) == (("committed", False, state) if amount == 100 else ("committing", True, state))


@pytest.mark.parametrize("options", [{}, {"settles_within": 60}])
@pytest.mark.parametrize("reply_is_lost", [False, True])
def test_a_500_is_never_written_off_and_its_hold_is_canceled_when_it_appears(account, options, reply_is_lost):
    run, account.stripe.crash = account.run(**options), "before"
    if reply_is_lost:
        account.proxy.lose_reply(CREATE)
    assert run.abort(account.authorize).down_for(2 * HOUR).after(HOUR) == ("aborting", True, "unknown")
    assert "Ask the service" in run.receipt.operations[0].reason
    assert run.down_for(72 * HOUR).after(HOUR) == ("aborting", True, "unknown")
    assert account.stripe.count(CREATE) == 1 + reply_is_lost
    account.stripe.roll_forward()
    assert (run.after(2 * HOUR), account.holds()) == (("aborted", False, "compensated"), [("canceled", 0)])


def test_a_declared_bound_waits_for_a_resend_that_can_still_show_a_lost_500(account):
    run, account.stripe.crash = account.run(settles_within=60), "before"
    account.proxy.lose_reply(CREATE)
    account.proxy.answer(CREATE, error(429, {"Retry-After": "600"}))
    assert run.abort(account.authorize).after(HOUR) == ("aborting", True, "unknown")
    assert account.stripe.count(CREATE) == 2


@pytest.mark.parametrize("leg", ["confirm", "undo", "capture", "cancel", "refund"])
def test_a_500_on_any_other_call_goes_to_a_person_until_it_appears(account, leg):
    run = account.run(settles_within=60)

    def plan():
        if leg in ("confirm", "undo"):
            account.authorize()
        else:
            getattr(account.pay, leg)(account.earlier_hold(), *[100] * (leg == "refund"))
        account.stripe.crash = "before"

    (run.abort if leg == "undo" else run.commit)(plan)
    assert run.after(HOUR)[:2] == ("aborting" if leg == "undo" else "committing", True)
    account.stripe.roll_forward()
    assert run.after(2 * HOUR)[:2] == ("aborted" if leg == "undo" else "committed", False)


def test_a_lost_request_is_settled_by_its_key_after_an_outage(account):
    run = account.run()
    for _ in range(7):  # more than its attempts
        account.proxy.lose_request(CREATE)
    assert run.commit(account.authorize).after(3 * HOUR) == ("committed", False, "confirmed")
    assert account.holds() == [("succeeded", 900)]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ("aborting", True)), ({"settles_within": 60}, ("aborted", False))]
)
def test_once_its_key_has_expired_only_a_declared_bound_writes_off_a_lost_reply(account, options, expected):
    run = account.run(**options)
    account.proxy.lose_request(CREATE)
    assert run.abort(account.authorize).down_for(25 * HOUR).after(HOUR)[:2] == expected
    assert account.stripe.count(CREATE) == 0


def test_a_lost_cancel_is_sent_again_however_late(account):
    run = account.run()
    account.proxy.lose_request("/cancel")
    assert run.abort(account.authorize).down_for(25 * HOUR).after(60) == ("aborted", False, "compensated")
    assert account.holds() == [("canceled", 0)]


@pytest.mark.parametrize("read", [None, error(500, {"Stripe-Should-Retry": "false"})])
def test_a_refusal_that_asks_for_a_retry_gets_one(account, read):
    run = account.run()
    account.proxy.answer("/cancel", error(400, {"Stripe-Should-Retry": "true"}))
    if read:
        account.proxy.answer("GET", read)
    assert (run.abort(account.authorize).after(60)[:2], account.holds()) == (("aborted", False), [("canceled", 0)])


@pytest.mark.parametrize(("skew", "down"), [(-20 * HOUR, 0), (20 * HOUR, 0), (0, 30 * HOUR)])
def test_the_probe_finds_a_payment_by_stripes_clock(account, skew, down):
    run = account.run(idempotent=False, settles_within=60)
    account.stripe.now = lambda: run.coordinator.clock() + skew
    for _ in range(200):
        account.stripe.add_intent(account.stripe.now() - HOUR)
    account.proxy.lose_reply(CREATE)
    account.proxy.lose_request("GET")
    run.abort(account.authorize)
    for _ in range(120):
        account.stripe.add_intent(account.stripe.now())
    assert run.down_for(down).after(HOUR) == ("aborted", False, "compensated")
    assert account.holds() == [("canceled", 0)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"status": "requires_action", "next_action": {"type": "use_stripe_sdk"}}, "failed"),
        ({"status": "requires_action", "next_action": {"type": "blik_authorize"}}, "pending"),
        ({"status": "requires_payment_method", "last_payment_error": {"message": "Declined"}}, "failed"),
        ({"status": "requires_confirmation"}, "unknown"),
        ({"status": "processing"}, "pending"),
        ({"status": "canceled"}, "failed"),
        ({"amount_capturable": 500}, "compensated"),
    ],
)
def test_each_state_in_which_a_lost_hold_can_be_found(account, changes, expected):
    run = account.run(idempotent=False, settles_within=5)
    account.proxy.lose_reply(CREATE)
    account.proxy.lose_request("GET")
    run.commit(account.authorize)
    account.stripe.intents[0].update(changes)
    assert (run.after(60)[2], account.stripe.count(CREATE)) == (expected, 1)


def test_a_capture_that_fails_after_processing_is_rejected(account):
    run = account.run()

    def plan():
        account.pay.capture(account.earlier_hold())
        account.stripe.intents[0]["status"] = "processing"

    assert run.commit(plan).after(20) == ("committing", False, "pending")
    account.stripe.intents[0].update(status="requires_payment_method", last_payment_error={"message": "Declined"})
    assert run.after(60) == ("aborted", False, "failed")
