"""Starts releases side by side, with one write for all of their intents."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from ..core.execution import Execution
from ..core.steps import Flush, Invoke, Procedure, Spawn, Step


class _Begun:
    """A procedure that has been run as far as its first step, and may go on in another thread or task.

    It has context variables of its own from the start, since one that it sets must be reset where it was set.
    """

    def __init__(self, procedure: Procedure[None]) -> None:
        self._procedure, self._context = procedure, copy_context()
        self.step: Step | None = None

    def advance(self, resume: Callable[[Any], Step] | None = None, answer: Any = None) -> None:
        self.step = None
        with suppress(StopIteration):
            self.step = self._context.run(resume or self._procedure.send, answer)

    def rest(self, error: BaseException | None = None) -> Procedure[None]:
        """If its first step is a flush, that has been made, or has raised `error`."""
        if error:
            self.advance(self._procedure.throw, error)
        elif isinstance(self.step, Flush):
            self.advance()
        while step := self.step:
            if isinstance(step, Invoke) and step.context is None:
                step.context = self._context.copy()
            try:
                answer = yield step
            except GeneratorExit:
                self.close()
                raise
            except BaseException as raised:
                self.advance(self._procedure.throw, raised)
            else:
                self.advance(answer=answer)

    def close(self) -> None:
        self._context.run(self._procedure.close)


def start(execution: Execution, tasks: list[Procedure[None]]) -> Procedure[None]:
    """A task that must ask something first, such as for a snapshot, writes its own intent. The last may run inline."""
    unstarted = [_Begun(task) for task in tasks]
    try:
        for task in unstarted:
            task.advance()
        if any(isinstance(task.step, Flush) for task in unstarted):
            yield from execution.flush()
        while unstarted:
            yield Spawn(unstarted.pop(0).rest(), alone=not unstarted)
    except GeneratorExit:
        for task in unstarted:
            task.close()
        raise
    except BaseException as error:
        for task in unstarted:
            if task.step is None:
                task.advance()
            if isinstance(task.step, Flush):  # so that it records that nothing was sent
                with suppress(type(error)):
                    yield from task.rest(error)
            else:
                task.close()
        raise
