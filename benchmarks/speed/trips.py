"""What a workflow, or an idle worker, asks of the database. Round trips are counted at a proxy."""

from __future__ import annotations

import time
from functools import partial
from itertools import pairwise
from statistics import median_low

import psycopg

from benchmarks import timing
from benchmarks.proxy import Proxy

from . import peers, workloads
from .bench import Bench, Sample, Samples
from .isolation import isolated
from .throughput import SYNC, Contestant
from .workloads import STEPS, Workload

_CALLS = 3
_KINDS = {
    "plain": Workload(["step"] * _CALLS),
    "resources": Workload(["reserve"] * _CALLS),
    "keys": Workload(["keyed"] * _CALLS),
    "transactional": Workload(["transactional"] * _CALLS),
    "in a turn": Workload(["step"] * _CALLS, in_turn=True),
    "in a turn, resources": Workload(["reserve"] * _CALLS, in_turn=True),
}
THREE_CALLS: dict[str, Contestant] = {
    **{name: partial(workloads.sagas, kind) for name, kind in _KINDS.items()},
    **{f"{name}, no id": partial(workloads.sagas, kind._replace(own_id=False)) for name, kind in _KINDS.items()},
    "dbos, three steps": partial(peers.dbos, steps=_CALLS),
    "dbos, three steps, no ping": partial(peers.dbos, steps=_CALLS, ping=False),
    "dbos, three transactions": partial(peers.dbos_transactions, steps=_CALLS),
}
_FIVE_CALLS = ("steps", "order", "turn", "dbos", "langgraph")
_RUNS = 7
# A transaction gets an id only if it writes, so the next id counts the commits that write.
_WRITTEN = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, (pg_current_wal_insert_lsn() - '0/0')::bigint"


def count(contestant: Contestant, url: str, calls: int) -> Sample:
    marks: list[tuple[int, int]] = []

    def run(_: int) -> None:
        before = workloads.done.count
        workflow()
        timing.expect("steps that ran", workloads.done.count - before, calls)
        marks.extend(direct.execute(_WRITTEN))

    with Proxy(url) as proxy, psycopg.connect(url, autocommit=True) as direct, contestant(proxy.url, 1) as (workflow,):
        round_trips = proxy.count(run, _RUNS)
    commits, wal = (
        median_low(after - before for before, after in pairwise(column))
        for column in zip(*marks[-_RUNS - 1 :], strict=True)
    )
    return {"round trips": round_trips, "commits": commits, "WAL kB": wal / 1000}


def trips(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        contestant, calls = (THREE_CALLS[name], _CALLS) if name in THREE_CALLS else (SYNC[name], STEPS)
        with bench.database() as url:
            return isolated(count, contestant, url, calls, limit=bench.settings.limit)

    return bench.rounds([*THREE_CALLS, *_FIVE_CALLS], one, most=1)


def _idle_trial(name: str, url: str, seconds: float) -> Sample:
    with Proxy(url) as proxy, SYNC[name](proxy.url, 1) as (workflow,):
        workflow()
        time.sleep(seconds / 4)
        before = proxy.round_trips
        time.sleep(seconds)
        return {"round trips/s": (proxy.round_trips - before) / seconds}


def idle(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        with bench.database() as url:
            return isolated(_idle_trial, name, url, 2.5 * bench.settings.seconds)

    return bench.rounds(["steps", "dbos"], one, most=1)
