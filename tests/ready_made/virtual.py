"""Running a ready-made effect on a virtual clock, so that hours pass at once."""

from contextlib import suppress

from saga import Retry, SagaError
from saga.testing import TestCoordinator

HOUR = 3600
FEW_POLLS = Retry(attempts=5, backoff=10, max_backoff=HOUR)


class LaterStepFailed(Exception):
    pass


class Run:
    """One saga, whose caller waits for nothing and leaves it to the workers."""

    def __init__(self, enter, effects):
        self.coordinator = enter(TestCoordinator(effects))

    def commit(self, plan):
        with suppress(SagaError), self.coordinator.saga("s") as s:
            with suppress(SagaError):
                plan()
            s.commit_later(1000 * HOUR)
        return self

    def abort(self, plan):
        with suppress(SagaError, LaterStepFailed), self.coordinator.saga("s"):
            with suppress(SagaError):
                plan()
            raise LaterStepFailed
        return self

    def down_for(self, seconds):
        """No process runs meanwhile, and the next knows only the journal."""
        self.coordinator.restart()
        self.coordinator.clock.sleep(seconds)
        return self

    def after(self, seconds):
        """The saga's state, whether it needs a person, and the state of its last operation."""
        self.coordinator.advance(seconds)
        self.receipt = self.coordinator.receipt("s")
        return self.receipt.state, self.receipt.needs_attention, self.receipt.operations[-1].state
