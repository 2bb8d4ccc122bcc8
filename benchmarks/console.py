"""How long the console's pages take on a large PostgreSQL journal: `python -m benchmarks.console [SAGAS]`."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from sqlalchemy import Engine, event
from starlette.testclient import TestClient

from benchmarks import postgres
from saga import Coordinator, Unresolved, effect
from saga.console import application
from saga.stores import schema

_TOKEN = "for-this-benchmark"
_SEARCHES = (
    *("q=order-5", "q=order-7777", "q=nothing", "q=order:1", "state=open", "state=aborted", "state=attention"),
    *("state=committed&age=day", "q=order&state=aborted", "q=order&age=hour", "q=order&state=attention"),
)


class Page(NamedTuple):
    path: str
    seconds: float  # the median
    rows: int  # the most that one step of any of its queries' plans read


@effect(stageable=False, key="order:{n}")
def _charge(n: int) -> int:
    return n


@effect(stageable=False)
def _wire() -> None:
    raise TimeoutError


def fill(url: str, count: int) -> None:
    """Run a saga that commits and one that is flagged, and copy their rows. One copy in a thousand is flagged."""
    with Coordinator(url, [_charge, _wire], background=False) as coordinator:
        with coordinator.saga("settled"):
            _charge(1)
        with coordinator.saga("flagged") as s:
            with suppress(Unresolved):
                _wire()
            s.commit_later(86400)
        coordinator.recover()
    changed = {"id": "'order-' || copy.n", "uid": "copy.uid", "digest": "encode(sha256(copy.uid::bytea), 'hex')"}
    with psycopg.connect(url, autocommit=True) as db:
        for id, original in db.execute("SELECT id, uid FROM saga_sagas").fetchall():
            # A uid starts with its time in milliseconds.
            began = f"lpad(to_hex({int(original[:12], 16)} - ({count + 1} - n) * 2000), 12, '0')"
            copies = f"SELECT n, {began} || left(md5(n::text), 20) AS uid FROM generate_series(1, {count}) n"
            for table in (it for it in schema.metadata.sorted_tables if "uid" in it.c):
                names = [column.name for column in table.c]
                db.execute(
                    f"INSERT INTO {table.name} ({', '.join(names)})"
                    f" SELECT {', '.join(changed.get(name, f't.{name}') for name in names)}"
                    f" FROM ({copies}) copy, {table.name} t WHERE t.uid = %s AND (mod(copy.n, 1000) = 0) = %s",
                    [original, id == "flagged"],
                )
        db.execute("ANALYZE")


def _rows(plan: dict[str, Any]) -> int:
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([int(own), *map(_rows, plan.get("Plans", ()))])


def measure(url: str, repeats: int = 15) -> Iterator[Page]:
    client = TestClient(
        application(url, token=_TOKEN), "http://localhost", headers={"Authorization": f"Bearer {_TOKEN}"}
    )
    client.get("/")
    queries: list[tuple[str, Any]] = []

    def note(connection: object, cursor: object, statement: str, parameters: Any, *_: object) -> None:
        queries.append((statement, parameters or None))

    event.listen(Engine, "before_cursor_execute", note)
    try:
        with psycopg.connect(url, autocommit=True) as db:
            [[uid]] = db.execute("SELECT uid FROM saga_sagas WHERE id = 'order-501'")
            searches = (f"/sagas?{it}" for it in (*_SEARCHES, f"q={uid}-1-0", f"after={uid}"))
            for path in ("/", "/approvals", "/sagas", f"/sagas/{uid}", *searches):
                times = []
                for _ in range(repeats):
                    queries.clear()
                    start = time.perf_counter()
                    client.get(path).raise_for_status()
                    times.append(time.perf_counter() - start)
                plans = (db.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {it}", given).fetchall() for it, given in queries)
                yield Page(path, statistics.median(times), max(_rows(plan[0][0][0]["Plan"]) for plan in plans))
    finally:
        event.remove(Engine, "before_cursor_execute", note)


if __name__ == "__main__":
    with postgres.find_server({"fsync": False}) as server, postgres.fresh_database(server) as journal:
        fill(journal, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
        for page in measure(journal):
            print(f"{page.seconds * 1000:5.0f} ms {page.rows:9,} rows  {page.path}")
