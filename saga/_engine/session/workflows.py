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
from ..._rules import masking, workflows
from ..._rules.events import Stopped
from ..._rules.state import Op, SagaState
from ...effects.contract import Contract
from ...effects.operation import Unresolved
from ...effects.outcomes import InvalidCall, SagaError, describe
from ...stores.errors import StoreError
from ..core.execution import Execution, LeaseLost, SagaAborting
from ..core.steps import Procedure, WouldBlock
from ..core.time_limits import TimeLimit
from ..dispatch import settle
from ..dispatch.operation_handle import Handle
from . import call, lifecycle, put_off, requests
from .state import Calls, Session

T = TypeVar("T")
log = logging.getLogger("saga")

_CATCH_UP = 1.0  # seconds for which a new call waits for concurrent tasks to repeat one more of theirs
_LONGEST_CATCH_UP = 300.0  # it is longer by the time that they took before
_NOT_REGISTERED = "it is not registered. Declare it with @effect, and add it to Coordinator(effects=[...])"
_PARKED = "Nothing was sent or undone. Deploy the function that began it, or abort it"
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
        saga = self.execution.saga
        self._first_new = len(saga.ops)
        self._frontier = _frontier(saga) if concurrent else set()
        self._has_news = False  # one of its tasks is past the frontier, and may raise before the others catch up
        self._blockers = set(saga.commit_blockers)
        self._blocker: Op | None = None  # one that it has met: earlier runs may have heard otherwise
        self._refusals: list[SagaError] = []  # of calls that were valid
        session.orphans.clear()  # another version of the function may have gone on without them
        self._refused = Calls()
        for op in saga.ops:
            if op.discarded and (op.do.reason or "").startswith(tuple(call.REFUSALS.values())):
                self._refused.add(op)

    def call(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Procedure[Handle]:
        execution = self.execution
        if self.session.replaying:
            self._repeat_refusal(contract, args, kwargs)
            return (yield from call.call(self.session, contract, args, kwargs))
        if self._stop or (self._by_worker and execution.runtime.draining):
            self._halt({"e": "stopped"})
        with execution.lock:
            self._in_flight += 1
        try:
            self._repeat_refusal(contract, args, kwargs)
            handle = yield from self._noting_errors(contract, args, kwargs)
            self._has_news |= handle.op in self._frontier
            return handle
        except Unresolved as error:
            return self._unresolved(error, contract)
        except Busy as error:
            self._halt({"e": "stopped", "later": True}, error)
        except (LeaseLost, SagaAborting, StoreError, TimeLimit) as error:
            self._halt({"e": "stopped"}, error)
        finally:
            with execution.lock:
                self._in_flight -= 1
                execution.changed.fire()

    def lacks(self, effect: str) -> None:
        """The function has called an effect that is not registered here. Another worker may have it."""
        if self.session.replaying or effect in self.execution.runtime.contracts:
            return
        saga, mistake = self.execution.saga, None
        if saga.workflow and saga.workflow.why and len(saga.ops) == self._first_new:
            # Those that have the effect include any in which it diverged, and they would hand it back.
            self._halt({"e": "stopped", "why": f"it calls {effect}, which the last process to try has not registered"})
        if saga.epoch == 1:  # this caller began the saga, so no deploy has come between
            mistake = requests.invalid(self.session, effect, _NOT_REGISTERED)
        self._halt({"e": "stopped", "needs": effect}, mistake)

    def _repeat_refusal(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """The function may have caught it and gone on, so it stands even if its cause has gone."""
        if not self._refused:
            return
        request = requests.validate(self.session, contract, args, kwargs)
        with self.execution.lock:
            op = self._refused.take(None, contract.name, request.args)
        for kind, words in call.REFUSALS.items():
            if op and op.do.reason and op.do.reason.startswith(words):
                raise kind(op.do.reason.removeprefix(words))

    def _noting_errors(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Procedure[Handle]:
        try:
            return (yield from self._call(contract, args, kwargs))
        except SagaError as error:
            handle = getattr(error, "operation", None)
            if isinstance(handle, Handle) and handle.state in ("failed", "partial"):
                self._has_news |= handle.op in self._frontier
                self._blocker = handle.op if handle.op.joined or handle.op in self._blockers else self._blocker
            elif isinstance(error, InvalidCall):
                requests.validate(self.session, contract, args, kwargs)
                self._refusals.append(error)
            raise

    def _call(self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Procedure[Handle]:
        session = self.session
        if call.is_anothers(session, contract):
            request = requests.validate(session, contract, args, kwargs)
            if contract.key and not request.uses:
                requests.name_resources(session, request)
            with self.execution.lock:
                op = requests.identify(session, request, by_model=False)
            if op is None:
                self._halt({"e": "stopped", "needs": contract.name})
            return (yield from call.result_or_raise(session, op, fresh=False, wait_for_pending=True))
        while True:
            try:
                return (yield from call.call(session, contract, args, kwargs))
            except Diverged as error:
                if not (self._concurrent and (yield from self._others_catch_up())):
                    self._halt(self._divergence(), error)

    def _others_catch_up(self) -> Procedure[bool]:
        """Recorded calls return at once, so one task can come to a new call before another has repeated its own."""
        execution, left = self.execution, len(self.session.unmatched)
        workflow, skipped = execution.saga.workflow, self._skipped()
        took = workflows.time_into_run(workflow, skipped) if workflow and skipped else 0.0
        patience = min(_CATCH_UP + took, _LONGEST_CATCH_UP)
        deadline = execution.deadline(patience)
        while not self._stop:
            seen = execution.changed.count
            if len(self.session.unmatched) < left:
                return True
            if self._in_flight > self._waiting + 1:  # one of them is still finding out what became of its call
                deadline = execution.deadline(patience)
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
        is_followed = op.admitted and not op.read_only  # the others end with the run, so nothing would wake the next
        self._halt({"e": "stopped"} if is_followed else {"e": "stopped", "later": True}, error)

    def _halt(self, stop: Stopped, trouble: BaseException | None = None) -> NoReturn:
        with self.execution.lock:
            if self._stop is None:
                self._stop, self._trouble = stop, trouble
            elif "later" in stop:
                self._stop["later"] = True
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
            elif outcome and not (self._has_news or outcome in self._refusals or _is_an_outcome(outcome)):
                raised = f"run from the top, it raised {type(outcome).__name__} before it came to {skipped.effect}"
                self._stop = {"e": "stopped", "why": raised}
                self._trouble = Diverged(f"saga {self.execution.saga.id!r}: {raised}. {_PARKED}")
                self._trouble.__cause__ = outcome
                if self._by_worker:
                    self._log(outcome, "is parked")
        if self._stop is None:
            return outcome
        while True:  # the replies to its other tasks' calls
            seen = self.execution.changed.count
            if not (self._in_flight and self.execution.may_record):
                break
            yield from self.execution.pause(seen, self.execution.now() + _CATCH_UP)
        self.session.closed = True
        if isinstance(self._trouble, InvalidCall):
            return self._trouble
        if "why" in self._stop and (op := self._blocker):  # that explains its other course, and no deploy will cure it
            self.execution.begin_abort(f"{op.effect} turned out to be {op.state}: {op.do.reason}")
        elif not isinstance(self._trouble, LeaseLost | StoreError):
            self.execution.record(self._stop)
            if self.execution.saga.isolation.has_lock_rows:
                new = self.execution.saga.ops[self._first_new :]
                yield from put_off.declare_waits(self.execution, [op for op in new if op.discarded and not op.admitted])
        return None

    def _log(self, error: Exception, what: str) -> None:
        """No caller will see this error."""
        saga = self.execution.saga
        assert saga.workflow
        said, traced = masking.text(saga, describe(error)), not (saga.privacy.redactor or _is_from_a_call(error))
        message = "saga %r %s, as its workflow %s raised %s"
        log.warning(message, saga.id, what, saga.workflow.name, said, exc_info=error if traced else None)


Body = Callable[[Run], Procedure[T]]


def _frontier(saga: SagaState) -> set[Op]:
    """The writes whose outcomes no later call was made knowing."""
    known = {n for op in saga.ops for n in op.after}
    return {op for op in saga.ops if not (op.n in known or op.staged or op.read_only)}


def _is_our_stop(error: BaseException) -> bool:
    return isinstance(error, RunStopped) or (isinstance(error, BaseExceptionGroup) and bool(error.subgroup(RunStopped)))


def _is_from_a_call(error: Exception) -> bool:
    return isinstance(error, SagaError) or (isinstance(error, ExceptionGroup) and bool(error.subgroup(SagaError)))


def _is_an_outcome(error: Exception) -> bool:
    """An invalid call is the function's own doing, as when a deploy has changed it."""
    return _is_from_a_call(error) and not isinstance(error, InvalidCall)


def for_caller(run: Run, body: Body[T]) -> Procedure[T]:
    """Run it and settle the saga, as a block does. A caller who is interrupted leaves it to the workers."""
    execution = run.execution
    if execution.now() < execution.saga.not_before and not execution.saga.decided:
        yield from lifecycle.guarded(execution, settle.owning(execution, _leave_for_later(execution)))
        raise not_committed(execution.receipt(), "it was enqueued with not_before, and that time has not come")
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


def _leave_for_later(execution: Execution) -> Procedure[None]:
    if execution.saga.isolation.has_lock_rows:
        yield from execution.locks.release_locks(everything=True)
    yield from execution.release_lease()


def _leave_stopped(run: Run) -> Procedure[None]:
    if isinstance(run._trouble, LeaseLost | StoreError):
        raise run._trouble
    if run.execution.saga.backing_out:
        yield from settle.conclude(run.execution)
        raise not_committed(run.execution.receipt())
    yield from run.execution.release_lease()


def for_worker(execution: Execution, body: Body[Any], *, concurrent: bool) -> Procedure[None]:
    """Run it as far as it goes, and decide the saga if it ends. The worker's pass does the rest."""
    yield from put_off.keep_waits(execution)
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
        if execution.saga.isolation.has_lock_rows:
            yield from put_off.declare_waits(execution, ())
        lifecycle.request_commit(execution, None)
    elif outcome is not None:
        run._log(outcome, "aborts")
        execution.begin_abort(f"its plan raised {describe(outcome)}")
    return None
