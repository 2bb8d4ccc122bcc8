"""Work in the background: sending what was enqueued, and recovering sagas whose process was killed."""

from __future__ import annotations

import asyncio
import os
import queue
import random
import signal
import time
from functools import partial
from multiprocessing.connection import Connection

import psycopg

from benchmarks import timing
from saga import Coordinator, effect

from . import workloads
from .bench import Bench, Sample, Samples, scalar
from .isolation import PROCESSES, isolated, together

MESSAGES = 3000
ABANDONED = 2000
_WAKES = 40
_POLL = 0.05
_STEPS_DONE = 2  # by each abandoned saga
_UNSETTLED = "SELECT EXISTS (SELECT FROM saga_sagas WHERE due IS NOT NULL)"
_IN_STATE = "SELECT count(*) FROM saga_sagas WHERE state = %s"

_staged, _async_step = workloads.EFFECTS["staged"], workloads.ASYNC_EFFECTS["step"]
_sent: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()


@effect(idempotent=True)
def _note_time(n: int) -> None:
    _sent.put((n, time.monotonic()))  # the processes of one machine share this clock


def _send(url: str, count: int, enqueuer: Connection) -> list[float]:
    with Coordinator(url, [_note_time]) as coordinator:
        coordinator.recover()  # creates the tables
        enqueuer.send(None)
        for _ in range(count):
            enqueuer.send(_sent.get())
    return []


def _enqueue_singly(url: str, count: int, worker: Connection) -> list[float]:
    """The milliseconds from just before each commit to the send. A random pause lets the worker go idle."""
    delays = []
    worker.recv()
    with Coordinator(url, [_note_time], background=False) as coordinator, psycopg.connect(url) as connection:
        for n in range(count):
            time.sleep(random.uniform(0.05, 0.15))
            coordinator.enqueue(connection, _note_time, n)
            committed = time.monotonic()
            connection.commit()
            sent, when = worker.recv()
            timing.expect("the message that was sent", sent, n)
            delays.append(1000 * (when - committed))
    return delays


def wake(bench: Bench) -> Samples:
    count = bench.settings.size(_WAKES)

    def one(_: str) -> Sample:
        near, far = PROCESSES.Pipe()
        with bench.database() as url, near, far:
            works = partial(_enqueue_singly, url, count, near), partial(_send, url, count, far)
            delays = together(works, bench.settings.limit / 2)[0]
        return {"p50 ms": timing.percentile(delays, 0.5), "longest ms": max(delays)}

    return bench.rounds(["worker"], one, most=1)


def _work(url: str) -> tuple[float, int, int]:
    """Be a worker until nothing is left. Returns the seconds, the calls and the undos."""
    with psycopg.connect(url, autocommit=True) as connection, Coordinator(url, [_staged, _async_step]):
        began = time.perf_counter()
        while connection.execute(_UNSETTLED).fetchall()[0][0]:
            time.sleep(_POLL)
        seconds = time.perf_counter() - began
    return seconds, workloads.done.count, workloads.undone.count


def _enqueue(url: str, count: int) -> None:
    with Coordinator(url, [_staged], background=False) as coordinator, psycopg.connect(url) as connection:
        coordinator.recover()  # creates the tables
        for n in range(count):
            coordinator.enqueue(connection, _staged, str(n))


def outbox(bench: Bench) -> Samples:
    count = bench.settings.size(MESSAGES)

    def one(_: str) -> Sample:
        with bench.database() as url:
            isolated(_enqueue, url, count)
            seconds, sent, _undone = isolated(_work, url, limit=bench.settings.limit)
            timing.expect("calls and commits", (sent, scalar(url, _IN_STATE, "committed")), (count, count))
        return {"sagas/s": count / seconds}

    return bench.rounds(["worker"], one, most=1)


def _abandon(url: str, count: int, callers: int, lease: float) -> None:
    """Leave so many sagas open, each with steps to undo, and die."""

    async def leave_open(turns: asyncio.Semaphore, all_open: asyncio.Barrier) -> None:
        await turns.acquire()
        async with coordinator.saga(resume_within=0):
            for n in range(_STEPS_DONE):
                await _async_step(str(n))
            turns.release()
            await all_open.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    async def open_all() -> None:
        turns, all_open = asyncio.Semaphore(callers), asyncio.Barrier(count)
        await asyncio.gather(*(leave_open(turns, all_open) for _ in range(count)))

    coordinator = Coordinator(url, [_async_step], lease=lease, background=False)
    asyncio.run(open_all())


def recovery(bench: Bench) -> Samples:
    """The clock starts once the last lease has run out."""
    count, lease = bench.settings.size(ABANDONED), bench.settings.size(5)

    def one(_: str) -> Sample:
        with bench.database() as url:
            owner = PROCESSES.Process(target=_abandon, args=(url, count, bench.settings.callers, lease), daemon=True)
            owner.start()
            owner.join()
            timing.expect("the end of the owner", owner.exitcode, -signal.SIGKILL)
            timing.expect("abandoned sagas", scalar(url, _IN_STATE, "open"), count)
            time.sleep(lease)
            seconds, _done, undone = isolated(_work, url, limit=bench.settings.limit)
            timing.expect("undos and aborts", (undone, scalar(url, _IN_STATE, "aborted")), (count * _STEPS_DONE, count))
        return {"sagas/s": count / seconds}

    return bench.rounds(["worker"], one, most=1)
