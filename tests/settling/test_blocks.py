"""Which block a call belongs to: beside generators, in tasks and threads, and when one saga is opened in another."""

import asyncio
import contextvars
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress

import pytest

from saga import InvalidCall, NoSaga, effect

from .world import Dropped


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'saga.db'}"


@pytest.fixture
def book(world):
    return world.tool("book", undo=True)


@pytest.fixture
def mail(world):
    return world.tool("mail", open_world=True)


@pytest.fixture
def coordinator(make, book, mail):
    return make([book, mail])


def calls(coordinator, id):
    return [op.args["data"] for op in coordinator.receipt(id).operations]


def plain(coordinator, id):
    return coordinator.saga(id)


@contextmanager
def wrapped(coordinator, id):
    with coordinator.saga(id) as s:
        yield s.id


@contextmanager
def delegating(coordinator, id):
    def inner():
        with ExitStack() as stack:
            stack.enter_context(wrapped(coordinator, id))
            yield

    yield from inner()


def stacked(coordinator, id):
    stack = ExitStack()
    stack.enter_context(coordinator.saga(id))
    return stack


@asynccontextmanager
async def awrapped(coordinator, id):
    async with coordinator.saga(id):
        yield


@pytest.mark.parametrize("block", [plain, wrapped, delegating, stacked])
def test_streams_and_their_reader_each_keep_their_own_calls(coordinator, book, block):
    def stream(id):
        with block(coordinator, id):
            for n in "12":
                book(id + n)
                yield n

    with block(coordinator, "reader"):
        first, second = stream("a"), stream("b")
        for n, _ in zip(first, second, strict=True):
            book(n)
        book("3")
    assert [calls(coordinator, id) for id in ("a", "b", "reader")] == [["a1", "a2"], ["b1", "b2"], ["1", "2", "3"]]
    with pytest.raises(NoSaga, match="outside a saga"):
        book()


def test_a_reader_with_no_saga_is_refused(coordinator, book, world):
    def stream():
        with coordinator.saga():
            yield

    for _ in stream():
        with pytest.raises(NoSaga, match="outside a saga"):
            book()
    assert world.requests == []


@pytest.mark.parametrize("block", [plain, awrapped])
def test_an_abandoned_async_stream_is_undone_and_its_reader_commits(coordinator, book, mail, world, block):
    async def stream():
        async with block(coordinator, "stream"):
            book()
            yield "booked"

    async def main():
        async with block(coordinator, "reader"):
            events = stream()
            await anext(events)
            mail()
            await asyncio.create_task(events.aclose())  # as the loop's finalizer does, in another context
            mail()

    asyncio.run(main())
    assert (world.of("stream"), world.of("reader")) == (["book", "undo book"], ["mail", "mail"])


def test_a_branch_in_a_stream_does_not_take_the_calls_of_its_saga(coordinator, book, world):
    def stream(s):
        with s.branch("stream"):
            book("a")
            yield
            s.call(book, "b")
            yield

    with coordinator.saga("s") as s:
        events = stream(s)
        next(events)
        book("c")
        with s.branch("reader"):
            next(events)
            s.call(book, "d")
            events.close()
        book("e")
    found = {op.args["data"]: op.branch for op in s.receipt.operations}
    assert found == {"a": "stream", "b": "stream", "c": None, "d": "reader", "e": None}


def test_a_stream_that_is_stepped_in_copies_of_its_readers_context_keeps_its_calls(coordinator, book):
    def stream():
        with coordinator.saga("stream"):
            yield book("a")
            yield book("b")

    with coordinator.saga("reader"):
        events = stream()
        while contextvars.copy_context().run(next, events, None) is not None:
            book("c")
    assert (calls(coordinator, "stream"), calls(coordinator, "reader")) == (["a", "b"], ["c", "c"])


def test_a_task_is_the_streams_until_that_has_yielded_and_must_then_name_its_saga(coordinator, book):
    async def helper(data):
        book(data)

    async def stream():
        async with coordinator.saga("stream"):
            await asyncio.gather(helper("a"), asyncio.to_thread(book, "a"))
            for _ in "12":
                await asyncio.sleep(0)
                yield

    async def main():
        tasks = []
        async with coordinator.saga("reader") as s:
            async for _ in stream():
                tasks += [asyncio.create_task(helper("b")), asyncio.create_task(s.acall(book, "c"))]
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert [isinstance(it, NoSaga) for it in asyncio.run(main())] == [True, False] * 2
    assert (calls(coordinator, "stream"), calls(coordinator, "reader")) == (["a", "a"], ["c", "c"])


def test_a_block_that_ends_before_its_generator_yields_is_an_ordinary_one(coordinator, book):
    async def stream():
        for id in "ab":
            async with coordinator.saga(id):
                await asyncio.to_thread(book, id)
            yield id

    async def main():
        return [calls(coordinator, id) async for id in stream()]

    assert asyncio.run(main()) == [["a"], ["b"]]


def test_a_tool_that_a_stream_calls_has_a_saga_of_its_own(make, book, world):
    @effect(stageable=False)
    def delegate() -> str:
        with coordinator.saga() as s:
            book()
        return s.id

    coordinator = make([book, delegate])

    def stream():
        with coordinator.saga("stream"):
            yield delegate().value

    (id,) = stream()
    assert (world.of(id), world.of("stream")) == (["book"], [])


@pytest.fixture
def in_a_saga(coordinator):
    with coordinator.saga("fixture"):
        yield


@pytest.mark.usefixtures("in_a_saga")
def test_a_fixtures_block_takes_the_tests_calls(book, world):
    book()
    assert world.of("fixture") == ["book"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def in_an_async_saga(coordinator):
    async with coordinator.saga("fixture"):
        yield


@pytest.mark.anyio
async def test_an_async_fixtures_block_takes_the_tests_calls(in_an_async_saga, book, world):
    book()
    assert world.of("fixture") == ["book"]


def test_a_dependencys_block_takes_the_handlers_calls(coordinator, book, world):
    def by_hand():
        with coordinator.saga("by hand") as s:
            yield s

    async def handler():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(awrapped(coordinator, "stacked"))
            await asyncio.to_thread(book)

    asyncio.run(handler())
    dependency = by_hand()
    next(dependency)
    book()
    next(dependency, None)
    assert (world.of("stacked"), world.of("by hand")) == (["book"], ["book"])


def test_after_a_block_is_left_in_another_context_calls_go_to_the_one_around_it(coordinator, book, world):
    with coordinator.saga("outer"):
        inner = coordinator.saga("inner").__enter__()
        inherited = contextvars.copy_context()
        contextvars.Context().run(inner.__exit__, None, None, None)
        book()
        with pytest.raises(NoSaga, match="has ended"):
            inherited.run(book)
    assert (world.of("outer"), world.of("inner")) == (["book"], [])


@pytest.mark.parametrize("outer", ["saga", "turn", "another coordinator's saga"])
def test_a_saga_with_no_id_inside_another_block_is_refused(make, coordinator, mail, world, outer):
    block = coordinator.turn("chat") if outer == "turn" else (coordinator if outer == "saga" else make()).saga()
    with block, pytest.raises(InvalidCall, match="give it an id"), coordinator.saga():
        mail()
    assert world.requests == []
    with coordinator.saga():
        mail()
    assert world.ledger == ["mail"]


def test_a_saga_with_an_id_stands_alone_and_so_does_one_after_a_turns_answer(coordinator, mail, world):
    with suppress(Dropped), coordinator.saga():
        with coordinator.saga("own"):
            mail()
        raise Dropped
    with coordinator.turn("chat") as turn:
        turn.finish("Hello")
        with coordinator.saga():
            mail()
    assert world.ledger == ["mail", "mail"]


def test_a_saga_in_a_task_commits_only_if_the_task_outlives_the_block(coordinator, book, mail, world):
    async def helper(go_on):
        async with coordinator.saga() as s:
            book()
            mail()
            await go_on()
        return s.id

    async def main():
        over = asyncio.Event()
        with pytest.raises(InvalidCall, match="give it an id"):
            async with coordinator.saga():
                outliving = asyncio.create_task(helper(over.wait))
                await asyncio.gather(helper(lambda: asyncio.sleep(0)))
        assert sorted(world.ledger) == ["book", "book", "undo book"]
        over.set()
        return await outliving

    assert world.of(asyncio.run(main())) == ["book", "mail"]
