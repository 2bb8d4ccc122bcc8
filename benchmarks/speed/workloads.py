"""The workloads as sagas and turns. Their tools do nothing but count."""

from __future__ import annotations

import json
import threading
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import text

from benchmarks import timing
from saga import Call, Coordinator, effect

STEPS = 5
EARLIER_TURNS = 40  # of a long chat; more than the 32 finished sagas that a turn looks at
ANSWER = "All done."
SQL = text("SELECT 1")  # what a transactional call runs

# A contestant is a context manager over a URL and a number of callers, which yields a workflow for each caller.
Workflows = list[Callable[[], object]]
AsyncWorkflows = list[Callable[[], Awaitable[object]]]


class Tally:
    """Counts what really ran, so that a contestant cannot win by skipping work."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()

    def add(self) -> None:
        with self._lock:
            self.count += 1


done, undone = Tally(), Tally()


def new_id() -> str:
    return str(uuid.uuid4())


def nothing(item: str) -> str:
    """Do nothing with an item."""
    done.add()
    return item


async def async_nothing(item: str) -> str:
    """Do nothing with an item."""
    return nothing(item)


def _undo(call: Call, result: str) -> None:
    undone.add()


def _declare(tool: Callable[[str], Any]) -> dict[str, Any]:
    undoable = [
        effect(name="step", idempotent=True)(tool),
        effect(name="keyless")(tool),  # its outcome cannot be found again, so it is written before it is seen
        effect(name="reserve", idempotent=True, writes="stock:{item}")(tool),
        effect(name="charge", idempotent=True, writes="account:{item}", key="charge:{item}")(tool),
        effect(name="keyed", idempotent=True, key="keyed:{item}")(tool),
    ]
    for each in undoable:
        each.compensate(idempotent=True)(_undo)
    others = [
        effect(name="look_up", read_only=True, reads="customer:{item}")(tool),
        effect(name="staged", idempotent=True)(tool),  # it has no undo, so it waits for the commit
    ]
    return {each.name: each for each in (*undoable, *others)}


@effect(transactional=True)
def transactional(call: Call, item: str) -> str:
    call.connection.execute(SQL)
    return nothing(item)


transactional.compensate(_undo)

EFFECTS: dict[str, Any] = {**_declare(nothing), "transactional": transactional}
ASYNC_EFFECTS = _declare(async_nothing)


class Workload(NamedTuple):
    effects: Sequence[str]  # in the order of their calls
    in_turn: bool = False
    own_id: bool = True  # an id that the caller gives may have been used before

    def calls(self, id: str) -> Iterator[tuple[str, str]]:
        """Each effect with its argument. No two calls have the same one, so none share a resource or a key."""
        return ((name, f"{id}-{n}") for n, name in enumerate(self.effects))


FIVE_STEPS = Workload(["step"] * STEPS)
ORDER = Workload(["look_up", "reserve", "charge", "staged", "staged"])
TURN = Workload(["step"] * STEPS, in_turn=True)


def run(coordinator: Coordinator, workload: Workload = FIVE_STEPS, chat: str | None = None) -> None:
    """Without `chat`, a turn is the first of a new one."""
    id = new_id()
    if not workload.in_turn:
        with coordinator.saga(id if workload.own_id else None):
            for name, item in workload.calls(id):
                EFFECTS[name](item)
        return
    with coordinator.turn(chat or new_id(), id if workload.own_id else None) as turn:
        turn.news()
        for name, item in workload.calls(id):
            turn.invoke(name, json.dumps({"item": item}), f"call-{item}")
        timing.expect("the turn's answer", turn.finish(ANSWER).text, ANSWER)


async def _async_run(coordinator: Coordinator, workload: Workload) -> None:
    id = new_id()
    if not workload.in_turn:
        async with coordinator.saga(id if workload.own_id else None):
            for name, item in workload.calls(id):
                await ASYNC_EFFECTS[name](item)
        return
    async with coordinator.turn(new_id(), id if workload.own_id else None) as turn:
        await turn.anews()
        for name, item in workload.calls(id):
            await turn.ainvoke(name, json.dumps({"item": item}), f"call-{item}")
        timing.expect("the turn's answer", (await turn.afinish(ANSWER)).text, ANSWER)


def coordinator_for(url: str, workload: Workload = FIVE_STEPS) -> Coordinator:
    return Coordinator(url, [EFFECTS[name] for name in dict.fromkeys(workload.effects)])


@contextmanager
def sagas(workload: Workload, url: str, callers: int) -> Iterator[Workflows]:
    with coordinator_for(url, workload) as coordinator:
        yield [partial(run, coordinator, workload)] * callers


@contextmanager
def long_chats(earlier: int, url: str, callers: int) -> Iterator[Workflows]:
    """Each caller goes on with a chat of its own, which has had so many turns."""
    with coordinator_for(url, TURN) as coordinator:
        turns: Workflows = [partial(run, coordinator, TURN, new_id()) for _ in range(callers)]
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(lambda turn: [turn() for _ in range(earlier)], turns))
        yield turns


@asynccontextmanager
async def async_sagas(workload: Workload, url: str, callers: int) -> AsyncIterator[AsyncWorkflows]:
    with Coordinator(url, [ASYNC_EFFECTS[name] for name in dict.fromkeys(workload.effects)]) as coordinator:
        yield [partial(_async_run, coordinator, workload)] * callers
