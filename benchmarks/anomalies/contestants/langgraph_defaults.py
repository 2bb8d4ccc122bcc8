"""An entrypoint of tasks, with a checkpointer. An order that was cut short is resumed. No task is retried."""

from contextlib import contextmanager

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.func import entrypoint, task

from ..api import send

step = task(send)


def workflow(given):
    for tool in given["steps"]:
        step(tool, given["order"]).result()
    return "committed"


@contextmanager
def serve(servers):
    def run(order, steps, item):
        config = {"configurable": {"thread_id": order}}
        return graph.invoke(None if saver.get(config) else {"order": order, "steps": steps}, config)

    with PostgresSaver.from_conn_string(servers.database) as saver:
        saver.setup()
        graph = entrypoint(checkpointer=saver)(workflow)
        yield run
