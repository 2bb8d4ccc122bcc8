"""The workflow that every contestant runs, five steps that do nothing, and its forms as a saga."""

from __future__ import annotations

import threading
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from saga import Call, Coordinator, Effect, effect

STEPS = 5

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


def nothing(n: int) -> int:
    done.add()
    return n


async def async_nothing(n: int) -> int:
    return nothing(n)


def _undo(call: Call, result: int) -> None:
    undone.add()


step = effect(name="step", idempotent=True)(nothing)
async_step = effect(name="async_step", idempotent=True)(async_nothing)
keyless = effect(name="keyless")(nothing)  # its outcome cannot be found again, so it is written before it is seen
staged = effect(name="staged", idempotent=True)(nothing)  # it has no undo, so it waits for the commit
for _undoable in (step, async_step, keyless):
    _undoable.compensate(idempotent=True)(_undo)

EFFECTS = (step, async_step, keyless, staged)


def run(coordinator: Coordinator, each: Effect[[int], int] = step, own_id: bool = False) -> None:
    with coordinator.saga(str(uuid.uuid4()) if own_id else None):
        for n in range(STEPS):
            each(n)


@contextmanager
def sagas(url: str, callers: int, each: Effect[[int], int] = step, own_id: bool = False) -> Iterator[Workflows]:
    with Coordinator(url, EFFECTS) as coordinator:
        yield [partial(run, coordinator, each, own_id)] * callers


@asynccontextmanager
async def async_sagas(url: str, callers: int) -> AsyncIterator[AsyncWorkflows]:
    async def workflow() -> None:
        async with coordinator.saga():
            for n in range(STEPS):
                await async_step(n)

    with Coordinator(url, EFFECTS) as coordinator:
        yield [workflow] * callers
