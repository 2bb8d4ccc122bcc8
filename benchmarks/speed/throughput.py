"""Workflows a second, and their latency."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial

from benchmarks import timing
from benchmarks.proxy import Proxy

from . import peers, workloads
from .bench import Bench, Sample, Samples
from .isolation import isolated
from .workloads import STEPS, AsyncWorkflows, Workflows, Workload

Contestant = Callable[[str, int], AbstractContextManager[Workflows]]
AsyncContestant = Callable[[str, int], AbstractAsyncContextManager[AsyncWorkflows]]

RATE = "workflows/s"

_MAIN = {"steps": workloads.FIVE_STEPS, "order": workloads.ORDER, "turn": workloads.TURN}
SYNC: dict[str, Contestant] = {
    **{name: partial(workloads.sagas, workload) for name, workload in _MAIN.items()},
    "keyless": partial(workloads.sagas, Workload(["keyless"] * STEPS)),
    "staged": partial(workloads.sagas, Workload(["staged"] * STEPS)),
    "dbos": peers.dbos,
    "dbos, no ping": partial(peers.dbos, ping=False),
    "dbos, WAL": peers.dbos_in_wal_mode,
    "langgraph": peers.langgraph,
}
_ASYNC: dict[str, AsyncContestant] = {
    **{name: partial(workloads.async_sagas, workload) for name, workload in _MAIN.items()},
    "dbos": peers.async_dbos,
    "dbos, no ping": partial(peers.async_dbos, ping=False),
    "langgraph": peers.async_langgraph,
}
_WARM_UP = 0.2  # of the timed seconds


class _Lap:
    """One timed stretch. Each caller starts workflows until the deadline, and the clock stops after the last."""

    def __init__(self, seconds: float) -> None:
        self.latencies: list[float] = []
        self._steps, self._undone = workloads.done.count, workloads.undone.count
        self._cpu, self._began = time.process_time(), time.perf_counter()
        self._deadline = self._began + seconds

    def goes_on(self, began: float) -> bool:
        """Record a workflow that has just ended."""
        now = time.perf_counter()
        self.latencies.append(now - began)
        return now < self._deadline

    def sample(self) -> Sample:
        seconds, cpu, count = time.perf_counter() - self._began, time.process_time() - self._cpu, len(self.latencies)
        timing.expect("steps that ran", workloads.done.count - self._steps, count * STEPS)
        timing.expect("steps that were undone", workloads.undone.count - self._undone, 0)
        return {
            RATE: count / seconds,
            "p50 ms": 1000 * timing.percentile(self.latencies, 0.5),
            "p99 ms": 1000 * timing.percentile(self.latencies, 0.99),
            "CPU ms": 1000 * cpu / count,
            "workflows": count,
        }


def _on_threads(workflows: Workflows, seconds: float) -> Sample:
    def caller(run: Callable[[], object]) -> None:
        while True:
            began = time.perf_counter()
            run()
            if not lap.goes_on(began):
                return

    lap = _Lap(seconds)
    with ThreadPoolExecutor(len(workflows)) as pool:
        list(pool.map(caller, workflows))
    return lap.sample()


async def _on_tasks(workflows: AsyncWorkflows, seconds: float) -> Sample:
    async def caller(run: Callable[[], Awaitable[object]]) -> None:
        while True:
            began = time.perf_counter()
            await run()
            if not lap.goes_on(began):
                return

    lap = _Lap(seconds)
    await asyncio.gather(*map(caller, workflows))
    return lap.sample()


def threads_trial(contestant: Contestant, url: str, callers: int, seconds: float) -> Sample:
    with contestant(url, callers) as workflows:
        workflows[0]()  # it may create the tables
        _on_threads(workflows, seconds * _WARM_UP)
        return _on_threads(workflows, seconds)


def tasks_trial(contestant: AsyncContestant, url: str, callers: int, seconds: float) -> Sample:
    async def trial() -> Sample:
        async with contestant(url, callers) as workflows:
            await workflows[0]()
            await _on_tasks(workflows, seconds * _WARM_UP)
            return await _on_tasks(workflows, seconds)

    return asyncio.run(trial())


@contextmanager
def _far_away(bench: Bench) -> Iterator[str]:
    with bench.database() as url, Proxy(url, bench.settings.latency / 1000) as proxy:
        yield proxy.url


def race(
    bench: Bench,
    contestants: Sequence[str],
    *,
    alone: bool = False,
    tasks: bool = False,
    far: bool = False,
    sqlite: bool = False,
    share: float = 1,
) -> Samples:
    """`share` is the part of the run's `seconds` that each trial takes."""
    settings = bench.settings
    load = 1 if alone else settings.callers, settings.seconds * share
    database = partial(_far_away, bench) if far else bench.sqlite if sqlite else bench.database
    earlier = settings.size(workloads.EARLIER_TURNS)
    on_threads = SYNC | {
        "later turn": partial(workloads.long_chats, earlier),
        "langgraph, later turn": partial(peers.langgraph, earlier=earlier),
    }

    def one(name: str) -> Sample:
        trial = partial(tasks_trial, _ASYNC[name]) if tasks else partial(threads_trial, on_threads[name])
        with database() as url:
            return isolated(trial, url, *load, limit=settings.limit + load[1])

    return bench.rounds(contestants, one)
