"""From the journal's due rows to settlement workflows. It changes no row, so a start that is lost is made again."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.client import Client

from .._runtime import Runtime
from .._worker import POLL
from ..effects.outcomes import describe
from ..stores import due
from ..stores.due import Due
from ..stores.errors import LaterSchema
from ..stores.wakeups import Listener
from . import _wire, _workflows

log = logging.getLogger("saga")

PAGE = 200
REMIND_AFTER = 30.0  # seconds. A row that stays as it is gets a reminder then, and each time that its age doubles
_RPC_TIMEOUT = timedelta(seconds=10)
_LEAST_REST = 0.01
_REST = 4  # times as long as a pass spent reading, so that a backlog does not keep the database busy


class Relay:
    def __init__(self, runtime: Runtime, client: Client, queue: str) -> None:
        self._runtime, self._client, self._queue = runtime, client, queue
        self._told: dict[Due, tuple[float, float]] = {}  # when each was first told, and when to remind

    async def run(self) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop was closed meanwhile
                loop.call_soon_threadsafe(woken.set)

        listener = self._runtime.store.wakeups.listener(wake)
        try:
            await self._keep_sweeping(listener, woken)
        finally:
            listener.stop(within=0.0)

    async def _keep_sweeping(self, listener: Listener, woken: asyncio.Event) -> None:
        complaint = None
        while True:
            reading, poll = 0.0, min(POLL, self._runtime.lease) / 2
            woken.clear()
            try:
                reading, complaint = await self.sweep(), None
                listener.start()
            except LaterSchema as error:
                log.error("the relay has stopped: %s", error)
                self._runtime.outdated = error
                return
            except Exception as error:
                if describe(error) != complaint:
                    log.warning("the relay keeps trying: %s", complaint := describe(error))
            await asyncio.sleep(rest := poll if complaint else max(_LEAST_REST, _REST * reading))
            with suppress(TimeoutError):
                async with asyncio.timeout(poll - rest):
                    await woken.wait()

    async def sweep(self) -> float:
        """Tell Temporal of each due saga that is news. Returns the seconds spent reading."""
        store, threads = self._runtime.store, self._runtime.drivers.threads
        await asyncio.wrap_future(threads.submit(store.prepare))
        by, after, reading, seen = store.now(), None, 0.0, set[Due]()
        while True:
            began = time.monotonic()
            rows = await asyncio.wrap_future(threads.submit(partial(due.page, store, by, after, PAGE)))
            reading += time.monotonic() - began
            seen.update(rows)
            news = [row for row in rows if row not in self._told or self._told[row][1] <= began]
            for failure in filter(None, await asyncio.gather(*map(self._tell, news), return_exceptions=True)):
                raise failure
            if len(rows) < PAGE:
                break
            after = rows[-1]
        self._told = {row: times for row, times in self._told.items() if row in seen}
        return reading

    async def _tell(self, row: Due) -> None:
        runtime = self._runtime
        start = {"uid": row.uid, "queue": runtime.routes.get(row.needs or ""), "lease": runtime.lease}
        await self._client.start_workflow(
            _wire.SETTLEMENT,
            _wire.pack(start | {"turns": _workflows.PASSES}),
            id=f"saga-settlement/{row.uid}",
            task_queue=self._queue,
            start_signal=_wire.WAKE,
            static_summary=row.id[:50],
            rpc_timeout=_RPC_TIMEOUT,
        )
        now = time.monotonic()
        first = self._told[row][0] if row in self._told else now
        self._told[row] = first, now + max(now - first, REMIND_AFTER)
