"""One run of a workflow's function, for its caller or for a worker.

Its calls are those of a block that is run from the top. The difference is in what cannot be answered yet: an open
outcome, a held resource, a lost lease. A block is told, and may act on it. A workflow would then take another course
each time, so its run is stopped instead, and a worker runs it again when there is an answer.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from ..._errors import Busy, Diverged, not_committed
from ..._rules import masking
from ..._rules.events import Stopped
from ..._rules.state import Op
from ...effects.contract import Contract
from ...effects.operation import Unresolved
from ...effects.outcomes import SagaError, describe
from ...stores.errors import StoreError
from ..core.execution import Execution, LeaseLost, SagaAborting
from ..core.steps import Procedure, WouldBlock
from ..core.time_limits import TimeLimit
from ..dispatch import settle
from ..dispatch.operation_handle import Handle
from . import call, lifecycle, requests
from .state import Session

T = TypeVar("T")
log = logging.getLogger("saga")

_CATCH_UP = 1.0  # seconds for which a new call waits for concurrent tasks to repeat one more of theirs
_OTHER_CALLS = "run from the top, it did not repeat its call of {}. It must be deterministic"


class RunStopped(BaseException):
    """Unwinds the function. It is no `Exception`, so that a fallback does not take it for a failure."""


class Run:
    def __init__(self, session: Session, *, concurrent: bool) -> None:
        self.session, self.execution = session, session.execution
        self._by_worker, self._concurrent = self.execution.unattended, concurrent
        self._in_flight = self._waiting = 0  # its calls under way, and those of them that wait for the others
        self._stop: Stopped | None = None
        self._trouble: BaseException | None = None  # what a block would have been told

    def call(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Procedure[Handle]:
        execution = self.execution
        if self.session.replaying:
            return (yield from call.call(self.session, contract, args, kwargs))
        if self._stop or (self._by_worker and execution.runtime.draining):
            self._halt({"e": "stopped"})
        with execution.lock:
            self._in_flight += 1
        try:
            return (yield from self._call(contract, args, kwargs))
        except Unresolved as error:
            return self._unresolved(error, contract)
        except Busy as error:
            if not self._by_worker:
                raise
            self._halt({"e": "stopped", "later": True}, error)
        except (LeaseLost, SagaAborting, StoreError, TimeLimit) as error:
            self._halt({"e": "stopped"}, error)
        finally:
            with execution.lock:
                self._in_flight -= 1
                execution.changed.fire()

    def lacks(self, effect: str) -> None:
        """The function has called an effect that is not registered here. Another worker may have it."""
        if self._by_worker and effect not in self.execution.runtime.contracts:
            self._halt({"e": "stopped", "needs": effect})

    def _call(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Procedure[Handle]:
        session = self.session
        if call.is_anothers(session, contract):
            request = requests.validate(session, contract, args, kwargs)
            with self.execution.lock:
                op = session.match(contract.name, request.args, by_model=False) or self._keyed(request)
            if op is None:
                self._halt({"e": "stopped", "needs": contract.name})
            return (yield from call.result_or_raise(session, op, fresh=False, wait_for_pending=True))
        while True:
            try:
                return (yield from call.call(session, contract, args, kwargs))
            except Diverged as error:
                if not (self._concurrent and (yield from self._others_catch_up())):
                    self._halt(self._divergence(), error)

    def _keyed(self, request: requests.Request) -> Op | None:
        if not request.contract.key or request.uses:
            return None
        requests.name_resources(self.session, request)
        return requests.identify(self.session, request, by_model=False)

    def _others_catch_up(self) -> Procedure[bool]:
        """Recorded calls return at once, so one task can come to a new call before another has repeated its own."""
        execution, left = self.execution, len(self.session.unmatched)
        deadline = execution.deadline(_CATCH_UP)
        while not self._stop:
            seen = execution.changed.count
            if len(self.session.unmatched) < left:
                return True
            if self._in_flight > self._waiting + 1:  # one of them is still finding out what became of its call
                deadline = execution.deadline(_CATCH_UP)
            if execution.now() >= deadline.at:
                break
            self._waiting += 1
            try:
                yield from execution.pause(seen, deadline.at, on_others=True)
            except WouldBlock:
                break
            finally:
                self._waiting -= 1
        return False

    def _unresolved(self, error: Unresolved, contract: Contract) -> Handle:
        handle = error.operation
        if not isinstance(handle, Handle):
            raise error
        op = handle.op
        if op.do.waived and op.effect == contract.name:
            return Handle(self.execution, op, returned=True)  # a person said to go on without it
        if op.do.waived or op.state in ("partial", "discarded", "compensated"):
            raise error
        self._halt({"e": "stopped", "later": True} if op.read_only else {"e": "stopped"}, error)

    def _halt(self, stop: Stopped, trouble: BaseException | None = None) -> NoReturn:
        with self.execution.lock:
            if self._stop is None:
                self._stop, self._trouble = stop, trouble
        raise RunStopped(f"saga {self.execution.saga.id!r}: this run of its workflow is over") from None

    def _skipped(self) -> Op | None:
        return next((op for op in self.session.unmatched if not op.void), None)

    def _divergence(self) -> Stopped:
        op = self._skipped()
        return {"e": "stopped", "why": _OTHER_CALLS.format(op.effect if op else "an effect")}

    def _follow(self, body: Body[T]) -> Procedure[tuple[T] | Exception | None]:
        """The function's result or its error, or None if the run was stopped. An interruption is raised."""
        outcome: tuple[T] | Exception | None = None
        try:
            outcome = ((yield from body(self)),)
        except GeneratorExit:
            raise
        except Exception as error:
            outcome = error
        except BaseException as error:
            if not (self._stop and _is_our_stop(error)):
                self._stop = self._stop or {"e": "stopped"}
                raise
        if isinstance(self._trouble, TimeLimit):
            raise self._trouble
        if self._stop is None and not self.session.replaying and (skipped := self._skipped()):
            if isinstance(outcome, tuple):
                try:
                    self.session.check_not_diverged("its commit")
                except Diverged as diverged:
                    self._stop, self._trouble = self._divergence(), diverged
            elif self._by_worker and outcome and not _is_from_a_call(outcome):
                raised = f"run from the top, it raised {type(outcome).__name__} before it came to {skipped.effect}"
                self._stop = {"e": "stopped", "why": raised}
                self._log(outcome, "is parked")
        if self._stop is None:
            return outcome
        while True:  # the replies to its other tasks' calls
            seen = self.execution.changed.count
            if not (self._in_flight and self.execution.may_record):
                break
            yield from self.execution.pause(seen, self.execution.now() + _CATCH_UP)
        self.session.closed = True
        if not isinstance(self._trouble, LeaseLost | StoreError):
            self.execution.record(self._stop)
        return None

    def _log(self, error: Exception, what: str) -> None:
        """No caller will see this error."""
        saga = self.execution.saga
        assert saga.workflow
        said, traced = masking.text(saga, describe(error)), not (saga.privacy.redactor or _is_from_a_call(error))
        message = "saga %r %s, as its workflow %s raised %s"
        log.warning(message, saga.id, what, saga.workflow.name, said, exc_info=error if traced else None)


Body = Callable[[Run], Procedure[T]]


def _is_our_stop(error: BaseException) -> bool:
    return isinstance(error, RunStopped) or (isinstance(error, BaseExceptionGroup) and bool(error.subgroup(RunStopped)))


def _is_from_a_call(error: Exception) -> bool:
    return isinstance(error, SagaError) or (isinstance(error, ExceptionGroup) and bool(error.subgroup(SagaError)))


def for_caller(run: Run, body: Body[T]) -> Procedure[T]:
    """Run it and settle the saga, as a block does. A caller who is interrupted leaves it to the workers."""
    execution = run.execution
    outcome = yield from lifecycle.guarded(execution, settle.owning(execution, run._follow(body)))
    if outcome is None:
        yield from lifecycle.guarded(execution, settle.owning(execution, _leave_stopped(run)))
        if isinstance(run._trouble, Diverged):
            raise run._trouble
        raise not_committed(execution.receipt(), "its workflow goes on in a worker")
    yield from lifecycle.leave(run.session, None if isinstance(outcome, tuple) else outcome)
    if isinstance(outcome, tuple):
        return outcome[0]
    raise outcome


def _leave_stopped(run: Run) -> Procedure[None]:
    if isinstance(run._trouble, LeaseLost | StoreError):
        raise run._trouble
    if run.execution.saga.backing_out:
        yield from settle.conclude(run.execution)
        raise not_committed(run.execution.receipt())
    yield from run.execution.release_lease()


def for_worker(execution: Execution, body: Body[Any], *, concurrent: bool) -> Procedure[None]:
    """Run it as far as it goes, and decide the saga if it ends. The worker's pass does the rest."""
    lifecycle.attend(execution, {})
    try:
        yield from lifecycle.relock(execution)
    except Busy:
        return execution.record({"e": "stopped", "later": True})
    except SagaAborting:
        return None
    run = Run(Session(execution, from_the_top=True), concurrent=concurrent)
    try:
        outcome = yield from run._follow(body)
    except (GeneratorExit, Exception):
        raise
    except BaseException as error:  # it may be the function's own doing, so this process does not try again
        if execution.may_record:
            execution.record({"e": "stopped", "why": f"its run was ended by {type(error).__name__}"})
        raise
    run.session.closed = True
    if isinstance(run._trouble, LeaseLost | StoreError):
        raise run._trouble
    if isinstance(outcome, tuple):
        lifecycle.request_commit(execution, None)
    elif outcome is not None:
        run._log(outcome, "aborts")
        execution.begin_abort(f"its plan raised {describe(outcome)}")
    return None
