"""What a large or long-used journal does to the database: throughput, query plans and bloat."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psycopg

from benchmarks import timing
from saga import Coordinator, effect
from saga.stores import schema

from . import workflow
from .bench import Bench, Sample, Samples, configure, isolated, scalar
from .throughput import threads_trial

_CHUNK = 50_000
_SPACING = 80  # milliseconds between stored sagas, so a million span a day


@effect(transactional=True, key="order:{n}")
def _keyed(n: int) -> None:
    """Leaves a business key, and a token in the inbox."""


_EFFECTS = (*workflow.EFFECTS, _keyed)


def _fill(bench: Bench, url: str, count: int) -> None:
    """Run one saga that has rows in every table, and copy those rows under other uids."""
    with Coordinator(url, _EFFECTS, background=False) as coordinator, psycopg.connect(url, autocommit=True) as db:
        with coordinator.saga() as s:
            for n in range(workflow.STEPS - 1):
                workflow.step(n)
            _keyed(0)
        # A uid starts with its time. These come before the original's, as an older saga's would.
        uid = f"lpad(to_hex({int(s.id[:12], 16)} - ({count} - n) * {_SPACING}), 12, '0') || left(md5(n::text), 20)"
        changed = {"id": "copy.uid", "uid": "copy.uid", "digest": "encode(sha256(copy.uid::bytea), 'hex')"}
        for first in range(1, count, _CHUNK):
            last = min(first + _CHUNK, count) - 1
            for table in (it for it in schema.metadata.sorted_tables if "uid" in it.c):
                names = [column.name for column in table.c]
                db.execute(
                    f"INSERT INTO {table.name} ({', '.join(names)})"
                    f" SELECT {', '.join(changed.get(name, f't.{name}') for name in names)}"
                    f" FROM (SELECT {uid} AS uid FROM generate_series({first}, {last}) n) copy, {table.name} t"
                    " WHERE t.uid = %s ORDER BY copy.uid",
                    [s.id],
                )
            bench.say(f"  stored {last + 1:,} of {count:,} sagas")
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")
        copy = coordinator.receipt(scalar(url, "SELECT min(id) FROM saga_sagas"))
        timing.expect("a stored saga", (copy.state, len(copy.operations)), ("committed", workflow.STEPS))
        timing.expect("stored sagas", scalar(url, "SELECT count(*) FROM saga_sagas"), count)


@contextmanager
def _filled(bench: Bench) -> Iterator[tuple[str, int]]:
    with bench.database() as url:
        _fill(bench, url, count := bench.size(1_000_000))
        yield url, count


def stored(bench: Bench) -> Samples:
    load = bench.settings.callers, bench.settings.seconds

    def one(name: str) -> Sample:
        with bench.database() as empty:
            url, sagas = (full, count) if name == "full" else (empty, 0)
            return isolated(threads_trial, "saga", url, *load) | {"stored": sagas}

    with _filled(bench) as (full, count):
        return bench.rounds(["full", "empty"], one)


_EXPLAINED = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
    "auto_explain.log_buffers": "on",
    "auto_explain.log_format": "json",
}
_REPEATS = 12  # enough for the driver to prepare a statement, and for the server to try a generic plan


def _hot_paths(url: str) -> None:
    with Coordinator(url, _EFFECTS, background=False) as coordinator:
        for n in range(1, _REPEATS + 1):
            with coordinator.saga(f"hot-{n}") as s:
                workflow.step(n)
                _keyed(n)
                s.suspend(3600)
            with coordinator.resume(s.id):
                key = workflow.step(n).key
            coordinator.report(key, n)
            coordinator.receipt(s.id)
            with psycopg.connect(url) as connection:
                coordinator.enqueue(connection, workflow.staged, n)
            coordinator.recover()
            coordinator.recover()  # with nothing due, as an idle worker


def _nodes(plan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield plan
    for child in plan.get("Plans", ()):
        yield from _nodes(child)


def explained(log: str) -> list[dict[str, Any]]:
    """From auto_explain's log, each query on our tables: its ways into them, and its costliest run."""
    queries: dict[str, dict[str, Any]] = {}
    for match in re.finditer(r"duration: ([\d.]+) ms +plan:\s+", log):
        entry, _ = json.JSONDecoder().raw_decode(log, match.end())
        plan, text = entry["Plan"], " ".join(entry["Query Text"].split())
        nodes = [it for it in _nodes(plan) if it.get("Relation Name", it.get("Index Name", "")).startswith("saga_")]
        if not any(it.get("Relation Name") in schema.metadata.tables for it in nodes):
            continue
        query = queries.setdefault(text, {"query": text, "runs": 0, "access": [], "buffers": -1})
        access = {
            f"{it.get('Operation', it['Node Type'])} on {it.get('Index Name') or it['Relation Name']}" for it in nodes
        }
        query.update(runs=query["runs"] + 1, access=sorted({*query["access"], *access}))
        buffers = max(it["Shared Hit Blocks"] + it["Shared Read Blocks"] for it in _nodes(plan))
        if buffers > query["buffers"]:
            query.update(buffers=buffers, ms=float(match[1]), plan=plan)
    return list(queries.values())


def plans(bench: Bench) -> Samples:
    """The server explains what the product really sends, so no query is restated here."""

    def one(_: str) -> Sample:
        with _filled(bench) as (url, count):
            configure(url, _EXPLAINED)
            before = len(bench.cluster.log())
            isolated(_hot_paths, url)
            queries = explained(bench.cluster.log()[before:])
        if not queries:
            raise timing.WrongResult("the server logged no plans")
        return {
            "most buffers": max(query["buffers"] for query in queries),
            "sequential scans": sum(way.startswith("Seq Scan") for query in queries for way in query["access"]),
            "stored": count,
            "queries": queries,
        }

    return bench.rounds(["saga"], one, most=1)


_RATE = 200  # sagas a second
_PRUNES = 30
_KEPT = 0.1  # of the run's length
_TABLES = """
SELECT sum(pg_table_size(relid)) / 2^20, sum(pg_indexes_size(relid)) / 2^20, sum(n_dead_tup)::bigint,
    100 * sum(n_tup_hot_upd)::float8 / greatest(sum(n_tup_upd), 1), sum(autovacuum_count)::bigint
FROM pg_stat_user_tables"""
_TABLE_FIGURES = ("tables MiB", "indexes MiB", "dead rows", "HOT updates %", "autovacuums")


def _bloat_trial(url: str, callers: int, seconds: int) -> Sample:
    def caller(number: int) -> None:
        for n in range(number, seconds * _RATE, callers):
            if (now := time.perf_counter() - began) > seconds:
                return
            time.sleep(max(n / _RATE - now, 0))
            workflow.run(coordinator)

    def look() -> Sample:
        figures = dict(zip(_TABLE_FIGURES, db.execute(_TABLES).fetchall()[0], strict=True))
        size = figures["tables MiB"] + figures["indexes MiB"]
        return {"seconds": time.perf_counter() - began, "MiB": size, **figures}

    series, pruned = [], 0
    with Coordinator(url, workflow.EFFECTS) as coordinator, psycopg.connect(url, autocommit=True) as db:
        coordinator.recover()  # creates the tables
        began = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            load = pool.map(caller, range(callers))
            for n in range(1, _PRUNES + 1):
                time.sleep(max(began + seconds * n / _PRUNES - time.perf_counter(), 0))
                pruned += coordinator.prune(seconds * _KEPT, keep_ids=seconds * _KEPT).ids
                series.append(look())
            list(load)
        sagas, last = workflow.done.count // workflow.STEPS, look()
        timing.expect("sagas kept or pruned", scalar(url, "SELECT count(*) FROM saga_sagas") + pruned, sagas)
        db.execute("VACUUM FULL")
        compact = look()["MiB"]
    return {
        "size / compacted size": last["MiB"] / compact,
        "size / size at half time": last["MiB"] / series[_PRUNES // 2 - 1]["MiB"],
        "sagas/s": sagas / last["seconds"],
        **last,
        "series": series,
    }


def bloat(bench: Bench) -> Samples:
    """A steady load with regular pruning, under the server's default autovacuum, which looks once a minute."""

    def one(_: str) -> Sample:
        with bench.database() as url:
            return isolated(_bloat_trial, url, bench.settings.callers, bench.size(600, least=1))

    return bench.rounds(["saga"], one, most=1)
