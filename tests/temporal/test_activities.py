"""Deliveries in orders that a server makes only rarely, played straight to the activities."""

import asyncio
import time
from dataclasses import replace

import pytest

from saga import Call, Pending, Rejected, SagaError, effect


@pytest.fixture
def deliver():
    from temporalio.testing import ActivityEnvironment

    from saga.temporal import _activities, _wire

    def deliver(coordinator, name, activity="1", attempt=1, **message):
        environment = ActivityEnvironment()
        environment.info = replace(environment.info, activity_id=activity, attempt=attempt)
        names = ("begin", "call", "decide", "work", "wait", "earlier", "watch")
        functions = dict(zip(names, _activities.activities(coordinator), strict=True))
        saga = {"id": "s", "options": {"scope": None, "resume_within": 1e9}, "doubts": []}
        return _wire.unpack(asyncio.run(environment.run(functions[name], _wire.pack(saga | message))))

    return deliver


@pytest.fixture
def post(make):
    """Each send raises the next of `errors`, if there is one."""

    @effect(stageable=False, wait=0)
    def post(call: Call) -> str:
        post.keys.append(call.key)
        if post.errors:
            raise post.errors.pop()
        return "ok"

    post.keys, post.errors, post.coordinator = [], [], make([post])
    return post


def calls(*numbers):
    return [{"effect": "post", "args": {}, "patient": True, "number": number} for number in numbers]


@pytest.mark.parametrize("error", [None, Rejected("no"), TimeoutError()], ids=["confirmed", "failed", "unknown"])
def test_a_repeat_reaches_its_operation_and_a_twin_does_not(deliver, post, error):
    post.errors += [error] if error else []
    (first,) = deliver(post.coordinator, "call", calls=calls(0))["answers"]
    again, twin = deliver(post.coordinator, "call", attempt=2, calls=calls(0, 1))["answers"]
    assert again == first and post.keys.count(first["operation"]["entry"]["key"]) == 1
    if isinstance(error, TimeoutError):
        assert not twin["own"] and "comes after it, and was not sent" in twin["error"]["message"]
    else:
        assert post.keys[1:] == [twin["operation"]["entry"]["key"]] != post.keys[:1]


def test_an_attempt_that_was_replaced_sends_nothing(deliver, post):
    deliver(post.coordinator, "call", attempt=2, calls=calls(0))
    with pytest.raises(Exception, match="a later attempt has replaced this one"):
        deliver(post.coordinator, "call", attempt=1, calls=calls(0, 1))
    assert len(post.keys) == 1


def test_a_call_that_arrives_after_the_guards_abort_sends_nothing(deliver, post):
    deliver(post.coordinator, "decide", abort="terminated", within=0)
    assert deliver(post.coordinator, "call", calls=calls(0))["error"]["type"] == "Aborted"
    assert not post.keys


@pytest.mark.parametrize(("heard", "state"), [(True, "committed"), (False, "aborted")])
def test_a_failure_that_the_workflow_never_heard_of_spoils_the_commit(deliver, post, heard, state):
    post.errors.append(Rejected("no"))
    deliver(post.coordinator, "call", calls=calls(0))
    reply = deliver(post.coordinator, "decide", count=1, within=None, doubts=[] if heard else post.keys)
    assert reply["receipt"]["state"] == state


@pytest.fixture
def payer(make):
    @effect(approval=True, wait=0)
    def pay(to: str) -> None:
        pay.paid.append(to)

    @effect(stageable=False, wait=0)
    def book() -> str | Pending:
        return Pending()

    pay.paid, pay.coordinator = [], make([pay, book])
    return pay


def _pay(number):
    return {"effect": "pay", "args": {"to": str(number)}, "patient": True, "number": number}


def test_a_commit_is_held_for_an_approval_that_has_lapsed(deliver, payer):
    coordinator, commit = payer.coordinator, {"count": 2, "within": None, "waits": True}
    deliver(coordinator, "call", calls=[_pay(0), _pay(1)])
    first, second = coordinator.approvals()
    coordinator.approve(first.key, by="ada", expires_in=0.001)
    coordinator.approve(second.key, by="ada")
    while not coordinator.approvals():
        time.sleep(0.001)
    deliver(coordinator, "wait")
    assert deliver(coordinator, "decide", **commit)["held"]
    with pytest.raises(Exception, match="is open"):
        deliver(coordinator, "wait")
    coordinator.approve(first.key, by="ada")
    coordinator.recover()
    assert not payer.paid  # only the workflow can ask for the commit
    assert deliver(coordinator, "decide", **commit)["receipt"]["state"] == "committed" and len(payer.paid) == 2


def test_a_commit_is_asked_for_only_as_long_as_its_approval_lasts(deliver, payer):
    coordinator, pending = payer.coordinator, {"effect": "book", "args": {}, "patient": False, "number": 1}
    deliver(coordinator, "call", calls=[_pay(0), pending])
    coordinator.approve(coordinator.approvals()[0].key, by="ada", expires_in=600)
    assert not deliver(coordinator, "decide", count=2, within=None, waits=True)["held"]
    events = {event["e"]: event for event in coordinator._runtime.store.load("s").events}
    assert events["commit_requested"]["deadline"] <= events["approved"]["until"]


def test_a_saga_that_is_open_outside_temporal_is_not_taken_over(deliver, post):
    with post.coordinator.saga("s") as s:
        post()
        s.suspend(3600)
    assert deliver(post.coordinator, "begin")["error"]["type"] == "Conflict"
    assert post.coordinator.commit("s").state == "committed"


def test_our_messages_are_encrypted_inside_the_applications_own_codec():
    from cryptography.fernet import Fernet
    from temporalio.api.common.v1 import Payload
    from temporalio.converter import DataConverter, PayloadCodec

    from saga.temporal import _sealing, _wire

    class Reversing(PayloadCodec):
        async def encode(self, payloads):
            return [Payload(metadata=it.metadata, data=it.data[::-1]) for it in payloads]

        decode = encode

    theirs, message = DataConverter(payload_codec=Reversing()), _wire.pack({"card": "4242 4242"})
    ours, other = (_sealing.sealed(Fernet(Fernet.generate_key()), theirs) for _ in range(2))
    payloads = asyncio.run(ours.encode([message, "theirs"]))
    assert asyncio.run(ours.decode(payloads)) == [message, "theirs"]
    sealed, plain = asyncio.run(theirs.decode(payloads))
    assert plain == "theirs" and b"4242 4242" not in sealed
    with pytest.raises(SagaError, match="this worker has no codec"):
        _wire.unpack(sealed)
    with pytest.raises(SagaError, match=r"InvalidToken.*the same keys"):
        asyncio.run(other.decode(payloads))


def test_the_relay_tells_each_due_saga_once_and_again_after_a_failure(post, monkeypatch):
    from saga.temporal import _relay

    class Temporal:
        """Our stand-in for the client."""

        down, started = True, []

        async def start_workflow(self, *_, static_summary, **options):
            if self.down:
                raise ConnectionError
            self.started.append(static_summary)

    due = list("abcde")
    for id in (*due, "not due"):
        with post.coordinator.saga(id) as s:
            s.suspend(3600)
    store = post.coordinator._runtime.store
    for id in due:
        store.post(store.load(id).uid, [])  # mail makes it due
    monkeypatch.setattr(_relay, "PAGE", 2)
    relay = _relay.Relay(post.coordinator._runtime, temporal := Temporal(), "saga")
    with pytest.raises(ConnectionError):
        asyncio.run(relay.sweep())
    temporal.down = False
    for _ in range(3):
        asyncio.run(relay.sweep())
    assert sorted(temporal.started) == due
