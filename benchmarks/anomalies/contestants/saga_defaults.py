"""Bare effects. Saying nothing declares that any reply is a success, and that no two orders share anything."""

from contextlib import contextmanager, suppress

from saga import Coordinator, SagaError, effect

from ..api import TIMEOUT, send
from .saga_answer import answer


@effect
def step(tool: str, order: str) -> str:
    return send(tool, order)


@contextmanager
def serve(servers):
    def run(order, steps, item):
        with suppress(SagaError), coordinator.saga(order):
            for tool in steps:
                step(tool, order)
        return answer(coordinator, order)

    with Coordinator(servers.database, [step], lease=TIMEOUT) as coordinator:
        yield run
