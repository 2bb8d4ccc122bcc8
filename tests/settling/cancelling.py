"""Cancelling a coroutine at a chosen suspension, and seeing what it leaves in the database."""

import asyncio

from sqlalchemy import text

from saga._internal import runtime_of

FOR_EVER = 10_000  # as a cancel scope of anyio does: every later await is cancelled too


class CancelAt:
    """Awaits a coroutine, and cancels its task at each of the given suspensions."""

    def __init__(self, coroutine, points):
        self.coroutine, self.points, self.count = coroutine, points, 0

    def __await__(self):
        resume, answer = self.coroutine.send, None
        while True:
            try:
                waiting = resume(answer)
            except StopIteration:
                return
            if self.count in self.points:
                asyncio.current_task().cancel()
            self.count += 1
            try:
                resume, answer = self.coroutine.send, (yield waiting)
            except BaseException as error:
                resume, answer = self.coroutine.throw, error


async def sweep(start, times=1):
    """Run `await start(id)` with a cancel at each suspension in turn, until it ends before that. Returns the ids."""

    async def attempt(plan):
        await plan

    ids = []
    while True:
        point = len(ids)
        ids.append(f"s{point}")
        plan = CancelAt(await start(ids[-1]), range(point, point + times))
        task = asyncio.create_task(attempt(plan))
        await asyncio.wait([task])
        if plan.count <= point:
            task.result()
            return ids
        assert task.cancelled(), f"the cancel at suspension {point} was swallowed: {task.exception()!r}"


def rows(coordinator, query):
    with runtime_of(coordinator).store.connection() as connection:
        return [tuple(row) for row in connection.execute(text(query))]


def leases(coordinator):
    return rows(coordinator, "SELECT id, state FROM saga_sagas WHERE held")


def lock_rows(coordinator):
    return rows(coordinator, "SELECT id, mode FROM saga_places LEFT JOIN saga_sagas USING (uid)")
