"""`Coordinator(around_call=)`."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import pytest
from sqlalchemy import text

from saga import Call, NotSent, Rejected, Retry, Unresolved, effect
from saga.testing import TestCoordinator
from tests.settling.world import QUICK, Dropped, raises, recovered, until
from tests.temporal.test_activities import calls, deliver  # noqa: F401

inside = ContextVar("inside", default=None)


def place():
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.get_ident()


@contextmanager
def marking(call):
    token = inside.set((call.key, place()))
    try:
        yield
    finally:
        inside.reset(token)


@asynccontextmanager
async def amarking(call):
    await asyncio.sleep(0)
    with marking(call):
        yield


def either_kind(around):
    """The same manager as a sync one and as an async one."""

    @asynccontextmanager
    async def awaited(call):
        with around(call):
            yield

    return around, awaited


def call_once(coordinator, tool, awaited):
    async def plan():
        async with coordinator.saga("s") as s:
            return await s.acall(tool)

    if awaited:
        return asyncio.run(plan())
    with coordinator.saga("s") as s:
        return s.call(tool)


def test_every_outside_call_is_inside_it_and_nothing_else_is(make):
    seen = {}

    def note(name, call, answer=None):
        seen[name] = inside.get() == (call.key, place())
        return answer

    @effect(verify=True, writes="room", timeout=30)
    def hold(call: Call) -> str:
        return note("tool", call, "held")

    hold.probe(lambda call: note("probe", call, "held"))
    hold.snapshot(lambda call: note("snapshot", call))
    hold.confirm(lambda call, result: note("confirm", call))
    hold.compensate(lambda call, result: note("undo", call))

    @effect(transactional=True, stageable=True, approval=lambda call: note("predicate", call, False))
    def save(call: Call) -> int:
        return note("transactional", call, call.connection.scalar(text("SELECT 1")))

    save.preview(lambda call: note("preview", call))

    @effect(read_only=True, record=False)
    def read(call: Call) -> str:
        return note("read", call, "secret")

    coordinator = make([hold, save, read], around_call=marking)
    with coordinator.saga("kept") as s:
        read(), hold(), save()
        s.commit_later(60)
    recovered(coordinator, "kept", "committed")
    with pytest.raises(Dropped), coordinator.saga("dropped"):
        hold()
        raise Dropped
    assert seen.pop("predicate") is False
    assert seen == dict.fromkeys(
        ["read", "snapshot", "tool", "probe", "preview", "transactional", "confirm", "undo"], True
    )

    seen.clear()
    with coordinator.saga("kept"):
        read(), hold(), save()
    assert seen == {"read": True}


def test_an_audit_is_inside_it(make, world):
    pay, seen = world.tool("pay", probe={"settles_within": 0}), []
    world.before["probe pay"] = lambda call: seen.append(inside.get() == (call.key, place()))
    coordinator = make([pay], around_call=marking)
    with coordinator.saga():
        pay()
    until(lambda: coordinator.audit().findings)
    assert seen == [True]


def test_a_temporal_activity_enters_it(make, deliver):  # noqa: F811
    @effect(stageable=False)
    def post(call: Call) -> bool:
        return inside.get() == (call.key, place())

    [answer] = deliver(make([post], around_call=marking), "call", calls=calls(0))["answers"]
    assert answer["operation"]["result"] is True


def test_the_test_kit_enters_it():
    where = effect(lambda: inside.get() is not None or 1 / 0, name="where", stageable=False)
    with TestCoordinator(effects=[where], around_call=marking) as coordinator, coordinator.saga():
        assert where().value is True


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("around", [marking, amarking])
@pytest.mark.parametrize("kind", ["sync", "async", "returns a coroutine", "returns a generator"])
def test_it_is_held_where_the_code_runs(make, kind, around, awaited):
    seen = []

    def look():
        seen.append((inside.get(), place()))
        return "ok"

    async def alook():
        await asyncio.sleep(0)
        return look()

    fn = {
        "sync": look,
        "async": alook,
        "returns a coroutine": lambda: alook(),
        "returns a generator": lambda: (look() for _ in "1"),
    }[kind]
    tool = effect(fn, name="tool", stageable=False)
    operation = call_once(make([tool], around_call=around), tool, awaited)
    [((key, entered_at), ran_at)] = seen
    assert key == operation.key and inside.get() is None
    assert entered_at == ran_at or (around is amarking and isinstance(ran_at, int))  # blocking code has no task


def both_kinds_of_tool(world, **options):
    def pay(call: Call):
        return world.serve("pay", call, None)

    async def apay(call: Call):
        return pay(call)

    return [effect(fn, name="pay", stageable=False, retry=QUICK, **options) for fn in (pay, apay)]


kinds = pytest.mark.parametrize(("manager", "tool"), [(0, 0), (0, 1), (1, 0), (1, 1)])


@kinds
def test_a_tool_whose_manager_fails_to_enter_is_not_run_and_is_tried_again(make, world, manager, tool):
    failures = [Rejected("not the service's word"), ConnectionError("the pool is down")]

    @contextmanager
    def around(call):
        if failures:
            raise failures.pop()
        yield

    pay = both_kinds_of_tool(world)[tool]
    assert call_once(make([pay], around_call=either_kind(around)[manager]), pay, False).state == "confirmed"
    assert not failures and world.requests == ["pay"]


@pytest.mark.parametrize(
    ("around", "said"), [(lambda call: 1 / 0, "ZeroDivisionError"), (lambda call: None, "@contextmanager")]
)
def test_a_manager_that_cannot_be_made_is_named(make, world, around, said):
    pay = world.tool("pay", stageable=False, retry=Retry(attempts=1))
    with pytest.raises(NotSent, match=f"around_call failed.*{said}"):
        call_once(make([pay], around_call=around), pay, False)
    assert world.requests == []


@pytest.mark.parametrize("around", [marking.__wrapped__, amarking.__wrapped__, asyncio.sleep, lambda: None, "text"])
def test_what_cannot_give_a_manager_is_refused_at_once(make, around):
    with pytest.raises(TypeError, match="around_call"):
        make(around_call=around)


@kinds
def test_a_reply_outlives_a_failure_on_exit(make, world, caplog, manager, tool):
    @contextmanager
    def around(call):
        yield
        raise NotSent("could not close")

    pay = both_kinds_of_tool(world)[tool]
    assert call_once(make([pay], around_call=either_kind(around)[manager]), pay, True).value == {"id": "pay-id"}
    assert world.requests == ["pay"] and "could not close" in caplog.text


@kinds
@pytest.mark.parametrize("instead", [None, Rejected("so it did not happen")])
def test_a_manager_cannot_swallow_or_replace_an_error(make, world, manager, tool, instead):
    told = []

    @contextmanager
    def around(call):
        try:
            yield
        except ConnectionError as error:
            told.append(error)
            if instead:
                raise instead from None

    pay = both_kinds_of_tool(world, wait=0)[tool]
    world.after["pay"] = raises(lost := ConnectionError("lost"))
    with pytest.raises(Unresolved, match="ConnectionError: lost"):
        call_once(make([pay], around_call=either_kind(around)[manager]), pay, False)
    assert told == [lost]


def test_a_managers_own_timeout_is_a_lost_reply_and_no_cancellation(make):
    @effect(stageable=False, wait=0)
    async def hang() -> None:
        await asyncio.Event().wait()

    with pytest.raises(Unresolved, match="around_call stopped it"):
        call_once(make([hang], around_call=lambda call: asyncio.timeout(0.01)), hang, True)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_does_not_start_once_its_timeout_has_passed(make, world, is_async):
    gate = threading.Event()

    @contextmanager
    def slow(call):
        gate.wait(30)
        yield

    @asynccontextmanager
    async def never(call):
        await asyncio.Event().wait()
        yield

    pay = both_kinds_of_tool(world, timeout=0.05, wait=0)[is_async]
    coordinator = make([pay], around_call=never if is_async else slow)
    with pytest.raises(NotSent if is_async else Unresolved):
        call_once(coordinator, pay, False)
    gate.set()
    recovered(coordinator, "s", "aborted")
    assert world.requests == []
