"""The steps in the order in which they were asked for, in one saga."""

from contextlib import contextmanager, suppress

from saga import Coordinator

from ..api import TIMEOUT
from .saga_answer import IN_RECEIPT, answer
from .saga_effects import EFFECTS


@contextmanager
def serve(servers):
    def run(order, steps, item):
        with suppress(*IN_RECEIPT), coordinator.saga(order, touches=item or (), resume_within=10 * TIMEOUT):
            for tool in steps:
                EFFECTS[tool](order, item)
        return answer(coordinator, order)

    with Coordinator(servers.database, EFFECTS.values(), lease=TIMEOUT) as coordinator:
        yield run
