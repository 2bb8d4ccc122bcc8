"""Work that a function returns undone is finished, and a decorated function is judged by what calling it does."""

import asyncio
import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from saga import Aborted, Call, Rejected, Unresolved, effect

from .service import BRIEF, LONG, ChangeOfPlan, settle, states


class Request:
    def __init__(self, work):
        self.work = work

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        return self.work()


async def coroutine(work):
    await asyncio.sleep(0)
    return work()


async def forgetful(work):
    return coroutine(work)


def generator(work):
    yield "starting"
    return work()


def in_a_pool(work):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


async def task(work):
    return asyncio.ensure_future(coroutine(work))


undone = pytest.mark.parametrize("later", [coroutine, forgetful, Request, generator, in_a_pool, task])


@undone
@pytest.mark.parametrize("timeout", [None, LONG])
def test_a_tool_and_its_undo_are_run_to_their_ends(make, run, later, timeout):
    ledger = []
    book = effect(lambda: later(lambda: ledger.append("book") or "b-1"), name="book", timeout=timeout)
    book.compensate(lambda call, result: later(lambda: ledger.append(f"unbook {result}") or "gone"))

    async def plan(call):
        assert (await call(book)).value == "b-1"
        raise ChangeOfPlan

    saga = make([book]).saga()
    with pytest.raises(ChangeOfPlan):
        run(saga, plan)
    assert (ledger, saga.receipt.state) == (["book", "unbook b-1"], "aborted")


@undone
def test_returned_work_that_fails_is_unknown(make, run, later):
    pay = effect(lambda: later(lambda: 1 / 0), name="pay", stageable=False, wait=0)
    with pytest.raises(Unresolved, match="ZeroDivisionError"):
        run(make([pay]).saga(), lambda call: call(pay))


@undone
def test_the_work_of_checks_deps_and_listeners_is_finished_too(make, run, later):
    seen = []

    def refuse():
        raise Rejected("over budget")

    @effect(stageable=False)
    def pay(call: Call) -> None:
        seen.append(call.deps)

    coordinator = make(
        [pay],
        deps=lambda: later(lambda: "token"),
        checks=[lambda plan: later(refuse)],
        on_event=lambda event: later(lambda: seen.append(event.kind)),
    )
    with pytest.raises(Aborted, match="over budget"):
        run(coordinator.saga(), lambda call: call(pay))
    assert (seen[0], seen[-1]) == ("token", "settled")


def test_a_pool_from_deps_is_not_awaited(make, run):
    class Pool(Request):
        async def __aenter__(self): ...

    pool = Pool(lambda: None)

    @effect(read_only=True)
    def look(call: Call) -> bool:
        return call.deps is pool

    assert run(make([look], deps=lambda: pool).saga(), lambda call: call(look)).value is True


async def rows():
    for row in "ab":
        yield row


@pytest.mark.parametrize("lazy", [lambda: (row for row in "ab"), lambda: map(str, "ab"), lambda: rows()])
def test_a_read_gives_all_its_items_and_so_does_its_replay(make, run, lazy):
    read = effect(lazy, name="read", read_only=True)
    coordinator = make([read])
    assert [run(coordinator.saga("s"), lambda call: call(read)).value for _ in "12"] == [["a", "b"]] * 2


def test_a_future_that_outlasts_the_timeout_replies_late(make, run):
    future = Future()
    pay = effect(lambda: future, name="pay", stageable=False, timeout=0.02, wait=BRIEF)
    coordinator = make([pay])
    saga = coordinator.saga("s")
    with pytest.raises(Unresolved, match="no reply within"):
        run(saga, lambda call: call(pay))
    assert states(saga.receipt) == ["unknown"]
    future.set_result("p-1")
    assert [op.result for op in settle(coordinator, "s").operations] == ["p-1"]


def test_a_cancelled_future_is_unknown(make, run):
    future = Future()
    future.cancel()
    pay = effect(lambda: future, name="pay", stageable=False, wait=0)
    with pytest.raises(Unresolved, match="cancelled"):
        run(make([pay]).saga(), lambda call: call(pay))


def test_a_task_of_the_loop_that_the_call_blocks_is_unknown_and_does_not_hang(make):
    pay = effect(lambda: asyncio.ensure_future(coroutine(lambda: "p-1")), name="pay", stageable=False, wait=0)

    async def main():
        with pytest.raises(Unresolved, match="acall"), make([pay]).saga():
            pay()

    asyncio.run(main())


def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def blocking(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return asyncio.run(fn(*args, **kwargs))

    return wrapper


def scheduling(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return asyncio.ensure_future(fn(*args, **kwargs))

    return wrapper


def made_async(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(fn, *args, **kwargs)

    return wrapper


def offloading(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return asyncio.get_running_loop().run_in_executor(None, functools.partial(fn, *args, **kwargs))

    return wrapper


class Exporter:
    def __call__(self, table):
        yield table


async def export(table):
    yield table


@pytest.mark.parametrize(
    "tool",
    [passing(export), passing(functools.partial(passing(export))), Exporter(), functools.partial(Exporter(), "a")],
)
def test_a_generator_is_refused_under_any_wrapper(tool):
    with pytest.raises(TypeError, match="is a generator"):
        effect(tool, name="export")


decorated = pytest.mark.parametrize("decorator", [passing, blocking, scheduling, made_async, offloading])


def declared(decorator, work, **options):
    def notify(to: str) -> str:
        return work(to)

    async def anotify(to: str) -> str:
        return work(to)

    return effect(decorator(notify if decorator in (made_async, offloading) else anotify), **options)


@decorated
@pytest.mark.parametrize("stageable", [False, True])
def test_a_decorated_tool_runs_once_however_it_is_called(make, decorator, stageable):
    sent = []
    tool = declared(decorator, lambda to: sent.append(to) or to, stageable=stageable)
    coordinator = make([tool])

    async def main():
        async with coordinator.saga() as s:
            operations = [await tool("a"), await s.acall(tool, "b"), s.call(tool, "c")]
        return operations

    operations = asyncio.run(main())
    with coordinator.saga() as s:
        operations += [s.call(tool, "d"), tool("e") if decorator is blocking else asyncio.run(tool("e"))]
    assert [op.value for op in operations] == sent == list("abcde")


def test_a_blocking_wrapper_leaves_the_callers_loop_free(make):
    async def main():
        loop, ran = asyncio.get_running_loop(), threading.Event()
        tool = declared(blocking, lambda to: str(loop.call_soon_threadsafe(ran.set) and ran.wait(LONG)), read_only=True)
        async with make([tool]).saga():
            return (await tool("a")).value

    assert asyncio.run(main()) == "True"


def test_a_coroutine_that_is_passed_through_runs_on_the_callers_loop(make):
    tool = declared(passing, lambda to: str(id(asyncio.get_running_loop())), read_only=True)

    async def main():
        async with make([tool]).saga():
            assert (await tool("a")).value == str(id(asyncio.get_running_loop()))

    asyncio.run(main())
