"""The calls that a workflow's concurrent tasks have under way.

A recorded call is answered at once. Left alone, one task would race ahead to a new call while another
had yet to repeat its own, and that would look like a divergence.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..._rules import workflows
from ..._rules.state import Op
from ..core.steps import Procedure, WouldBlock
from .state import Session

_CATCH_UP = 1.0  # seconds to wait for the other tasks to repeat one more call
_LONGEST_CATCH_UP = 300.0  # it is longer by the time that they took before


class Tasks:
    are_stopped = False

    def __init__(self, session: Session, concurrent: bool) -> None:
        self._session, self._execution = session, session.execution
        self._may_catch_up = concurrent
        self._in_flight = self._waiting = 0  # its calls under way, and those of them that wait for the others

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self._execution.lock:
            self._in_flight += 1
        try:
            yield
        finally:
            with self._execution.lock:
                self._in_flight -= 1
                self._execution.changed.fire()

    def skipped(self) -> Op | None:
        """The first recorded write that this run has not repeated, and must."""
        with self._execution.lock:
            return next((op for op in self._session.unmatched if not op.void), None)

    @property
    def are_at_work(self) -> bool:
        return self._in_flight > self._waiting

    def patience(self, op: Op) -> float:
        """How long to wait for a task to make this call again."""
        workflow = self._execution.saga.workflow
        return min(_CATCH_UP + (workflows.time_into_run(workflow, op) if workflow else 0.0), _LONGEST_CATCH_UP)

    def others_catch_up(self) -> Procedure[bool]:
        """Wait until one more recorded write is repeated. Once that has been in vain, nothing waits for it again."""
        execution, left = self._execution, len(self._session.unmatched)
        if not (skipped := self.skipped()):
            return self._may_catch_up
        patience = self.patience(skipped)
        deadline = execution.deadline(patience)
        while self._may_catch_up and not self.are_stopped:
            seen = execution.changed.count
            if len(self._session.unmatched) < left:
                return True
            if self._in_flight > self._waiting + 1:  # one of them is still finding out what became of its call
                deadline = execution.deadline(patience)
            if execution.now() >= deadline.at:
                self._may_catch_up = False
                break
            self._waiting += 1
            try:
                yield from execution.pause(seen, deadline.at, on_others=True)
            except WouldBlock:
                break
            finally:
                self._waiting -= 1
        return False

    def finish(self) -> Procedure[None]:
        """Wait for the replies to the calls under way."""
        self.are_stopped = True
        while True:
            seen = self._execution.changed.count
            if not (self._in_flight and self._execution.may_record):
                return
            yield from self._execution.pause(seen, self._execution.now() + _CATCH_UP)
