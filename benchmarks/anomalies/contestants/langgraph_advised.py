"""Idempotent tasks with a retry policy, synchronous checkpoints and compensation.

The library does not order one thread against another, so orders of one item take a lock that outlives a crash.
A task that cannot be made idempotent takes one too, for good, so a resumed workflow does not send it again.
"""

import time
from contextlib import contextmanager
from uuid import uuid4

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy

from ..api import ATTEMPTS, IRREVERSIBLE, KEYS, PAUSE, PROBE, PUBLIC, UNDO, NeedsPerson
from .careful import attempt, safest_first

TAKE = "INSERT INTO locks VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET name = locks.name RETURNING holder"


@contextmanager
def serve(servers):
    @task(retry_policy=RetryPolicy(PAUSE, backoff_factor=1, max_attempts=ATTEMPTS, jitter=False))
    def step(tool, order, invocation):
        safe = KEYS or PROBE or db.execute(TAKE, [f"{order}/{tool}", invocation]).fetchone() == (invocation,)
        return attempt(tool, order) if safe else "unknown"

    def workflow(given):
        order, steps, invocation = given["order"], given["steps"], uuid4().hex
        landed = []
        for tool in safest_first(steps):
            outcome = step(tool, order, invocation).result()
            if outcome in ("done", "partial"):
                landed.append(tool)
            if outcome == "done":
                continue
            if outcome == "unknown" or any(it in IRREVERSIBLE or it in PUBLIC for it in landed):
                raise NeedsPerson(f"{tool} is {outcome}, after {landed}")
            for undo in [UNDO[it] for it in reversed(landed) if it in UNDO]:
                if step(undo, order, invocation).result() != "done":
                    raise NeedsPerson(f"{undo} is not confirmed")
            return "aborted"
        return "committed"

    def run(order, steps, item):
        config = {"configurable": {"thread_id": order}}
        while item and db.execute(TAKE, [item, order]).fetchone() != (order,):
            time.sleep(1)
        try:
            given = None if saver.get(config) else {"order": order, "steps": steps}
            return graph.invoke(given, config, durability="sync")
        finally:
            db.execute("DELETE FROM locks WHERE holder = %s", [order])

    db = psycopg.connect(servers.database, autocommit=True)
    db.execute("CREATE TABLE IF NOT EXISTS locks (name text PRIMARY KEY, holder text)")
    with PostgresSaver.from_conn_string(servers.database) as saver:
        saver.setup()
        graph = entrypoint(checkpointer=saver)(workflow)
        yield run
