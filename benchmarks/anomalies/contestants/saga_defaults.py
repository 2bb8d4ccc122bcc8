"""Bare effects. Saying nothing declares that a reply with no sign of trouble is true, and that orders share nothing."""

from contextlib import contextmanager, suppress

from saga import Coordinator, effect

from ..api import TIMEOUT, send
from .saga_answer import IN_RECEIPT, answer


@effect
def step(tool: str, order: str) -> str:
    return send(tool, order)


@contextmanager
def serve(servers):
    def run(order, steps, item):
        with suppress(*IN_RECEIPT), coordinator.saga(order, resume_within=10 * TIMEOUT):
            for tool in steps:
                step(tool, order)
        return answer(coordinator, order)

    with Coordinator(servers.database, [step], lease=TIMEOUT) as coordinator:
        yield run
