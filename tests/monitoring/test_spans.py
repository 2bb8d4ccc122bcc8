import asyncio
import logging
import subprocess
import sys
from contextlib import suppress

import pytest
from sqlalchemy import create_engine

from saga import Call, Coordinator, Rejected, Unresolved, effect
from saga.stores.urls import parse

from .watching import Watcher


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'saga.db'}"  # nothing here depends on the store


def parent(span):
    return span.parent and span.parent.span_id


def test_a_saga_is_a_span_with_a_child_for_each_outside_call(make, bank, watcher):
    coordinator = make(bank.effects, telemetry=watcher.telemetry)
    with watcher.tracer.start_as_current_span("request"), suppress(Rejected), coordinator.saga("order"):
        paid = bank.charge(5)
        bank.book(True)
        bank.charge(-1)
    (request,), (saga,) = watcher.spans("request"), watcher.spans("saga")
    assert parent(saga) == request.context.span_id
    assert dict(saga.attributes) == {"saga.id": "order", "saga.state": "aborted", "saga.needs_attention": False}
    calls = [it for it in watcher.spans() if parent(it) == saga.context.span_id]
    assert [(it.name, it.attributes["saga.call.state"], it.status.is_ok) for it in calls] == [
        ("charge", "confirmed", True),
        ("book", "pending", True),
        ("probe book", "confirmed", True),
        ("charge", "failed", False),
        ("undo charge", "confirmed", True),
    ]
    assert (calls[0].attributes["saga.key"], calls[0].attributes["saga.attempt"]) == (paid.key, 1)
    assert calls[3].attributes["error.type"] == "Rejected"
    assert all(saga.start_time <= it.start_time <= it.end_time <= saga.end_time for it in calls)


@pytest.mark.parametrize("caller", ["sync", "async"])
def test_a_tools_own_spans_are_children_of_its_call_wherever_it_runs(make, watcher, caller, caplog):
    def request():
        watcher.tracer.start_span("POST").end()

    async def awaited() -> None:
        await asyncio.sleep(0)
        request()

    effects = [
        effect(name="inline", stageable=False)(lambda: request()),
        effect(name="threaded", stageable=False, timeout=60)(lambda: request()),
        effect(name="in_transaction", stageable=False, transactional=True)(lambda: request()),
        effect(name="awaited", stageable=False)(awaited),
        staged := effect(name="staged")(lambda: request()),
    ]
    staged.preview(lambda call: request())
    coordinator = make(effects, telemetry=watcher.telemetry)

    async def plan():
        async with coordinator.saga() as s:
            for it in effects:
                await s.acall(it)

    if caller == "async":
        asyncio.run(plan())
    else:
        with coordinator.saga() as s:
            for it in effects:
                s.call(it)
    calls = {it.context.span_id: it for it in watcher.spans()}
    parents = [calls[parent(it)] for it in watcher.spans("POST")]
    assert [it.name for it in parents] == [
        "inline",
        "threaded",
        "in_transaction",
        "awaited",
        "preview staged",
        "staged",
    ]
    assert parents[2].attributes["saga.call.state"] == "confirmed"
    assert parent(watcher.tracer.start_span("afterwards")) is None
    assert not caplog.records


def test_a_worker_goes_on_in_the_trace_that_began_the_saga(make, url, bank, watcher):
    coordinator, elsewhere = make(bank.effects, telemetry=watcher.telemetry), Watcher()
    with coordinator.saga("later") as s:
        bank.mail()
        s.commit_later(3600)
    engine = create_engine(parse(url))
    with engine.begin() as connection:
        coordinator.enqueue(connection, bank.mail)
    engine.dispose()
    assert make(bank.effects, telemetry=elsewhere.telemetry).recover() == 2
    began = {it.context.trace_id: it.context.span_id for it in watcher.spans("saga")}
    assert len(began) == 2
    assert {it.context.trace_id: parent(it) for it in elsewhere.spans("saga")} == began
    assert {it.context.trace_id for it in elsewhere.spans("mail")} == set(began)


def test_a_cancelled_call_ends_its_span_and_is_still_undone(make, watcher):
    undone = []

    @effect(idempotent=True)
    async def hang(call: Call) -> None:
        if call.attempt == 1:
            task.cancel()
            await asyncio.Event().wait()

    hang.compensate(lambda call, result: undone.append(call.key))
    coordinator = make([hang], telemetry=watcher.telemetry)

    async def plan():
        nonlocal task
        task = asyncio.current_task()
        async with coordinator.saga():
            await hang()

    task = None
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(plan())
    assert len(undone) == 1
    assert [it.attributes.get("error.type") for it in watcher.spans("hang")] == ["CancelledError", None]


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_a_broken_processor_does_not_touch_the_saga(make, bank, watcher, hook):
    from opentelemetry.sdk.trace import SpanProcessor

    def broken(*args, **kwargs):
        raise RuntimeError("broken")

    watcher.traces.add_span_processor(type("Broken", (SpanProcessor,), {hook: broken})())
    coordinator = make(bank.effects, telemetry=watcher.telemetry)
    with coordinator.saga("order"):
        keys = [bank.charge(5).key, bank.mail().key]
    assert bank.sent == keys
    assert make().receipt("order").state == "committed"
    assert watcher.value("saga_settled_total") == 1


def test_without_telemetry_opentelemetry_is_not_even_imported(tmp_path):
    script = """if True:
        import sys, saga, saga._cli
        touch = saga.effect(name="touch")(lambda: None)
        with saga.Coordinator(effects=[touch]) as coordinator, coordinator.saga() as s:
            touch()
        print(s.receipt.state, [name for name in sys.modules if "opentelemetry" in name or name == "saga.otel"])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "committed []\n", done.stderr


def test_anything_else_as_telemetry_is_refused():
    with pytest.raises(TypeError, match=r"saga\.otel\.OpenTelemetry"):
        Coordinator(telemetry=True)


def test_the_log_says_what_needs_a_person_with_fields_to_filter_on(make, bank, caplog):
    caplog.set_level(logging.INFO, "saga")
    coordinator = make(bank.effects)
    with coordinator.saga("fine"):
        bank.charge(5)
    assert caplog.messages == ["saga 'fine' is committed"]
    with pytest.raises(Unresolved) as raised, coordinator.saga("stuck"):
        bank.wire()
    (warning,) = [it for it in caplog.records if it.levelno == logging.WARNING]
    assert (warning.saga_id, warning.effect, warning.key) == ("stuck", "wire", raised.value.operation.key)
    assert "needs a person" in warning.message
