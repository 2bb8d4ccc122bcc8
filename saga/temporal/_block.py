"""The `async with` block of workflow code. It does no I/O: each step is an activity."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from inspect import CORO_CREATED, getcoroutinestate
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from temporalio import workflow
from temporalio.exceptions import FailureError, is_cancelled_exception

from .._coordinator import _id, _options
from .._engine.session import requests
from .._errors import Aborted, Unsettled, not_committed
from .._internal import contract_of
from .._receipt import Receipt
from .._rules.planner import PARALLEL
from .._rules.transitions import OPEN, SETTLED
from ..effects.contract import Contract
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.operation import Operation, current, view
from ..effects.outcomes import InvalidCall, NoSaga, SagaError, describe, printable
from ..effects.values import Ref
from . import _wire, _workflows
from ._operation import Reported, with_zone_files
from ._wire import Message

P = ParamSpec("P")
T = TypeVar("T")

_FOR_EVER = 100 * 365 * 86400.0  # the guard ends a saga whose workflow is gone, so no timeout need do it
_REROUTE_PAUSE = 1.0


@dataclass(eq=False)
class _Call:
    contract: Contract
    message: Message
    answer: asyncio.Future[Operation[Any]]


class WorkflowSaga:
    """A saga in workflow code, for `async with`. Await each effect: it runs as an activity, and happens once.

    Without an `id`, each block of each run is a new saga. `task_queue` is where its activities go, apart from the calls
    of routed effects; it defaults to the workflow's own. The other options are those of `Coordinator.saga`.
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
        self.id = f"{printable(info.workflow_id)[:200]}/{self._nonce[:16]}" if id is None else _id(id)
        with with_zone_files():
            options = dict(_options(scope, actor, context, _FOR_EVER, touches, profile))
        if _wire.size(options) > _wire.SIDE_ROOM:
            raise InvalidCall(
                f"saga {self.id!r} was not begun: on Temporal, its context and touches must fit in 128 KiB"
            )
        self._saga = {"id": self.id, "options": options}
        self._home = task_queue or info.task_queue
        self._routes: dict[str, str] = {}
        self._lease = _workflows.FIRST_LEASE
        self._entered = self._open = self._replaying = False
        self._commit_within: float | None = None
        self._receipt: Receipt | None = None
        self._guard: str | None = None
        self._coroutines: list[tuple[Coroutine[Any, Any, Any], str]] = []
        self._count = self._batches = 0
        self._waiting: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None
        self._operations: dict[str, Reported] = {}
        self._doubts: dict[str, None] = {}  # keys of the operations whose final outcomes this code has not been given

    def __repr__(self) -> str:
        return f"<saga {self.id!r} in a workflow>"

    @property
    def receipt(self) -> Receipt:
        """Where the saga stood when the block ended."""
        if self._receipt is None:
            raise NoSaga(f"saga {self.id!r}: a workflow has its receipt only once the block has ended")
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
        self._guard = f"saga-guard/{self._nonce}"
        await workflow.start_child_workflow(
            _wire.GUARD,
            args=[_wire.pack(self._saga), workflow.info().workflow_id, self._watch_every],
            id=self._guard,
            task_queue=self._home,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
        )
        try:
            reply = await self._run(_wire.BEGIN, self._home, {})
        except (asyncio.CancelledError, FailureError) as error:
            await self._abort(error)
            raise
        self._replaying = bool(reply.get("decided"))
        if self._replaying or "error" in reply:  # it is not this run's to abort
            await self._dismiss_guard()
        if "error" in reply:
            raise _wire.error_in(reply["error"])
        self._open, self._token = True, current.set(_Runner(self))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._open = False
        with suppress(ValueError):  # entered in one context and left in another
            current.reset(self._token)
        if isinstance(error, GeneratorExit):
            return
        if error is None:
            try:
                await self._commit()
            except (Aborted, Unsettled):
                raise
            except (asyncio.CancelledError, Exception) as trouble:
                await self._abort(trouble)
                raise
        else:
            await self._abort(error)
            if isinstance(error, workflow.ContinueAsNewError):  # the next run would take its effects to be in place
                raise InvalidCall(f"saga {self.id!r} was not committed: leave its block before continue_as_new")

    async def _commit(self) -> None:
        if self._sender:
            await asyncio.shield(self._sender)
        for name in (name for it, name in self._coroutines if getcoroutinestate(it) == CORO_CREATED):
            raise InvalidCall(
                f"saga {self.id!r}: a call of {name} was never awaited, so the plan is not whole and was not"
                " committed. In a workflow, await every effect"
            )
        await self._decide({"count": self._count, "doubts": list(self._doubts), "within": self._commit_within})
        if self.receipt.state != "committed" and self._commit_within is None:
            raise not_committed(self.receipt)

    async def _abort(self, error: BaseException) -> None:
        if self._sender:
            self._sender.cancel()
        for coroutine, _ in self._coroutines:
            if getcoroutinestate(coroutine) == CORO_CREATED:
                coroutine.close()
        why = "its workflow was cancelled" if is_cancelled_exception(error) else f"its plan raised {describe(error)}"
        with suppress(SagaError):
            await self._decide({"look": True} if self._replaying else {"abort": why})

    async def _decide(self, decision: Message) -> None:
        """Follow the commit or the abort from queue to queue, until none can take it further within its wait."""
        queue: str | None = self._home
        tried = set()
        while queue:
            reply = await self._run(_wire.DECIDE, queue, decision)
            if "error" in reply:
                raise _wire.error_in(reply["error"])
            self._receipt = _wire.receipt_in(reply["receipt"])
            stage = reply["stage"]
            tried.add((queue, stage))
            wanted = () if self._receipt.state in SETTLED else (it or self._home for it in reply["queues"])
            queue = next((it for it in wanted if (it, stage) not in tried), None)
        for entry in self.receipt.operations:
            if known := self._operations.get(entry.key):
                known.latest.entry = entry
        for report in reply["operations"]:
            if known := self._operations.get(report["entry"]["key"]):
                known.update(report)
        await self._dismiss_guard()

    async def _dismiss_guard(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            with suppress(FailureError):  # it has ended already
                # Not as a child: after a reset, Temporal no longer takes this run for its parent.
                await workflow.get_external_workflow_handle(guard).signal(_wire.DISMISS)

    async def _run(self, name: str, queue: str, message: Message, **options: Any) -> Message:
        reply = await _workflows.run(name, queue, self._saga | message, self._lease, **options)
        self._routes, self._lease = reply["routes"], reply["lease"]
        return reply

    def _check_open(self, consequence: str) -> None:
        if not self._open:
            raise NoSaga(
                f"saga {self.id!r}: its block has {'ended' if self._entered else 'not begun'}, so {consequence}"
            )

    def _prepare(
        self, effect: Any, args: Any, kwargs: Any, wait_for_pending: bool
    ) -> Coroutine[Any, Any, Operation[Any]]:
        if not isinstance(effect, Effect):
            raise InvalidCall(f"saga {self.id!r}: {effect!r:.80} is not an effect. Declare it with @effect")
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
            raise InvalidCall(f"saga {self.id!r}: {effect.name} was not sent: {said}") from None
        coroutine = self._call(contract, {"effect": contract.name, "args": stored, "patient": wait_for_pending})
        self._coroutines.append((coroutine, contract.name))
        return coroutine

    async def _call(self, contract: Contract, message: Message) -> Operation[Any]:
        self._check_open(f"{contract.name} was not sent")
        call = _Call(contract, message | {"number": self._count}, asyncio.get_running_loop().create_future())
        self._count += 1
        self._waiting.append(call)
        self._sender = self._sender or asyncio.create_task(self._send())
        return await call.answer

    async def _send(self) -> None:
        """A saga has one owner, so it has one activity at a time. Calls that wait together go in the same one."""
        try:
            while batch := self._next_batch():
                queue = self._queue(batch[0])
                message = {"calls": [call.message for call in batch], "doubts": list(self._doubts)}
                summary = ", ".join(dict.fromkeys(call.contract.name for call in batch))[:150]
                reply = await self._run(_wire.CALL, queue, message, id=self._next_id(batch), summary=summary)
                answers = [reply] * len(batch) if "error" in reply else reply["answers"]
                for call, answer in zip(batch, answers, strict=True):
                    if answer:
                        self._waiting.remove(call)
                        self._hand_over(call, answer)
                    else:
                        call.message["again"] = True
                if not any(answers):  # workers disagree on its route, as they may during a deploy
                    await workflow.sleep(_REROUTE_PAUSE)
        except (FailureError, SagaError) as error:
            # The activity was given up, or its answer cannot be read. Nothing is known of its calls, so no commit.
            for call in self._waiting:
                if not call.answer.done():
                    call.answer.set_exception(error)
            self._open = False
            if not is_cancelled_exception(error):
                raise
        else:
            self._sender = None
        finally:
            for call in self._waiting:
                call.answer.cancel()

    def _next_id(self, batch: list[_Call]) -> str:
        """A replay compares only an activity's type and id, so without the effects' names in the id, changed code
        would be handed the outcome of another effect."""
        self._batches += 1
        names = [call.contract.name for call in batch]
        digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]
        return f"{names[0][:40]}-{digest}-{self._nonce[:16]}-{self._batches}"

    def _queue(self, call: _Call) -> str:
        return self._routes.get(call.contract.name, self._home)

    def _next_batch(self) -> list[_Call]:
        self._waiting = [call for call in self._waiting if "again" in call.message or not call.answer.cancelled()]
        batch: list[_Call] = []
        room = _wire.ROOM
        for call in self._waiting[:PARALLEL]:
            room -= _wire.size(call.message)
            if batch and (room < 0 or self._queue(call) != self._queue(batch[0])):
                break
            batch.append(call)
        return batch

    def _hand_over(self, call: _Call, answer: Message) -> None:
        operation = self._note(call, answer["operation"]) if "operation" in answer else None
        error = _wire.error_in(answer["error"], operation) if "error" in answer else None
        if operation and answer["own"]:
            if call.answer.cancelled() or (error and operation.state in (*OPEN, "partial")):
                self._doubts[operation.key] = None
            else:
                self._doubts.pop(operation.key, None)
        if call.answer.cancelled():
            return
        if error:
            call.answer.set_exception(error)
        else:
            assert operation
            call.answer.set_result(view(operation, returned=True))

    def _note(self, call: _Call, report: Message) -> Reported:
        key = report["entry"]["key"]
        if key in self._operations:
            self._operations[key].update(report)
        else:
            self._operations[key] = Reported(self.id, call.contract, call.message["args"], report)
        return self._operations[key]


class _Runner:
    """What an effect finds when it is called in the block. Even a sync one must be awaited there."""

    def __init__(self, saga: WorkflowSaga) -> None:
        self._saga = saga

    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._saga.acall(effect, *args, **kwargs)

    acall = call

    def _note_use(self, operation: Operation[Any]) -> None:
        """There are no branches to note it in."""
