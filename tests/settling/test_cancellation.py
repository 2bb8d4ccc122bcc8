"""A cancel at any suspension of any awaited entry reaches the caller, and leaves no lease, lock or half-done saga."""

import asyncio
import time
from contextlib import suppress

import pytest

from saga import Call, effect

from .cancelling import FOR_EVER, leases, lock_rows, rows, sweep
from .world import until

NEVER = 600  # no test outlasts it, so nothing is put right by a timeout


class Hotel:
    def __init__(self):
        self.booked, self.mails = set(), []

        @effect(idempotent=True, writes="room:{id}", key="{id}")
        async def book(id: str) -> str:
            await asyncio.sleep(0)
            self.booked.add(id)
            return id

        @book.compensate(idempotent=True)
        def cancel(call: Call, id: str) -> None:
            self.booked.discard(id)

        @effect(read_only=True, reads="room:{id}")
        def look(id: str) -> bool:
            return id in self.booked

        @effect(open_world=True, writes="inbox:{id}")
        def mail(id: str) -> None:
            self.mails.append(id)

        @mail.preview
        async def draft(call: Call) -> str:
            await asyncio.sleep(0)
            return "Dear guest"

        self.book, self.look, self.mail = self.effects = book, look, mail

    async def plan(self, s, id):
        await s.acall(self.look, id)
        await self.book(id)
        await s.astart(self.mail, id)


async def block(coordinator, hotel, id):
    async with coordinator.saga(id, touches=f"room:{id}") as s:
        await hotel.plan(s, id)


async def raising(coordinator, hotel, id):
    with suppress(LookupError):
        async with coordinator.saga(id) as s:
            await hotel.plan(s, id)
            raise LookupError


async def later(coordinator, hotel, id):
    async with coordinator.saga(id) as s:
        await hotel.plan(s, id)
        s.commit_later(NEVER)


async def suspending(coordinator, hotel, id):
    async with coordinator.saga(id) as s:
        await hotel.plan(s, id)
        s.suspend(NEVER)


async def resuming(coordinator, hotel, id):
    async with coordinator.resume(id):
        pass


async def branching(coordinator, hotel, id):
    async with coordinator.saga(id) as s:
        async with s.branch("first") as first:
            await hotel.book(f"{id} suite")
        await first.discard()
        async with s.branch("second"):
            await hotel.plan(s, id)


async def by_a_model(coordinator, hotel, id):
    async with coordinator.saga(id) as s:
        await s.ainvoke("book", {"id": id})
        await s.ainvoke("mail", {"id": id})


async def calls_of_a_turn(turn, id):
    await turn.anews()
    await turn.ainvoke("book", {"id": id})
    await turn.ainvoke("mail", {"id": id})


async def answering(coordinator, hotel, id):
    async with coordinator.turn(id, "1") as turn:
        await calls_of_a_turn(turn, id)
        await turn.afinish("Booked.")


async def giving_up(coordinator, hotel, id):
    async with coordinator.turn(id, "1") as turn:
        await calls_of_a_turn(turn, id)
        await turn.apause()
        await turn.aabort()


async def with_no_block(coordinator, hotel, id):
    turn = coordinator.turn(id, "1")
    await calls_of_a_turn(turn, id)
    await turn.afinish("Booked.")


# Each entry, what comes before it, and whether its saga may be left open with calls in it.
ENTRIES = [
    (block, None, False),
    (raising, None, False),
    (later, None, False),
    (suspending, None, True),
    (resuming, suspending, True),
    (block, suspending, True),
    (branching, None, False),
    (by_a_model, None, False),
    (answering, None, False),
    (giving_up, None, False),
    (with_no_block, None, True),
]


@pytest.mark.parametrize("times", [1, FOR_EVER], ids=["once", "at every await"])
@pytest.mark.parametrize(("entry", "before", "may_wait"), ENTRIES, ids=lambda it: getattr(it, "__name__", ""))
def test_a_cancel_at_each_suspension(make, entry, before, may_wait, times):
    hotel = Hotel()
    coordinator = make(hotel.effects, lease=NEVER, background=True)

    async def start(id):
        if before:
            await before(coordinator, hotel, id)
        return entry(coordinator, hotel, id)

    def unsettled():
        return [
            id for (id,) in rows(coordinator, "SELECT id FROM saga_sagas WHERE state NOT IN ('committed', 'aborted')")
        ]

    def at_rest():
        waiting = [coordinator.receipt(id) for id in unsettled()]
        return not leases(coordinator) and all(it.state == "open" and (may_wait or not it.operations) for it in waiting)

    async def main():
        ids = await sweep(start, times)
        await asyncio.to_thread(until, at_rest)
        return ids

    ids = asyncio.run(main())
    for id in unsettled():
        coordinator.abort(id)
    until(lambda: not (unsettled() or leases(coordinator)))
    assert len(ids) > 5
    assert lock_rows(coordinator) == []
    committed = [
        entry.args["id"]
        for (id,) in rows(coordinator, "SELECT id FROM saga_sagas WHERE state = 'committed'")
        for entry in coordinator.receipt(id).operations
        if entry.effect == "book" and entry.state == "confirmed"
    ]
    assert sorted(hotel.mails) == sorted(hotel.booked) == sorted(committed)


def test_a_cancelled_resume_leaves_the_saga_its_time_to_be_resumed(make):
    hotel = Hotel()
    coordinator = make(hotel.effects, lease=NEVER, background=True)
    entered = set()

    async def resume(id):
        async with coordinator.resume(id, resume_within=0.01):
            entered.add(id)

    async def start(id):
        await suspending(coordinator, hotel, id)
        return resume(id)

    missed = set(asyncio.run(sweep(start))) - entered
    until(lambda: not leases(coordinator))
    time.sleep(0.05)
    assert len(missed) > 3
    assert {coordinator.commit(id).state for id in missed} == {"committed"}


def test_a_cancelled_repeat_does_not_abort_a_saga_that_was_left_to_workers(make):
    hotel = Hotel()
    coordinator = make(hotel.effects, lease=NEVER)

    async def start(id):
        await later(coordinator, hotel, id)
        return block(coordinator, hotel, id)

    def all_mailed():
        coordinator.recover()
        return sorted(hotel.mails) == sorted(ids)

    ids = asyncio.run(sweep(start))
    until(all_mailed)
    assert hotel.booked == set(ids)


def test_a_branch_whose_block_is_cancelled_is_never_kept(make):
    hotel = Hotel()
    coordinator, kept = make(hotel.effects, lease=NEVER), set()

    async def main():
        async with coordinator.saga() as s:

            async def option(id):
                async with s.branch(id):
                    await hotel.book(id)
                kept.add(id)

            async def start(id):
                return option(id)

            return await sweep(start)

    assert len(asyncio.run(main())) > 3
    assert hotel.booked == kept


@pytest.mark.parametrize("paused", [False, True])
def test_a_turn_that_goes_on_after_a_cancelled_write_commits_all_or_nothing(make, paused):
    hotel = Hotel()
    coordinator, turns = make(hotel.effects, lease=NEVER), {}

    async def start(id):
        turn = turns[id] = coordinator.turn(id, "1")
        await turn.ainvoke("book", {"id": id})
        return turn.ainvoke("mail", {"id": id})

    def going_on(id):
        if not paused:
            return turns[id]
        turns[id].pause()
        return coordinator.turn(id, "1")

    answers = {id: going_on(id).finish("Booked and mailed.") for id in asyncio.run(sweep(start))}
    assert sorted(hotel.booked) == sorted(hotel.mails)
    assert {id for id, it in answers.items() if "Booked" in it.text} <= hotel.booked
    assert 0 < len(hotel.booked) < len(answers)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", ["its loop is closed", "it is collected"])
def test_a_caller_that_will_never_run_again_does_not_keep_its_lease(make, how):
    hotel = Hotel()
    coordinator = make(hotel.effects, lease=1, background=True)
    with coordinator.saga("other") as s:
        s.call(hotel.mail, "1")
        s.suspend(NEVER)

    loop = asyncio.new_event_loop()
    task = loop.create_task(coordinator.turn("chat", "1", resume_within=0.1).ainvoke("mail", {"id": "1"}))
    loop.run_until_complete(asyncio.to_thread(until, lambda: len(lock_rows(coordinator)) == 2))
    (loop if how == "its loop is closed" else task.get_coro()).close()
    until(lambda: {id for id, _ in lock_rows(coordinator)} == {"other"})
    assert hotel.mails == []
    loop.close()
    task.get_coro().close()


def test_a_plain_turn_on_a_loop_aborts_although_a_call_is_in_flight(make):
    hotel, began, go_on = Hotel(), asyncio.Event(), asyncio.Event()

    @effect(read_only=True)
    async def slow() -> None:
        began.set()
        await go_on.wait()

    coordinator, calls = make([*hotel.effects, slow], lease=NEVER), []

    async def main():
        with pytest.raises(LookupError), coordinator.turn("chat", "1") as turn:
            await turn.ainvoke("book", {"id": "1"})
            calls.append(asyncio.create_task(turn.ainvoke("slow")))
            await began.wait()
            raise LookupError
        go_on.set()
        await calls[0]

    asyncio.run(main())
    until(lambda: not hotel.booked)
