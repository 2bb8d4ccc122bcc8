"""Whatever runs for a call sees the context variables of that call, and never those of another request."""

import asyncio
import gc
import weakref
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest
import sqlalchemy as sa

from saga import Call, Unresolved, effect
from saga._engine.core import variables
from saga.testing import TestCoordinator

from .world import QUICK, Dropped, on_sqlite, recovered, until

tenant = ContextVar("tenant", default="nobody")
admin = ContextVar("admin", default=False)


@contextmanager
def acting(variable, value):
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Tenant:
    """Something that can be seen to have been freed."""


def tools(seen, is_async=False, timeout=None):
    """A hold with every kind of function, and a staged mail. Each notes whom it ran for."""

    def noting(name, reply="ok"):
        def note(call: Call):
            seen.append((name, tenant.get()) if not admin.get() else (name, "an admin"))
            return reply

        async def anote(call: Call):
            await asyncio.sleep(0)
            return note(call)

        return anote if is_async else note

    hold = effect(noting("hold"), name="hold", verify=True, timeout=timeout)
    hold.probe(noting("probe"))
    hold.snapshot(noting("snapshot"))
    hold.compensate(timeout=timeout)(noting("undo"))
    hold.confirm(timeout=timeout)(noting("confirm"))
    mail = effect(noting("mail"), name="mail", open_world=True, timeout=timeout)
    mail.preview(noting("preview"))
    return hold, mail


def elsewhere(coordinator):
    """Make a coordinator know as little of this process's callers as another process would."""
    coordinator._runtime.variables = variables.KeptVariables(())
    return coordinator


@on_sqlite
@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync tool", "async tool"])
@pytest.mark.parametrize("async_caller", [False, True], ids=["sync caller", "async caller"])
@pytest.mark.parametrize("commits", [True, False])
def test_each_function_runs_for_the_tenant_of_its_call(make, commits, async_caller, is_async, timeout):
    seen = []
    hold, mail = tools(seen, is_async, timeout)
    saga = make([hold, mail]).saga()

    def end():
        admin.set(True)
        if not commits:
            raise Dropped

    async def plan():
        async with saga:
            for name, tool in ("north", hold), ("south", mail):
                with acting(tenant, name):
                    await saga.acall(tool)
            end()

    with acting(admin, False), suppress(Dropped):
        if async_caller:
            asyncio.run(plan())
        else:
            with saga:
                for name, tool in ("north", hold), ("south", mail):
                    with acting(tenant, name):
                        saga.call(tool)
                end()
    ending = [("confirm", "north"), ("mail", "south")] if commits else [("undo", "north")]
    assert seen == [("snapshot", "north"), ("hold", "north"), ("probe", "north"), ("preview", "south"), *ending]


@on_sqlite
def test_a_variable_that_a_tool_sets_at_once_reaches_its_caller(make):
    login = effect(lambda: tenant.set("north") and None, name="login", stageable=False)
    with acting(tenant, "nobody"), make([login]).saga():
        login()
        assert tenant.get() == "north"


@pytest.mark.parametrize("finisher", ["resume", "commit", "recover", "worker", "another coordinator"])
def test_whoever_finishes_the_saga_in_this_process_lends_it_nothing(make, finisher):
    seen = []
    _, mail = tools(seen)
    options = {
        "checks": [lambda plan: seen.append(("check", tenant.get()))],
        "on_event": lambda event: seen.append(("event", tenant.get())),
    }
    with acting(tenant, "whoever started the worker"):
        coordinator = make([mail], background=finisher == "worker", **options)
    with acting(tenant, "north"), coordinator.saga("s") as s:
        mail()
        s.commit_later(60) if finisher in ("recover", "worker") else s.suspend(60)
    with acting(tenant, "south"):
        if finisher == "resume":
            with coordinator.resume("s"):
                pass
        elif finisher == "recover":
            recovered(coordinator, "s", "committed")
        elif finisher != "worker":
            (coordinator if finisher == "commit" else make([mail], **options)).commit("s")
    until(lambda: len(seen) == 4)
    block = "south" if finisher == "resume" else "north"
    assert seen == [("preview", "north"), ("check", block), ("mail", "north"), ("event", block)]


@on_sqlite
def test_another_process_runs_a_call_with_no_variables_unless_it_is_made_again(make):
    seen = []
    _, mail = tools(seen)
    coordinator, other = make([mail]), elsewhere(make([mail]))
    for id in "ab":
        with acting(tenant, "north"), coordinator.saga(id) as s:
            mail()
            s.suspend(60)
    with acting(tenant, "south"):
        other.commit("a")
    with other.saga("b"), acting(tenant, "north"):
        mail()
    assert seen[2:] == [("mail", "nobody"), ("mail", "north")]


@on_sqlite
def test_a_resend_after_the_caller_has_left_is_for_its_tenant(make):
    seen, down = [], [True]

    @effect(stageable=False, idempotent=True, retry=QUICK, wait=0)
    def pay() -> None:
        seen.append(tenant.get())
        if down:
            raise ConnectionError

    coordinator = make([pay])
    with acting(tenant, "north"), coordinator.saga("s") as s:
        with pytest.raises(Unresolved):
            pay()
        s.commit_later(60)
    sent = len(seen)
    down.clear()
    with acting(tenant, "south"):
        recovered(coordinator, "s", "committed")
    assert len(seen) > sent
    assert set(seen) == {"north"}


@on_sqlite
def test_a_turns_staged_call_runs_for_the_tenant_of_its_invoke(make):
    seen = []
    hold, mail = tools(seen)
    coordinator = make([hold, mail])
    turn = coordinator.turn("chat")
    with acting(tenant, "north"):
        turn.invoke("mail")
    with acting(tenant, "south"):
        turn.finish("Sent.")
    assert seen[-1] == ("mail", "north")


def test_transactional_releases_that_share_a_transaction_each_have_their_own(make):
    seen = []
    add = effect(lambda n: seen.append(tenant.get()), name="add", transactional=True, stageable=True)
    with acting(tenant, "north"), make([add]).saga():
        add(1)
        with acting(tenant, "south"):
            add(2)
    assert seen == ["north", "south"]


def test_an_enqueued_call_runs_for_its_tenant(make, url):
    seen = []
    _, mail = tools(seen)
    coordinator = make([mail])
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    coordinator.recover()
    with acting(tenant, "north"), engine.begin() as connection:
        id = coordinator.enqueue(connection, mail).id
    engine.dispose()
    recovered(coordinator, id, "committed")
    assert seen[-1] == ("mail", "north")


@pytest.mark.parametrize("ending", ["commit", "abort", "another process", "close"])
def test_the_variables_are_freed_once_the_saga_is_finished(make, ending):
    mail = effect(lambda: None, name="mail")
    coordinator, value = make([mail]), Tenant()
    alive = weakref.ref(value)
    with acting(tenant, value), coordinator.saga("s") as s:
        mail()
        s.suspend(60)
    del value
    coordinator.recover()
    gc.collect()
    assert alive()
    if ending == "another process":
        elsewhere(make([mail])).commit("s")
        coordinator.recover()
    else:
        coordinator.close() if ending == "close" else getattr(coordinator, ending)("s")
    until(lambda: not alive(), step=gc.collect)


@on_sqlite
def test_a_release_has_its_callers_baggage_and_its_own_span(make):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry import baggage, context, trace

    from saga.otel import OpenTelemetry

    mail = effect(lambda: [baggage.get_baggage("tenant"), trace.get_current_span().name], name="mail")
    with make([mail], telemetry=OpenTelemetry(tracer_provider=sdk.TracerProvider(), gauges=False)).saga():
        token = context.attach(baggage.set_baggage("tenant", "north"))
        mailed = mail()
        context.detach(token)
    assert mailed.value == ["north", "mail"]


def test_the_testing_kit_keeps_them_until_a_restart():
    seen = []
    _, mail = tools(seen)
    with TestCoordinator([mail]) as coordinator:
        for id in "ab":
            with acting(tenant, "north"), coordinator.saga(id) as s:
                mail()
                s.suspend(60)
        coordinator.commit("a")
        coordinator.restart()
        coordinator.commit("b")
    assert seen[2:] == [("mail", "north"), ("mail", "nobody")]
