"""Either kind of tool works from either kind of caller."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import InvalidCall, NoSaga, Rejected, Unresolved, effect

from .service import BRIEF, LONG, QUICK, ChangeOfPlan, Slow, lost_reply, raises, settle, states

tools = pytest.mark.parametrize("is_async", [False, True], ids=["sync tool", "async tool"])


@tools
def test_commit_through_lost_replies(make, service, run, is_async):
    book = service.effect(idempotent=True, is_async=is_async)
    mail = service.effect("mail", undo=False, probe={}, is_async=is_async)
    service.next("book", lost_reply)
    service.next("mail", lost_reply)

    async def plan(call):
        return await call(mail, (await call(book, "a")).value)

    mailed = run(make([book, mail]).saga(), plan)
    assert service.ledger == ["book a", "mail book-1"]
    assert mailed.value == "mail-2"


@tools
def test_a_rejection_is_raised_and_the_rest_undone_in_reverse(make, service, run, is_async):
    book, pay = service.effect(is_async=is_async), service.effect("pay", is_async=is_async)
    service.next("pay", raises(Rejected("declined")))

    async def plan(call):
        await call(book, "a")
        await call(book, "b")
        await call(pay, "c")

    with pytest.raises(Rejected, match="declined"):
        run(make([book, pay]).saga(), plan)
    assert service.ledger == ["book a", "book b", "unbook b", "unbook a"]


@tools
def test_a_timeout_is_unknown(make, run, is_async):
    over = threading.Event()

    def blocks() -> None:
        over.wait(LONG)

    async def sleeps() -> None:
        await asyncio.sleep(LONG)

    hang = effect(sleeps if is_async else blocks, timeout=0.02, wait=BRIEF, stageable=False)
    saga = make([hang]).saga()
    with pytest.raises(Unresolved, match="no reply within"):
        run(saga, lambda call: call(hang))
    assert states(saga.receipt) == ["unknown"]
    over.set()


@tools
def test_a_tool_sees_the_callers_context_variables(make, run, is_async):
    trace = contextvars.ContextVar("trace", default="none")

    def read() -> str:
        return trace.get()

    async def aread() -> str:
        return trace.get()

    look = effect(aread if is_async else read, read_only=True)

    async def plan(call):
        trace.set("t-1")
        return (await call(look)).value

    assert run(make([look]).saga(), plan) == "t-1"


def test_one_effect_can_mix_both_kinds_of_function(make, run):
    rows, seen = {"a": "old"}, []

    @effect(verify=True, retry=QUICK)
    def put(value: str) -> str:
        rows["a"] = value
        return value

    @put.snapshot
    async def old(call) -> str:
        return rows["a"]

    @put.probe
    async def check(call):
        seen.append(rows["a"])
        return rows["a"]

    @put.compensate
    async def restore(call, result):
        rows["a"] = call.before

    async def deps():
        return None

    async def plan(call):
        await call(put, "new")
        raise ChangeOfPlan

    with pytest.raises(ChangeOfPlan):
        run(make([put], deps=deps).saga(), plan)
    assert (seen, rows) == (["new"], {"a": "old"})


def test_a_sync_tool_runs_in_the_callers_thread_unless_it_has_a_timeout(make):
    here = effect(lambda: threading.get_ident(), name="here", stageable=False)
    timed = effect(lambda: threading.get_ident(), name="timed", stageable=False, timeout=LONG)
    staged = effect(lambda: threading.get_ident(), name="staged")
    with make([here, timed, staged]).saga():
        assert here().value == threading.get_ident() != timed().value
        released = staged()
    assert released.value == threading.get_ident()


def test_an_async_effect_is_awaited_and_runs_on_the_callers_loop(make):
    @effect(stageable=False)
    async def where() -> int:
        return id(asyncio.get_running_loop())

    async def main():
        async with make([where]).saga():
            assert (await where()).value == id(asyncio.get_running_loop())

    asyncio.run(main())


def test_a_sync_effect_can_be_called_directly_in_an_async_block(make, service):
    book = service.effect()

    async def main():
        async with make([book]).saga() as s:
            book("a")
        return s.receipt.state

    assert (asyncio.run(main()), service.ledger) == ("committed", ["book a"])


def test_concurrent_sagas_on_one_loop_keep_their_own_calls(make, service):
    book = service.effect(is_async=True)
    coordinator = make([book])

    async def one(name):
        async with coordinator.saga(name) as s:
            await asyncio.gather(book(name), book(name))
        return [op.args["item"] for op in s.receipt.operations]

    async def main():
        return await asyncio.gather(*map(one, "abc"))

    assert asyncio.run(main()) == [["a", "a"], ["b", "b"], ["c", "c"]]
    assert sorted(service.ledger) == [f"book {name}" for name in "aabbcc"]


def test_other_threads_use_the_explicit_form(make, service):
    book = service.effect()
    with make([book]).saga() as s, ThreadPoolExecutor(4) as pool:
        keys = {op.key for op in pool.map(lambda _: s.call(book, "a"), range(8))}
    assert (len(keys), service.ledger) == (8, ["book a"] * 8)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_call_that_was_never_awaited_does_not_commit(make, service):
    book, pay = service.effect(), service.effect("pay", is_async=True)
    with pytest.raises(InvalidCall, match="pay was never awaited"), make([book, pay]).saga():
        book("a")
        pay("b")
    assert service.ledger == ["book a", "unbook a"]


def test_a_tool_cannot_add_calls_to_the_saga_that_runs_it(make, service, run):
    book = service.effect()

    @effect(stageable=False)
    def outer() -> str:
        with pytest.raises(NoSaga):
            book("a")
        return "alone"

    assert run(make([book, outer]).saga(), lambda call: call(outer)).value == "alone"
    assert service.requests == []


def test_a_cancelled_call_is_unknown_and_is_undone_once_it_is_known(make, service):
    book, slow = service.effect(wait=BRIEF), Slow()
    service.next("book", slow)
    coordinator = make([book])

    async def main():
        async with coordinator.saga("s") as s:
            task = asyncio.ensure_future(s.acall(book, "a"))
            await asyncio.to_thread(slow.arrived.wait, LONG)
            task.cancel()
            await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (states(coordinator.receipt("s")), service.calls("unbook")) == (["unknown"], [])
    slow.finish()
    assert settle(coordinator, "s").state == "aborted"
    assert service.ledger == ["book a", "unbook a"]
