"""The steps in the order in which they were asked for, in one saga."""

from contextlib import contextmanager, suppress

from saga import Coordinator, SagaError

from .saga_answer import LEASE, answer
from .saga_effects import EFFECTS


@contextmanager
def serve(servers):
    def run(order, steps, item):
        with suppress(SagaError), coordinator.saga(order, touches=item or ()):
            for tool in steps:
                EFFECTS[tool](order, item)
        return answer(coordinator, order)

    with Coordinator(servers.database, EFFECTS.values(), lease=LEASE) as coordinator:
        yield run
