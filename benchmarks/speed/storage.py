"""What a large or long-used journal does to the database: throughput, query plans and bloat."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg
from psycopg import sql

from benchmarks import timing
from saga import Coordinator, effect
from saga.stores import schema

from . import workloads
from .bench import Bench, Sample, Samples, scalar
from .isolation import isolated
from .throughput import SYNC, threads_trial

STORED = 100_000
_CHUNK = 50_000
_SPACING = 80  # milliseconds between stored sagas, so a million span a day


@effect(transactional=True, key="order:{n}")
def _keyed(n: int) -> None:
    """Leaves a business key, and a token in the inbox."""


_EFFECTS = (*workloads.EFFECTS.values(), _keyed)
_step, _staged = workloads.EFFECTS["step"], workloads.EFFECTS["staged"]


def _fill(bench: Bench, url: str, count: int) -> None:
    """Run one saga that has rows in every table, and copy those rows under other uids."""
    with Coordinator(url, _EFFECTS, background=False) as coordinator, psycopg.connect(url, autocommit=True) as db:
        with coordinator.saga() as s:
            for n in range(workloads.STEPS - 1):
                _step(str(n))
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
        timing.expect("a stored saga", (copy.state, len(copy.operations)), ("committed", workloads.STEPS))
        timing.expect("stored sagas", scalar(url, "SELECT count(*) FROM saga_sagas"), count)


_EXPLAINED = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
    "auto_explain.log_buffers": "on",
    "auto_explain.log_format": "json",
}
_LITERAL = re.compile(r"'[^']*'|-?\b\d+(?:\.\d+)?\b")
_LARGE = "SELECT array_agg(relname::text) FROM pg_class WHERE relkind = 'r' AND reltuples >= %s"
_REPEATS = 12  # enough for the driver to prepare a statement, and for the server to try a generic plan


def _hot_paths(url: str) -> None:
    with Coordinator(url, _EFFECTS, background=False) as coordinator:
        for n in range(1, _REPEATS + 1):
            with coordinator.saga(f"hot-{n}") as s:
                _step(str(n))
                _keyed(n)
                s.suspend(3600)
            with coordinator.resume(s.id):
                key = _step(str(n)).key
            coordinator.report(key, str(n))
            coordinator.receipt(s.id)
            workloads.run(coordinator, workloads.ORDER)
            workloads.run(coordinator, workloads.TURN, "hot")
            with psycopg.connect(url) as connection:
                coordinator.enqueue(connection, _staged, str(n))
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
        plan, text = entry["Plan"], _LITERAL.sub("?", " ".join(entry["Query Text"].split()))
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


def _plans(bench: Bench, url: str) -> Sample:
    """The server explains what the product really sends, so no query is restated here."""
    with psycopg.connect(url, autocommit=True) as connection:
        for name, value in _EXPLAINED.items():
            change = sql.SQL("ALTER DATABASE {} SET {} = {}")
            connection.execute(change.format(sql.Identifier(connection.info.dbname), sql.Identifier(name), str(value)))
    # Scanning is the right way into a table with next to no rows, such as that of the locks.
    scans = {f"Seq Scan on {table}" for table in scalar(url, _LARGE, 0.9 * bench.settings.size(STORED))}
    before = len(bench.cluster.log())
    isolated(_hot_paths, url)
    queries = explained(bench.cluster.log()[before:])
    if not queries:
        raise timing.WrongResult("the server logged no plans")
    return {
        "most buffers": max(query["buffers"] for query in queries),
        "sequential scans": sum(way in scans for query in queries for way in query["access"]),
        "queries explained": len(queries),
        "queries": queries,
    }


def stored(bench: Bench) -> Samples:
    load = bench.settings.callers, bench.settings.seconds / 2

    def one(name: str) -> Sample:
        with bench.database() as empty:
            return isolated(threads_trial, SYNC["steps"], full if name == "full" else empty, *load)

    with bench.database() as full:
        _fill(bench, full, bench.settings.size(STORED))
        return bench.rounds(["full", "empty"], one) | bench.rounds(["plans"], lambda _: _plans(bench, full), most=1)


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
            workloads.run(coordinator)

    def look() -> Sample:
        figures = dict(zip(_TABLE_FIGURES, db.execute(_TABLES).fetchall()[0], strict=True))
        size = figures["tables MiB"] + figures["indexes MiB"]
        return {"seconds": time.perf_counter() - began, "MiB": size, **figures}

    series, pruned = [], 0
    with workloads.coordinator_for(url) as coordinator, psycopg.connect(url, autocommit=True) as db:
        coordinator.recover()  # creates the tables
        began = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            load = pool.map(caller, range(callers))
            for n in range(1, _PRUNES + 1):
                time.sleep(max(began + seconds * n / _PRUNES - time.perf_counter(), 0))
                pruned += coordinator.prune(seconds * _KEPT, keep_ids=seconds * _KEPT).ids
                series.append(look())
            list(load)
        sagas, last = workloads.done.count // workloads.STEPS, look()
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
            return isolated(_bloat_trial, url, bench.settings.callers, bench.settings.size(600))

    return bench.rounds(["steps"], one, most=1)
