"""Deliveries in orders that a server makes only rarely, played straight to the activities."""

import asyncio
from dataclasses import replace

import pytest

from saga import Call, Rejected, effect


@pytest.fixture
def deliver():
    from temporalio.testing import ActivityEnvironment

    from saga.temporal import _activities, _wire

    def deliver(coordinator, name, activity="1", attempt=1, **message):
        environment = ActivityEnvironment()
        environment.info = replace(environment.info, activity_id=activity, attempt=attempt)
        functions = dict(zip(("begin", "call", "decide", "work"), _activities.activities(coordinator), strict=True))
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


def test_the_relay_tells_each_due_saga_once_and_again_after_a_failure(post, monkeypatch):
    from saga.temporal import _relay

    class Temporal:
        """Our stand-in for the client."""

        down, started = True, []  # noqa: RUF012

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
