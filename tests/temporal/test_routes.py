"""Routes, as any coordinator honours them. No Temporal server is needed."""

import pytest

from saga import Call, Coordinator, InvalidCall, Unsettled, effect


@pytest.fixture
def shop(make):
    class Shop:
        def __init__(self):
            self.sent, self.deps_built = [], []

            @effect(idempotent=True)
            def charge(call: Call) -> None:
                self.sent.append(("charge", call.deps))

            @charge.compensate(idempotent=True)
            def refund(call: Call, result: None) -> None:
                self.sent.append(("refund", call.deps))

            @effect(idempotent=True)
            def pay_out(call: Call) -> None:
                self.sent.append(("pay_out", call.deps))

            @effect(open_world=True)
            def email(call: Call) -> None:
                self.sent.append(("email", call.deps))

            self.charge, self.pay_out, self.email = charge, pay_out, email

        def process(self, queue=None, **options):
            def deps():
                self.deps_built.append(queue)
                return queue

            routes = {"payments": [self.charge, self.pay_out]}
            coordinator = make([self.charge, self.pay_out, self.email], routes=routes, deps=deps, **options)
            if queue:
                coordinator._runtime.queues = frozenset([queue])
            return coordinator

    return Shop()


def test_each_release_is_left_to_its_queue_and_nobody_else_claims_it(shop):
    web, payments = shop.process(), shop.process("payments")
    with pytest.raises(Unsettled), web.saga("s"):
        shop.pay_out()
        shop.email()
    assert (web.recover(), shop.sent, shop.deps_built) == (0, [], [])
    assert not web.receipt("s").needs_attention
    assert (payments.recover(), payments.recover(), shop.sent) == (1, 0, [("pay_out", "payments")])
    assert (web.recover(), shop.sent[1:]) == (1, [("email", None)])
    assert web.receipt("s").state == "committed"


def test_a_background_worker_leaves_a_routed_undo_alone(shop):
    payments, web = shop.process("payments"), shop.process(background=True)
    with payments.saga("s") as s:
        shop.charge()
        s.suspend(0)
    assert web.abort("s").state == "aborting"
    web.close()
    assert shop.sent == [("charge", "payments")]
    payments.recover()
    assert shop.sent[1:] == [("refund", "payments")]


def test_a_call_that_would_run_here_is_refused(shop):
    with shop.process().saga() as s, pytest.raises(InvalidCall, match="routed to the task queue 'payments'"):
        shop.charge()
    assert (s.receipt.operations, shop.sent, shop.deps_built) == ([], [], [])


@effect
def pay() -> None: ...


@effect(transactional=True)
def debit(call: Call) -> None: ...


@pytest.mark.parametrize(
    ("routes", "words"),
    [
        ([pay], "maps a task queue"),
        ({pay: "payments"}, "not a task queue's name"),
        ({"a": [pay], "b": pay}, "both 'a' and 'b'"),
        ({"a": ["refund"]}, "refund is not registered"),
        ({"a": [debit]}, "transactional"),
    ],
)
def test_routes_that_cannot_be_followed_are_refused(routes, words, tmp_path):
    with pytest.raises((TypeError, ValueError), match=words):
        Coordinator(f"sqlite:///{tmp_path}/saga.db", [pay, debit], routes=routes, background=False)
