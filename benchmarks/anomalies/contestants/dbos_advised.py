"""Idempotent steps with retries, compensation in the workflow, and a partitioned queue for orders of one item.

A step that cannot be made idempotent must run at most once, so its workflow is not recovered after a crash.
"""

from contextlib import contextmanager

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

from ..api import ATTEMPTS, IRREVERSIBLE, KEYS, PAUSE, PROBE, PUBLIC, UNDO, NeedsPerson
from .careful import attempt, safest_first

step = DBOS.step(retries_allowed=True, max_attempts=ATTEMPTS, interval_seconds=PAUSE, backoff_rate=1)(attempt)


@DBOS.workflow(max_recovery_attempts=ATTEMPTS if KEYS or PROBE else 0)
def workflow(order, steps):
    landed = []
    for tool in safest_first(steps):
        outcome = step(tool, order)
        if outcome in ("done", "partial"):
            landed.append(tool)
        if outcome == "done":
            continue
        if outcome == "unknown" or any(it in IRREVERSIBLE or it in PUBLIC for it in landed):
            raise NeedsPerson(f"{tool} is {outcome}, after {landed}")
        for undo in [UNDO[it] for it in reversed(landed) if it in UNDO]:
            if step(undo, order) != "done":
                raise NeedsPerson(f"{undo} is not confirmed")
        return "aborted"
    return "committed"


def run(order, steps, item):
    with SetWorkflowID(order):
        if item is None:
            return DBOS.start_workflow(workflow, order, steps).get_result()
        with SetEnqueueOptions(queue_partition_key=item):
            return DBOS.enqueue_workflow("items", workflow, order, steps).get_result()


@contextmanager
def serve(servers):
    DBOS(config={"name": "shop", "system_database_url": servers.database, "enable_otlp": False})
    DBOS.launch()
    DBOS.register_queue("items", partition_concurrency=1)
    yield run
