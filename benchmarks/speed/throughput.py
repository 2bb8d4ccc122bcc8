"""Workflows a second, their latency, and what each asks of the database."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psycopg

from benchmarks import timing

from . import floor, peers, workflow
from .bench import COUNTED, Bench, Sample, Samples, isolated
from .workflow import STEPS, AsyncWorkflows, Workflows

EVERYONE = ("saga", "dbos", "langgraph", "floor")
RATE = "workflows/s"

_SYNC: dict[str, Callable[..., Any]] = {
    "saga": workflow.sagas,
    "saga, keyless": partial(workflow.sagas, each=workflow.keyless),
    "saga, staged": partial(workflow.sagas, each=workflow.staged),
    "saga, own ids": partial(workflow.sagas, own_id=True),
    "dbos": peers.dbos,
    "dbos, no ping": partial(peers.dbos, ping=False),
    "dbos, WAL": peers.dbos_in_wal_mode,
    "langgraph": peers.langgraph,
    "floor": floor.appends,
}
_ASYNC: dict[str, Callable[..., Any]] = {
    "saga": workflow.async_sagas,
    "dbos": peers.async_dbos,
    "dbos, no ping": partial(peers.async_dbos, ping=False),
    "langgraph": peers.async_langgraph,
    "floor": floor.async_appends,
}
_WARM_UP = 0.2  # of the timed seconds


class _Lap:
    """One timed stretch. Each caller starts workflows until the deadline, and the clock stops after the last."""

    def __init__(self, seconds: float) -> None:
        self.latencies: list[float] = []
        self._steps, self._cpu, self._began = workflow.done.count, time.process_time(), time.perf_counter()
        self._deadline = self._began + seconds

    def goes_on(self, began: float) -> bool:
        """Record a workflow that has just ended."""
        now = time.perf_counter()
        self.latencies.append(now - began)
        return now < self._deadline

    def sample(self) -> Sample:
        seconds, cpu, count = time.perf_counter() - self._began, time.process_time() - self._cpu, len(self.latencies)
        timing.expect("steps that ran", workflow.done.count - self._steps, count * STEPS)
        timing.expect("steps that were undone", workflow.undone.count, 0)
        return {
            RATE: count / seconds,
            "p50 ms": 1000 * timing.percentile(self.latencies, 0.5),
            "p99 ms": 1000 * timing.percentile(self.latencies, 0.99),
            "client CPU ms/workflow": 1000 * cpu / count,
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


def warm_and_time(workflows: Workflows, seconds: float) -> Sample:
    workflows[0]()  # it may create the tables
    _on_threads(workflows, seconds * _WARM_UP)
    return _on_threads(workflows, seconds)


def threads_trial(name: str, url: str, callers: int, seconds: float) -> Sample:
    with _SYNC[name](url, callers) as workflows:
        return warm_and_time(workflows, seconds)


def tasks_trial(name: str, url: str, callers: int, seconds: float) -> Sample:
    async def trial() -> Sample:
        async with _ASYNC[name](url, callers) as workflows:
            await workflows[0]()
            await _on_tasks(workflows, seconds * _WARM_UP)
            return await _on_tasks(workflows, seconds)

    return asyncio.run(trial())


def race(
    bench: Bench,
    contestants: Sequence[str] = EVERYONE,
    *,
    trial: Callable[[str, str, int, float], Sample] = threads_trial,
    alone: bool = False,
    slow: bool = False,
    sqlite: bool = False,
) -> Samples:
    settings = bench.settings
    parameters = {"commit_delay": settings.commit_delay, "commit_siblings": 0} if slow else {}

    def one(name: str) -> Sample:
        with bench.sqlite() if sqlite else bench.database(parameters) as url:
            return isolated(trial, name, url, 1 if alone else settings.callers, settings.seconds)

    return bench.rounds(contestants, one)


# A transaction gets an id only if it writes, so the next id counts the commits that wait for the disk.
_WORK = """
SELECT coalesce(sum(calls), 0)::bigint, pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
    (pg_current_wal_insert_lsn() - '0/0')::bigint
FROM pg_stat_statements JOIN pg_database ON dbid = oid WHERE datname = current_database()"""


def _server_work(url: str, during: Callable[[], Any]) -> tuple[Any, list[int]]:
    """What `during` returns, and the statements, commits and bytes of WAL that the server counted meanwhile."""
    with psycopg.connect(url, autocommit=True, options="-c pg_stat_statements.track=none") as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        (before,) = connection.execute(_WORK).fetchall()
        result = during()
        (after,) = connection.execute(_WORK).fetchall()
    return result, [new - old for old, new in zip(before, after, strict=True)]


def counting_trial(name: str, url: str, callers: int, seconds: float) -> Sample:
    with _SYNC[name](url, callers) as workflows:
        workflows[0]()
        _on_threads(workflows, seconds * _WARM_UP)
        sample, work = _server_work(url, partial(_on_threads, workflows, seconds))
    names = ("statements/workflow", "commits/workflow", "WAL bytes/workflow")
    return {name: amount / sample["workflows"] for name, amount in zip(names, work, strict=True)}


def counts(bench: Bench, *, alone: bool) -> Samples:
    def one(name: str) -> Sample:
        with bench.database(COUNTED) as url:
            return isolated(counting_trial, name, url, 1 if alone else bench.settings.callers, bench.settings.seconds)

    return bench.rounds([*EVERYONE, "saga, keyless", "saga, staged", "saga, own ids"], one, most=1)


def _idle_trial(name: str, url: str, seconds: float) -> Sample:
    with _SYNC[name](url, 1) as workflows:
        workflows[0]()
        time.sleep(seconds * _WARM_UP)
        _, (statements, commits, _) = _server_work(url, partial(time.sleep, seconds))
    return {"statements/s": statements / seconds, "commits/s": commits / seconds, "seconds": seconds}


def idle(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        with bench.database(COUNTED) as url:
            return isolated(_idle_trial, name, url, bench.size(30, least=2))

    return bench.rounds(["saga", "dbos"], one, most=1)
