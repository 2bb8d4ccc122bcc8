"""Work in the background: draining the outbox, and recovering sagas whose process was killed."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psycopg

from benchmarks import timing
from saga import Coordinator

from . import workflow
from .bench import SPAWN, Bench, Sample, Samples, isolated, scalar

_PATIENCE = 1800.0
_POLL = 0.05
_STEPS_DONE = 2  # by each abandoned saga
_UNSETTLED = "SELECT EXISTS (SELECT FROM saga_sagas WHERE due IS NOT NULL)"
_IN_STATE = "SELECT count(*) FROM saga_sagas WHERE state = %s"


def _until_settled(url: str) -> float:
    """Wait for the workers, and return how long that took."""
    began = time.perf_counter()
    with psycopg.connect(url, autocommit=True) as connection:
        while connection.execute(_UNSETTLED).fetchall()[0][0]:
            if time.perf_counter() - began > _PATIENCE:
                raise timing.WrongResult(f"sagas are still unsettled after {_PATIENCE:g} s")
            time.sleep(_POLL)
    return time.perf_counter() - began


def _work(url: str, start: threading.Barrier) -> tuple[float, int, int]:
    """Be a worker until nothing is left. Returns the seconds, the calls and the undos."""
    start.wait(_PATIENCE)
    with Coordinator(url, workflow.EFFECTS):
        seconds = _until_settled(url)
    return seconds, workflow.done.count, workflow.undone.count


def _workers(url: str, count: int) -> tuple[float, int, int]:
    with SPAWN.Manager() as manager, ProcessPoolExecutor(count, SPAWN) as pool:
        start = manager.Barrier(count)
        seconds, done, undone = zip(*pool.map(_work, [url] * count, [start] * count), strict=True)
    return max(seconds), sum(done), sum(undone)


def _enqueue(url: str, count: int) -> float:
    with Coordinator(url, workflow.EFFECTS, background=False) as coordinator, psycopg.connect(url) as connection:
        coordinator.recover()  # creates the tables
        began = time.perf_counter()
        for n in range(count):
            coordinator.enqueue(connection, workflow.staged, n)
        connection.commit()
        return time.perf_counter() - began


def outbox(bench: Bench) -> Samples:
    count, fleets = bench.size(10_000), {"two workers": 2, "one worker": 1}

    def one(name: str) -> Sample:
        with bench.database() as url:
            enqueuing = isolated(_enqueue, url, count)
            seconds, sent, _ = _workers(url, fleets[name])
            timing.expect("calls and commits", (sent, scalar(url, _IN_STATE, "committed")), (count, count))
        return {"drained/s": count / seconds, "enqueued/s": count / enqueuing, "messages": count}

    return bench.rounds(list(fleets), one, most=3)


def _abandon(url: str, count: int, callers: int, lease: float) -> None:
    """Leave so many sagas open, each with steps to undo, and die."""

    async def leave_open(turns: asyncio.Semaphore, all_open: asyncio.Barrier) -> None:
        await turns.acquire()
        async with coordinator.saga(resume_within=0):
            for n in range(_STEPS_DONE):
                await workflow.async_step(n)
            turns.release()
            await all_open.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    async def open_all() -> None:
        turns, all_open = asyncio.Semaphore(callers), asyncio.Barrier(count)
        await asyncio.gather(*(leave_open(turns, all_open) for _ in range(count)))

    coordinator = Coordinator(url, workflow.EFFECTS, lease=lease, background=False)
    asyncio.run(open_all())


def recovery(bench: Bench) -> Samples:
    """The clock starts once the last lease has run out."""
    count, lease = bench.size(10_000), bench.size(30, least=3)

    def one(_: str) -> Sample:
        with bench.database() as url:
            owner = SPAWN.Process(target=_abandon, args=(url, count, bench.settings.callers, lease), daemon=True)
            owner.start()
            owner.join()
            timing.expect("the end of the owner", owner.exitcode, -signal.SIGKILL)
            timing.expect("abandoned sagas", scalar(url, _IN_STATE, "open"), count)
            time.sleep(lease)
            seconds, _, undone = _workers(url, 1)
            timing.expect("undos and aborts", (undone, scalar(url, _IN_STATE, "aborted")), (count * _STEPS_DONE, count))
        return {"recovered/s": count / seconds, "seconds": seconds, "sagas": count}

    return bench.rounds(["one worker"], one, most=3)
