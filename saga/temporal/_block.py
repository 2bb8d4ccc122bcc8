"""The `async with` block of workflow code. It does no I/O: each step is an activity."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from inspect import CORO_CREATED, getcoroutinestate
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from temporalio import workflow
from temporalio.exceptions import FailureError, is_cancelled_exception

from .._engine.session import requests
from .._errors import Aborted, Unsettled, not_committed
from .._internal import contract_of
from .._options import saga_id, saga_options
from .._receipt import Receipt
from .._rules.transitions import SETTLED
from ..effects.changes import Misfit
from ..effects.contract import Contract
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.operation import Operation, current
from ..effects.outcomes import InvalidCall, NoSaga, SagaError, describe
from ..effects.values import Ref
from . import _names, _wire
from ._calls import Calls
from ._link import Link
from ._matching import Unnamed
from ._operation import with_zone_files
from ._reruns import Run
from ._wire import Message

P = ParamSpec("P")
T = TypeVar("T")

_FOR_EVER = 100 * 365 * 86400.0  # the guard ends a saga whose workflow is gone, so no timeout need do it


class WorkflowSaga:
    """A saga in workflow code, for `async with`. Await each effect: it runs as an activity, and happens once.

    Without an `id`, each block is a new saga, but a retry or a reset of the workflow reaches the one that an earlier
    run committed. `task_queue` is where its activities go, apart from the calls of routed effects; it defaults to the
    workflow's own. The other options are those of `Coordinator.saga`.
    """

    _watch_every = 60.0  # seconds between the guard's polls of its workflow

    def __init__(
        self,
        id: str | None = None,
        *,
        task_queue: str | None = None,
        scope: str | None = None,
        actor: str | None = None,
        context: Mapping[str, Any] | None = None,
        touches: str | Iterable[str] = (),
        profile: str | Collection[str] | None = None,
    ) -> None:
        if not workflow.in_workflow():
            raise NoSaga("WorkflowSaga is for a Temporal workflow's code. Elsewhere, use coordinator.saga()")
        if _wire.PLUGGED_IN not in workflow.extern_functions():
            raise NoSaga("WorkflowSaga needs its plugin on the workflow's worker: Worker(plugins=[SagaPlugin(...)])")
        info, self._nonce = workflow.info(), workflow.uuid4().hex
        self._unnamed: Unnamed | None = None
        if id is not None:
            self._id = saga_id(id)
        elif workflow.patched(_wire.NAMES_PATCH):
            self._nonce = self._nonce[: _names.NONCE]
            self._unnamed = Unnamed(self._nonce)
            self._id = self._unnamed.fresh_id
        else:
            self._id = _names.released(info.workflow_id, self._nonce)
        with with_zone_files():
            options = dict(saga_options(scope, actor, context, _FOR_EVER, touches, profile))
        if _wire.size(options) > _wire.SIDE_ROOM:
            raise InvalidCall(
                f"saga {self._id!r} was not begun: on Temporal, its context and touches must fit in 128 KiB"
            )
        self._link = Link(self._id, options, task_queue or info.task_queue)
        self._calls = Calls(self._link, self._nonce, self._admit)
        self._entered = self._open = self._begun = self._replaying = False
        self._ids_read: set[str] = set()
        self._commit_within: float | None = None
        self._receipt: Receipt | None = None
        self._guard: str | None = None
        self._coroutines: list[tuple[Coroutine[Any, Any, Any], str]] = []

    def __repr__(self) -> str:
        return f"<saga {self._id!r} in a workflow>"

    @property
    def id(self) -> str:
        """The saga's id. A generated one is known once the block is entered."""
        self._ids_read.add(self._id)
        return self._id

    @property
    def receipt(self) -> Receipt:
        """Where the saga stood when the block ended."""
        if self._receipt is None:
            raise NoSaga(f"saga {self._id!r}: a workflow has its receipt only once the block has ended")
        return self._receipt

    def acall(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Operation[T]]:
        """`await effect(...)`, in a form that type checkers accept for a sync effect too."""
        return self._prepare(effect, args, kwargs, True)

    def astart(self, effect: Effect[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Operation[T]]:
        """`acall`, but it does not wait for `Pending`. The commit does, and aborts if the operation fails."""
        return self._prepare(effect, args, kwargs, False)

    def commit_later(self, deadline: Duration) -> None:
        """End the block without waiting. Workers commit the saga, or abort it once `deadline` has gone by."""
        self._check_open("commit_later has no effect")
        self._commit_within = seconds(deadline, "deadline")

    async def __aenter__(self) -> Self:
        if self._entered:
            raise NoSaga("a saga's block can be entered once; make another WorkflowSaga")
        self._entered = True
        likeliest = None
        if self._unnamed:
            likeliest = await self._unnamed.look_back(self._link)
            self._link.id = self._unnamed.fresh_id
        self._id = likeliest or self._link.id
        if likeliest is None:  # otherwise its first call shows which saga it is
            try:
                await self._begin()
            except (asyncio.CancelledError, FailureError) as error:
                if self._begun:
                    await self._abort(error)
                raise
        self._open, self._token = True, current.set(_Runner(self))
        return self

    async def _begin(self) -> None:
        self._id = self._link.id
        if not self._replaying:
            self._guard = _names.GUARD + self._nonce
            await workflow.start_child_workflow(
                _wire.GUARD,
                args=[_wire.pack(self._link.saga), workflow.info().workflow_id, self._watch_every],
                id=self._guard,
                task_queue=self._link.home,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            )
        self._begun = True
        reply = await self._link.run(_wire.BEGIN, self._link.home, {}, id=self._unnamed and self._unnamed.begin_id)
        if reply.get("decided") or "error" in reply:  # it is not this run's to abort
            self._replaying = True
            await self._dismiss_guard()
        if "error" in reply:
            error = _wire.error_in(reply["error"])
            if isinstance(error, Aborted):  # before this block, so another attempt would find the same
                Run.current().final.append(error)
            raise error

    async def _admit(self, contract: Contract, args: Message) -> None:
        if self._unnamed:
            await self._go_to(await self._unnamed.admit(contract, args, can_move=self._can_move))

    @property
    def _can_move(self) -> bool:
        return self._calls.can_move and self._link.id not in self._ids_read

    async def _go_to(self, id: str) -> None:
        """Begin the block's own saga, or reach an earlier run's."""
        if self._unnamed and not (self._begun and id == self._link.id):
            self._link.id, self._replaying = id, id != self._unnamed.fresh_id
            await self._begin()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._open = False
        with suppress(ValueError):  # entered in one context and left in another
            current.reset(self._token)
        # A result that does not fit this worker's code fails the workflow's task, and another worker tries that again.
        if isinstance(error, GeneratorExit | Misfit):
            return
        if error is None:
            try:
                await self._commit()
            except (Aborted, Unsettled) as trouble:
                self._reword(trouble)
                self._leave(repeated=True)
                raise
            except (asyncio.CancelledError, Exception) as trouble:
                self._reword(trouble)
                await self._abort(trouble)
                raise
        else:
            self._reword(error)
            await self._abort(error)
            if isinstance(error, workflow.ContinueAsNewError):  # the next run would take its effects to be in place
                raise InvalidCall(f"saga {self._id!r} was not committed: leave its block before continue_as_new")

    def _reword(self, error: BaseException) -> None:
        """The usual advice is for a saga that was given an id."""
        if self._unnamed and isinstance(error, Aborted):
            text = str(error).replace("To try again, use a new id", "To try again, enter a new WorkflowSaga block")
            error.args = (text,)

    async def _commit(self) -> None:
        await self._calls.finish()
        for name in (name for it, name in self._coroutines if getcoroutinestate(it) == CORO_CREATED):
            raise InvalidCall(
                f"saga {self._id!r}: a call of {name} was never awaited, so the plan is not whole and was not"
                " committed. In a workflow, await every effect"
            )
        if self._unnamed:
            await self._go_to(await self._unnamed.end(can_move=self._can_move))
            await self._calls.finish()
        calls, waits = self._calls, self._commit_within is None
        decision = {"count": calls.count, "doubts": list(calls.doubts), "within": self._commit_within, "waits": waits}
        is_held = await self._decide(decision)
        self._leave(repeated=True)
        while waits and self.receipt.state not in SETTLED and (is_held or workflow.patched(_wire.WAIT_PATCH)):
            await self._link.wait(_wire.WAIT, {})
            is_held = await self._decide(decision)
        await self._dismiss_guard()
        if self.receipt.state != "committed" and self._commit_within is None:
            raise not_committed(self.receipt)

    async def _abort(self, error: BaseException) -> None:
        self._calls.cancel()
        self._id = self._link.id
        self._leave(repeated=isinstance(error, Aborted))
        for coroutine, _ in self._coroutines:
            if getcoroutinestate(coroutine) == CORO_CREATED:
                coroutine.close()
        why = "its workflow was cancelled" if is_cancelled_exception(error) else f"its plan raised {describe(error)}"
        with suppress(SagaError):
            await self._decide({"look": True} if self._replaying else {"abort": why})
            # It was too late. Unless the whole workflow is cancelled, the code after the block must know how it ended.
            goes_on = self.receipt.state == "committing" and workflow.cancellation_reason() is None
            if goes_on and workflow.patched(_wire.WAIT_PATCH):
                await self._link.wait(_wire.WAIT, {})
                await self._decide({"look": True})
            await self._dismiss_guard()

    async def _decide(self, decision: Message) -> bool:
        """Follow the commit or the abort from queue to queue, until none can take it further within its wait.

        Returns whether the commit was held back for an approval.
        """
        queue: str | None = self._link.home
        tried = set()
        while queue:
            reply = await self._link.run(_wire.DECIDE, queue, decision)
            if "error" in reply:
                raise _wire.error_in(reply["error"])
            self._receipt = _wire.receipt_in(reply["receipt"])
            stage = reply["stage"]
            tried.add((queue, stage))
            wanted = () if self._receipt.state in SETTLED else (it or self._link.home for it in reply["queues"])
            queue = next((it for it in wanted if (it, stage) not in tried), None)
        self._calls.update(self.receipt, reply["operations"])
        return bool(reply.get("held"))

    def _leave(self, *, repeated: bool) -> None:
        if self._unnamed:
            self._unnamed.leave(repeated=repeated)

    async def _dismiss_guard(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            with suppress(FailureError):  # it has ended already
                # Not as a child: after a reset, Temporal no longer takes this run for its parent.
                await workflow.get_external_workflow_handle(guard).signal(_wire.DISMISS)

    def _check_open(self, consequence: str) -> None:
        if not self._open or self._calls.failed:
            raise NoSaga(
                f"saga {self._id!r}: its block has {'ended' if self._entered else 'not begun'}, so {consequence}"
            )

    def _prepare(
        self, effect: Any, args: Any, kwargs: Any, wait_for_pending: bool
    ) -> Coroutine[Any, Any, Operation[Any]]:
        if not isinstance(effect, Effect):
            raise InvalidCall(f"saga {self._id!r}: {effect!r:.80} is not an effect. Declare it with @effect")
        self._check_open(f"{effect.name} was not sent")
        contract = contract_of(effect)
        try:
            if not contract.do.recorded:
                raise ValueError(
                    "it has record=False, and Temporal's history would keep its result. Read that value inside the"
                    " effect that needs it"
                )
            with with_zone_files():
                stored, _ = requests.store_arguments(
                    contract, args, kwargs, Operation, lambda it: it if isinstance(it, Ref) else it.ref()
                )
            if _wire.size(stored) > _wire.ROOM:
                raise ValueError("its arguments are larger than the 1 MiB that can pass through Temporal")
        except ValueError as error:
            said = describe(str(error))
            raise InvalidCall(f"saga {self._id!r}: {effect.name} was not sent: {said}") from None
        coroutine = self._call(contract, {"effect": contract.name, "args": stored, "patient": wait_for_pending})
        self._coroutines.append((coroutine, contract.name))
        return coroutine

    async def _call(self, contract: Contract, message: Message) -> Operation[Any]:
        self._check_open(f"{contract.name} was not sent")
        return await self._calls.make(contract, message)


class _Runner:
    """What an effect finds when it is called in the block. Even a sync one must be awaited there."""

    def __init__(self, saga: WorkflowSaga) -> None:
        self._saga = saga

    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._saga.acall(effect, *args, **kwargs)

    acall = call

    def _note_use(self, operation: Operation[Any]) -> None:
        """There are no branches to note it in."""
