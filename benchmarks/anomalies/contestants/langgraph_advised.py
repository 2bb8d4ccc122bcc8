"""Idempotent tasks with a retry policy, synchronous checkpoints and compensation.

The library does not order one thread against another, so orders of one item take a lock that outlives a crash.
"""

import time
from contextlib import contextmanager

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy

from ..api import ATTEMPTS, IRREVERSIBLE, PAUSE, PUBLIC, UNDO, NeedsPerson
from .careful import attempt, safest_first

step = task(retry_policy=RetryPolicy(PAUSE, backoff_factor=1, max_attempts=ATTEMPTS, jitter=False))(attempt)
TAKE = "INSERT INTO locks VALUES (%s, %s) ON CONFLICT (item) DO UPDATE SET item = locks.item RETURNING holder"


def workflow(given):
    order, steps = given["order"], given["steps"]
    landed = []
    for tool in safest_first(steps):
        outcome = step(tool, order).result()
        if outcome in ("done", "partial"):
            landed.append(tool)
        if outcome == "done":
            continue
        if outcome == "unknown" or any(it in IRREVERSIBLE or it in PUBLIC for it in landed):
            raise NeedsPerson(f"{tool} is {outcome}, after {landed}")
        for undo in [UNDO[it] for it in reversed(landed) if it in UNDO]:
            if step(undo, order).result() != "done":
                raise NeedsPerson(f"{undo} is not confirmed")
        return "aborted"
    return "committed"


@contextmanager
def serve(servers):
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
    db.execute("CREATE TABLE IF NOT EXISTS locks (item text PRIMARY KEY, holder text)")
    with PostgresSaver.from_conn_string(servers.database) as saver:
        saver.setup()
        graph = entrypoint(checkpointer=saver)(workflow)
        yield run
