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
from ...effects.outcomes import InvalidCall, SagaError, describe
from ...stores.errors import StoreError
from ..core.execution import Execution, LeaseLost, SagaAborting
from ..core.steps import Procedure
from ..core.time_limits import TimeLimit
from ..dispatch import settle
from ..dispatch.operation_handle import Handle
from . import call, lifecycle, put_off, requests
from .call import Place
from .state import Calls, Session
from .tasks import Tasks

T = TypeVar("T")
log = logging.getLogger("saga")

_NOT_REGISTERED = "it is not registered. Declare it with @effect, and add it to Coordinator(effects=[...])"
_PARKED = "Nothing was sent or undone. Deploy the function that began it, or abort it"
_OTHER_CALLS = "run from the top, it did not repeat its call of {}. It must be deterministic"


class RunStopped(BaseException):
    """Unwinds the function. It is no `Exception`, so that a fallback does not take it for a failure."""


class Run:
    def __init__(self, session: Session, *, concurrent: bool) -> None:
        self.session, self.execution = session, session.execution
        self._by_worker, self.tasks = self.execution.unattended, Tasks(session, concurrent)
        self._stop: Stopped | None = None
        self._trouble: BaseException | None = None  # what a block would have been told
        saga = self.execution.saga
        self._first_new = len(saga.ops)
        self._cancelled: list[Place] = []
        self._timed_out = False
        self._blockers = set(saga.commit_blockers)
        self._blocker: Op | None = None  # one that it has met: earlier runs may have heard otherwise
        self._refusals: list[SagaError] = []  # of calls that were valid
        session.orphans.clear()  # another version of the function may have gone on without them
        self._refused = Calls()
        for op in saga.ops:
            if op.discarded and (op.do.reason or "").startswith(tuple(call.REFUSALS.values())):
                self._refused.add(op)

    def call(
        self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: Place | None = None
    ) -> Procedure[Handle]:
        place = place or Place()
        if self.session.replaying:
            self._repeat_refusal(contract, args, kwargs)
            return (yield from call.call(self.session, contract, args, kwargs, place=place))
        if self._stop or (self._by_worker and self.execution.runtime.draining):
            self._halt({"e": "stopped"})
        if self._went_on_without_a_call and not any(it is place for it in self._cancelled):
            self._halt({"e": "stopped", "later": True})
        try:
            with self.tasks.calling():
                self._repeat_refusal(contract, args, kwargs)
                return (yield from self._noting_errors(contract, args, kwargs, place))
        except Unresolved as error:
            return self._unresolved(error, contract)
        except (LeaseLost, SagaAborting, StoreError, TimeLimit) as error:
            self._halt({"e": "stopped"}, error)
        except Busy as error:
            self.put_off(error)

    def put_off(self, error: SagaError) -> NoReturn:
        """For an error that says only "not yet"."""
        if self.session.replaying:
            raise error
        self._halt({"e": "stopped", "later": True}, error if isinstance(error, Busy) else None)

    def cancelled(self, place: Place, *, by_a_result: bool) -> None:
        """What another call's result cancels, as in a task group, a replay cancels too. A timeout may not recur."""
        self._cancelled.append(place)
        self._timed_out |= not by_a_result

    def returning(self, n: int, *, is_recorded: bool) -> None:
        """The function is about to be given an operation's outcome."""
        if self.session.replaying or self.session.closed:
            return
        if self._stop:
            self._halt({"e": "stopped"})
        try:
            if not is_recorded:
                self.execution.record({"e": "returned", "op": n})
        except (LeaseLost, SagaError) as error:
            self._halt({"e": "stopped"}, error)

    @property
    def _went_on_without_a_call(self) -> bool:
        """A call that timed out may yet happen, and the next run would get its outcome. So this one may only raise."""
        return self._timed_out or not all(place.was_answered for place in self._cancelled)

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

    def _noting_errors(
        self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: Place
    ) -> Procedure[Handle]:
        try:
            return (yield from self._call(contract, args, kwargs, place))
        except SagaError as error:
            handle = getattr(error, "operation", None)
            if isinstance(handle, Handle) and handle.state in ("failed", "partial"):
                self._blocker = handle.op if handle.op.joined or handle.op in self._blockers else self._blocker
            elif isinstance(error, InvalidCall):
                requests.validate(self.session, contract, args, kwargs)
                self._refusals.append(error)
            raise

    def _call(
        self, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: Place
    ) -> Procedure[Handle]:
        session = self.session
        if call.is_anothers(session, contract):
            request = requests.validate(session, contract, args, kwargs)
            request.task = place.task
            if contract.key and not request.uses:
                requests.name_resources(session, request)
            with self.execution.lock:
                op = requests.identify(session, request, by_model=False)
            if op is None:
                self._halt({"e": "stopped", "needs": contract.name})
            place.op, place.was_answered = op, True
            return (yield from call.result_or_raise(session, op, fresh=False, wait_for_pending=True))
        while True:
            try:
                return (yield from call.call(session, contract, args, kwargs, place=place))
            except Diverged:
                if not (yield from self.tasks.others_catch_up()):
                    self._halt(self._divergence())

    def _unresolved(self, error: Unresolved, contract: Contract) -> Handle:
        handle = error.operation
        if not isinstance(handle, Handle):
            raise error
        op = handle.op
        if op.do.waived and op.effect == contract.name:
            return Handle(self.execution, op, returned=True)  # a person said to go on without it
        if op.do.waived or (op.admitted and op.state in ("partial", "discarded", "compensated")):
            raise error
        is_followed = op.admitted and not op.read_only  # the others end with the run, so nothing would wake the next
        self._halt({"e": "stopped"} if is_followed else {"e": "stopped", "later": True}, error)

    def _halt(self, stop: Stopped, trouble: BaseException | None = None) -> NoReturn:
        with self.execution.lock:
            if self._stop is None:
                self._stop, self._trouble, self.tasks.are_stopped = stop, trouble, True
            elif "later" in stop:
                self._stop["later"] = True
        raise RunStopped(f"saga {self.execution.saga.id!r}: this run of its workflow is over") from None

    @property
    def _loss(self) -> Exception | None:
        """The error by which it lost its saga, if it did."""
        is_a_divergence = "why" in (self._stop or ())
        return self._trouble if isinstance(self._trouble, LeaseLost | StoreError) and not is_a_divergence else None

    def _divergence(self) -> Stopped:
        op = self.tasks.skipped()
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
        if self._stop is None and isinstance(outcome, tuple) and not self.session.replaying:
            self._stop = {"e": "stopped", "later": True} if self._went_on_without_a_call else None
        if self._stop is None and not self.session.replaying and (skipped := self.tasks.skipped()):
            if isinstance(outcome, tuple):
                try:
                    self.session.check_not_diverged("its commit")
                except Diverged:
                    self._stop = self._divergence()
            elif outcome and not (outcome in self._refusals or _is_an_outcome(outcome)):
                raised = f"run from the top, it raised {type(outcome).__name__} before it came to {skipped.effect}"
                self._stop, self._trouble = {"e": "stopped", "why": raised}, None if self._by_worker else outcome
                if self._by_worker:
                    self._log(outcome, "is parked")
        if self._stop is None:
            return outcome
        yield from self.tasks.finish()
        self.session.closed = True
        if "needs" in self._stop and isinstance(self._trouble, InvalidCall):
            return self._trouble
        if "why" in self._stop and (op := self._blocker):  # that explains its other course, and no deploy will cure it
            self.execution.begin_abort(f"{op.effect} turned out to be {op.state}: {op.do.reason}")
        elif not self._loss:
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
        if run._stop and (why := run._stop.get("why")):
            raise Diverged(f"saga {execution.saga.id!r}: {why}. {_PARKED}") from run._trouble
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
    if run._loss:
        raise run._loss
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
    if run._loss:
        raise run._loss
    if isinstance(outcome, tuple):
        if execution.saga.isolation.has_lock_rows:
            yield from put_off.declare_waits(execution, ())
        lifecycle.request_commit(execution, None)
    elif outcome is not None:
        run._log(outcome, "aborts")
        execution.begin_abort(f"its plan raised {describe(outcome)}")
    return None
