import time

import pytest

from saga import Aborted, Call, Denied, InvalidCall, NotSent, Rejected, Retry, Unresolved
from saga.effects.outcomes import Refusal
from tests.ready_made.keyed import KeyedStripe, as_json
from tests.ready_made.services import STRIPE_KEY, LossyProxy, Server, stripe_client
from tests.settling.world import recovered, until

QUICK = {"retry": Retry(attempts=3, backoff=0.005, max_backoff=0.05), "wait": 30, "settles_within": 0.1}
CREATE = "POST /v1/payment_intents "


def payments(url, **options):
    from saga.effects.stripe import Payments

    return Payments(stripe_client(url, max_network_retries=2), **QUICK | options)


class Local:
    """localstripe ignores keys, so the effects are told that it does, and only their probes can help."""

    def __init__(self, url, proxy):
        self.api, self.proxy, self.pay = stripe_client(url).v1, proxy, payments(proxy.url, idempotent=False)
        self.card = self.new_card("4242424242424242")

    def new_card(self, number):
        card = {"number": number, "exp_month": 12, "exp_year": 2099, "cvc": "123"}
        return self.api.payment_methods.create({"type": "card", "card": card}).id

    def intents(self):
        return [it for it in self.api.payment_intents.list({"limit": 100}).data if it.payment_method == self.card]

    def states(self):
        return [it.status for it in self.intents()]


@pytest.fixture
def local(localstripe_url, enter):
    return Local(localstripe_url, enter(LossyProxy(localstripe_url)))


@pytest.fixture
def keyed(enter, tmp_path):
    return enter(KeyedStripe(tmp_path))


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_probes_alone_authorize_capture_and_refund_once(make, local, journal, fault):
    for step in CREATE, "/capture", "POST /v1/refunds":
        getattr(local.proxy, fault)(step)
    coordinator = make(local.pay.effects)
    with coordinator.saga():
        paid = local.pay.authorize(900, "USD", local.card).value
        assert local.states() == ["requires_capture"]
    assert local.states() == ["succeeded"]
    with coordinator.saga():
        local.pay.refund(paid.id, 200)
        local.pay.refund(paid.id, 200)
        assert local.proxy.count("refunds") == 0
    assert [it.amount for it in local.api.refunds.list({"payment_intent": paid.id}).data] == [200, 200]
    assert local.proxy.count(CREATE) == local.proxy.count("/capture") == (1 if fault == "lose_reply" else 2)
    assert STRIPE_KEY.encode() not in journal() and b"_secret_" not in journal()


def test_an_abort_cancels_the_hold(make, local):
    local.proxy.lose_reply("/cancel")
    with pytest.raises(ZeroDivisionError), make(local.pay.effects).saga() as s:
        local.pay.authorize(900, "usd", local.card)
        raise ZeroDivisionError
    assert (s.receipt.state, local.states()) == ("aborted", ["canceled"])


@pytest.mark.parametrize(
    ("number", "lost"), [("4000000000000341", 0), ("4000000000000341", 1), ("4000002760003184", 0)]
)
def test_a_card_that_is_declined_or_wants_its_owner_is_rejected(make, local, number, lost):
    local.card = local.new_card(number)
    if lost:
        local.proxy.lose_reply(CREATE)
    with pytest.raises(Rejected), make(local.pay.effects).saga():
        local.pay.authorize(900, "usd", local.card)
    assert local.states() in (["requires_payment_method"], ["requires_action"])


def test_a_hold_can_be_captured_or_canceled_by_a_later_saga(make, local):
    pay = payments(local.proxy.url, capture_at_commit=False, idempotent=False)
    coordinator = make(pay.effects)
    with coordinator.saga():
        first, second = (pay.authorize(900, "usd", local.card).value.id for _ in range(2))
    assert local.states() == ["requires_capture"] * 2
    with coordinator.saga():
        assert pay.capture(first).preview.amount == 900
        pay.cancel(second)
    assert {it.id: it.status for it in local.intents()} == {first: "succeeded", second: "canceled"}
    for move in pay.capture, pay.cancel:
        with pytest.raises(Rejected, match="900 of 900 has been captured"), coordinator.saga():
            move(first)
    with pytest.raises(Rejected, match="holds no money"), coordinator.saga():
        pay.capture(second)


@pytest.mark.parametrize("kind", ["HTTPXClient", "AIOHTTPClient"])
def test_a_client_that_is_only_async_is_refused(make, keyed, kind):
    import stripe

    from saga.effects.stripe import Payments

    client = stripe_client(keyed.url, http_client=getattr(stripe, kind)())
    with pytest.raises(ValueError, match="allow_sync_methods"):
        Payments(client)
    pay = Payments(lambda call: client, **QUICK)
    with pytest.raises(Denied, match="allow_sync_methods"), make(pay.effects).saga():
        pay.authorize(900, "usd", "pm_1")


def test_the_key_alone_resolves_lost_replies_and_the_sdk_adds_nothing(make, enter, keyed):
    import stripe

    from saga.effects.stripe import Payments

    proxy = enter(LossyProxy(keyed.url))
    client = stripe_client(proxy.url, max_network_retries=2)
    stripe.enable_telemetry = True
    pay = Payments(lambda call: call.deps, **QUICK)
    assert not stripe.enable_telemetry
    for step in CREATE, "/capture":
        proxy.lose_reply(step)
    for _ in range(50):
        proxy.lose_request("GET")
    with make(pay.effects, deps=lambda: client).saga():
        held = pay.authorize(900, "usd", "pm_1")
    assert [it["status"] for it in keyed.intents] == ["succeeded"]
    assert [it.headers["Idempotency-Key"] for it in keyed.requests[:2]] == [held.key] * 2
    assert proxy.requests[1].method == "GET"  # our probe, where the SDK would have tried again
    assert not any("telemetry" in str(it.headers).lower() for it in proxy.requests)


def test_a_cached_500_is_settled_by_the_probe_and_never_by_a_new_key(make, keyed):
    pay, keyed.crash = payments(keyed.url), "after"
    with make(pay.effects).saga():
        pay.authorize(900, "usd", "pm_1")
    assert [(it["amount"], it["status"]) for it in keyed.intents] == [(900, "succeeded")]
    assert keyed.count(CREATE) == 1


def test_a_key_that_has_expired_is_not_sent_again(make, enter, keyed):
    proxy = enter(LossyProxy(keyed.url))
    pay = payments(proxy.url, idempotent=0.3, wait=0, settles_within=60)
    coordinator = make(pay.effects)
    for _ in range(300):
        keyed.add_intent(time.time() - 86400)
    proxy.lose_reply(CREATE)
    for _ in range(4):  # long enough for a re-send to be tried, were the key alive
        proxy.lose_request("GET")
    with coordinator.saga("s") as s:
        with pytest.raises(Unresolved):
            pay.authorize(900, "usd", "pm_1")
        s.suspend(60)
    time.sleep(0.3)
    keyed.forget_keys()
    for _ in range(150):
        keyed.add_intent(time.time())
    with coordinator.resume("s") as s:
        s.commit_later(60)
    recovered(coordinator, "s", "committed")
    assert [it["status"] for it in keyed.intents if it["amount"] == 900] == ["succeeded"]
    assert (proxy.count(CREATE), keyed.count("GET /v1/payment_intents?")) == (1, 2)


def test_the_probe_reads_no_further_back_than_the_first_attempt(make, enter, keyed):
    for _ in range(300):
        keyed.add_intent(time.time() - 86400)
    proxy = enter(LossyProxy(keyed.url))
    proxy.lose_request(CREATE)
    pay = payments(proxy.url)
    with make(pay.effects).saga():
        pay.authorize(900, "usd", "pm_1")
    assert keyed.count("GET") and not keyed.count("starting_after")


def test_a_hold_that_stripe_has_let_go_aborts_cleanly(make, keyed):
    pay = payments(keyed.url)
    with pytest.raises(Aborted) as caught, make(pay.effects).saga():
        pay.authorize(900, "usd", "pm_1")
        keyed.intents[0]["status"] = "canceled"
    assert not caught.value.receipt.needs_attention


@pytest.mark.parametrize(("ending", "state"), [("succeeded", "committed"), ("failed", "aborted")])
def test_a_pending_refund_is_followed_to_its_end(make, keyed, ending, state):
    pay, keyed.refund_status = payments(keyed.url), "pending"
    coordinator = make(pay.effects)
    with coordinator.saga("s") as s:
        pay.refund("pi_0", 100)
        s.commit_later(60)
    until(lambda: (coordinator.recover(), keyed.refunds)[1])
    assert coordinator.receipt("s").state == "committing"
    keyed.refunds[0]["status"] = ending
    recovered(coordinator, "s", state)
    assert len(keyed.refunds) == 1


@pytest.mark.parametrize(
    ("status", "kind", "headers", "expected"),
    [
        (400, "invalid_request_error", {}, Denied),
        (400, "invalid_request_error", {"Idempotent-Replayed": "true"}, Rejected),
        (400, "idempotency_error", {}, None),
        (401, "invalid_request_error", {}, Denied),
        (400, "invalid_request_error", {"Stripe-Should-Retry": "true"}, NotSent),
        (402, "card_error", {}, Rejected),
        (402, "card_error", {"stripe-should-retry": "true"}, NotSent),
        (402, "from_a_gateway", {}, Refusal),
        (408, "api_error", {}, None),
        (409, "invalid_request_error", {"Stripe-Should-Retry": "true"}, None),
        (424, "api_error", {}, None),
        (429, "rate_limit_error", {"Stripe-Should-Retry": "false"}, Denied),
        (429, "invalid_request_error", {"Stripe-Should-Retry": "true", "Idempotent-Replayed": "true"}, NotSent),
        (503, "api_error", {"Stripe-Should-Retry": "true"}, None),
        (409, "invalid_request_error", {}, None),
        (429, "rate_limit_error", {}, NotSent),
        (500, "api_error", {"Idempotent-Replayed": "true"}, None),
    ],
)
def test_the_classifier_serves_other_calls(enter, status, kind, headers, expected):
    server = enter(Server(lambda request: as_json(status, {"error": {"type": kind, "message": STRIPE_KEY}}, headers)))
    outcome = classified(server.url)
    assert type(outcome) is (expected or type(None))
    assert STRIPE_KEY not in str(outcome) and len(server.requests) == 1


def classified(url):
    import stripe

    from saga.effects.stripe import classify, request_options

    with pytest.raises(stripe.StripeError) as caught:
        stripe_client(url, max_network_retries=2).v1.customers.create({}, request_options(Call("k")))
    return classify(caught.value)


def test_only_a_connection_that_was_never_made_is_not_sent(enter, closed_port):
    assert type(classified(f"http://127.0.0.1:{closed_port}")) is NotSent
    assert classified(enter(Server(lambda request: None)).url) is None


def test_doubtful_amounts_and_ids_are_refused(make, keyed):
    pay = payments(keyed.url)
    with make(pay.effects).saga():
        for arguments in ("pi_1", 0), ("pi_1", 9.0), ("pi_1", True), ("pi_1/cancel", 1), ("", 1):
            with pytest.raises(InvalidCall):
                pay.refund(*arguments)
    assert keyed.requests == []
