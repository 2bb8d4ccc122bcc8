"""The cost of handing one resource to the next saga in its queue, in one process and across several."""

from __future__ import annotations

import asyncio
import ctypes
import time
from collections.abc import Callable
from functools import partial
from threading import Barrier
from typing import NamedTuple

import psycopg

from benchmarks import timing
from saga import Call, Coordinator, effect

from . import workloads
from .bench import Bench, Sample, Samples
from .isolation import PROCESSES, together

WAITERS = (20, 200, 2000)
FLEETS = (1, 4)  # processes
_LEAST = 100  # hand-overs to time, so a short queue forms several times
_QUEUED = "SELECT count(DISTINCT uid) FROM saga_places"


class Crowd(NamedTuple):
    url: str
    queues: list[int]  # the waiters in each, one queue after another; the first is a warm-up
    processes: int
    barrier: Barrier  # of the waiters' processes and the holder's
    served: ctypes.c_long  # in shared memory


@effect(idempotent=True, writes="seat", wait=3600)
async def take() -> None:
    pass


@take.compensate(idempotent=True)
def _give_back(call: Call, result: None) -> None:
    pass


def _hold(crowd: Crowd) -> float:
    """Keep the resource until all are queued. Returns the seconds from letting go until all had committed."""

    async def hold(waiters: int) -> float:
        async with coordinator.saga(workloads.new_id()):
            await take()
            crowd.barrier.wait()
            while direct.execute(_QUEUED).fetchall()[0][0] <= waiters:
                await asyncio.sleep(0.02)
            began = time.perf_counter()
        crowd.barrier.wait()
        return time.perf_counter() - began

    with Coordinator(crowd.url, [take]) as coordinator, psycopg.connect(crowd.url, autocommit=True) as direct:
        return sum([asyncio.run(hold(waiters)) for waiters in crowd.queues][1:])


def _wait(crowd: Crowd, process: int) -> float:
    """Be this process's share of the waiters. Returns the CPU seconds that they took, with their joining the queue."""

    async def waiter() -> None:
        async with coordinator.saga(workloads.new_id()):
            await take()
            served = crowd.served.value
            await asyncio.sleep(0)  # another saga that also held the resource would now lose a count
            crowd.served.value = served + 1

    async def queue(waiters: int) -> float:
        crowd.barrier.wait()
        began = time.process_time()
        await asyncio.gather(*(waiter() for _ in range(process, waiters, crowd.processes)))
        crowd.barrier.wait()
        return time.process_time() - began

    with Coordinator(crowd.url, [take]) as coordinator:
        return sum([asyncio.run(queue(waiters)) for waiters in crowd.queues][1:])


def trial(url: str, waiters: int, processes: int, repeats: int, limit: float) -> Sample:
    queues, count = [processes, *[waiters] * repeats], waiters * repeats
    crowd = Crowd(url, queues, processes, PROCESSES.Barrier(processes + 1), PROCESSES.RawValue("l"))
    works: list[Callable[[], float]] = [partial(_hold, crowd), *(partial(_wait, crowd, n) for n in range(processes))]
    seconds, *cpu = together(works, limit)
    timing.expect("sagas that had the resource to themselves", crowd.served.value, sum(queues))
    return {"hand-over ms": 1000 * seconds / count, "CPU ms": 1000 * sum(cpu) / count}


def name(waiters: int, processes: int) -> str:
    return f"{waiters} in {processes}"


def hand_over(bench: Bench) -> Samples:
    settings = bench.settings
    crowds = {name(full, fleet): (settings.size(full), fleet) for fleet in FLEETS for full in WAITERS}

    def one(name: str) -> Sample:
        waiters, processes = crowds[name]
        with bench.database() as url:
            return trial(url, waiters, processes, max(settings.size(_LEAST) // waiters, 1), settings.limit / 2)

    return bench.rounds(list(crowds), one, most=1)
