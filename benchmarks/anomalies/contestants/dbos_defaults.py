"""A workflow of steps. DBOS recovers it after a crash, and does not retry a step that raises."""

from contextlib import contextmanager

from dbos import DBOS, SetWorkflowID

from ..api import send

step = DBOS.step()(send)


@DBOS.workflow()
def workflow(order, steps):
    for tool in steps:
        step(tool, order)
    return "committed"


def run(order, steps, item):
    with SetWorkflowID(order):
        return DBOS.start_workflow(workflow, order, steps).get_result()


@contextmanager
def serve(servers):
    DBOS(config={"name": "shop", "system_database_url": servers.database, "enable_otlp": False})
    DBOS.launch()
    yield run
