"""Checks: named functions over the whole plan, run just before the decision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..._receipt import is_residue
from ..._rules import approvals, chats, write_skew
from ..._rules.events import Checked
from ..._rules.resolution import Move
from ..._rules.state import Op, SagaState
from ...effects.operation import Operation
from ...effects.outcomes import Rejected, SagaError, describe
from ...effects.shapes import ANY
from ..core.execution import Execution
from ..core.steps import Procedure, Query
from . import admission, call_inputs, read_tracking
from .operation_handle import Handle

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True)
class Plan:
    """What a check is given."""

    id: str
    operations: list[Operation[Any]]
    """In the order of their calls: all that are confirmed or staged, less what discarded branches took back.

    For a write that stands alone, those of its whole turn."""
    scope: str | None
    actor: str | None
    context: Mapping[str, Any]
    _execution: Execution = field(repr=False, compare=False)
    _planned: Mapping[Op, Handle] = field(repr=False, compare=False)

    @cached_property
    def dag(self) -> networkx.DiGraph[str]:
        """As `Receipt.dag`, but each node's `operation` is an `Operation`."""
        graph = self._execution.receipt().dag
        for op in self._execution.saga.ops:
            graph.nodes[op.key]["operation"] = (
                self._planned[op] if op in self._planned else _Planned(self._execution, op)
            )
        graph.add_nodes_from((it.key, {"operation": it}) for it in self.operations if it.key not in graph)
        return graph


class _Planned(Handle):
    """An operation as a check sees it. Reading a preview that is not known fails the check, where None would pass."""

    __slots__ = ("assumed", "late", "unknown")

    def __init__(self, execution: Execution, op: Op) -> None:
        super().__init__(execution, op, returned=op.read_only)
        self.late: tuple[Any, ...] = ()  # a preview that was made for the checks alone, in its stored form
        self.unknown: str | None = None  # why it has no preview, though its effect does
        self.assumed = False  # a check has read a preview that was made from a ref

    @property
    def preview(self) -> Any:
        if self.unknown:
            raise SagaError(f"the preview of {self.op.effect} is not known: {self.unknown}")
        self.assumed = approvals.has_refs(self.op) and self.op.has_preview
        function = self.execution.runtime.contracts[self.op.effect].preview
        return function.result.load(self.late[0]) if function and self.late else super().preview


def _planned(execution: Execution, op: Op) -> Procedure[_Planned]:
    """Give an operation the preview that it has not had, as one that was joined or confined has not."""
    planned, contract = _Planned(execution, op), execution.runtime.contracts[op.effect]
    if contract.preview is None:
        return planned
    if approvals.has_refs(op) and not op.joined:
        # What the check reads is compared at release, which a transaction that is under way cannot do.
        if op.preview is None or contract.transactional:
            planned.unknown = "an argument is the result of a staged call. Declare that one with stageable=False"
    elif op.has_preview:
        pass
    elif not admission.may_preview(execution, contract, op):
        planned.unknown = "it is confined, and not approved"
    else:
        try:
            planned.late = ((yield from admission.take_preview(execution, contract, op)),)
        except Exception as error:
            planned.unknown = describe(error)
    return planned


def check(execution: Execution, move: Move) -> Procedure[None]:
    """The last look before the decision: the checks, and then write skew."""
    saga, checked = execution.saga, Checked(e="checked")
    if execution.runtime.checks:
        yield from execution.flush()  # with the request journaled, a worker goes on if this owner stops
        if fillable := [op for op in saga.deferred if approvals.can_be_filled(saga, op)]:
            for op in fillable:
                yield from admission.fill(execution, op)
            return None  # one may have failed, so the planner looks again
        if reason := (yield from _run_checks(execution, checked)):
            return execution.begin_abort(reason)
        if saga.approvals:
            yield from execution.read_inbox()  # an approval may have been taken back meanwhile
    with execution.lock:
        may_skew = move.stands(saga) and write_skew.is_possible(saga)
    if may_skew and (reason := (yield from read_tracking.find_write_skew(execution))):
        return execution.begin_abort(reason)
    with execution.lock:
        if move.stands(saga):
            execution.record(checked)


def _is_backed_out(saga: SagaState, op: Op) -> bool:
    """What a discarded branch could not undo is still in place, so a budget must count it."""
    return op.in_discarded_branch and not is_residue(saga, op)


def _earlier_in_its_turn(execution: Execution) -> Procedure[list[Operation[Any]]]:
    """What the turn did before a write that stands alone. Without it, a model could split a plan to pass a check."""
    runtime, saga = execution.runtime, execution.saga
    found = yield Query(partial(runtime.store.starting_with, chats.turn_of(saga.id), chats.ALL))
    others = (Execution.read_only(runtime, it) for it in sorted(found, key=lambda it: it.uid) if it.id != saga.id)
    return [_Planned(other, op) for other in others for op in other.saga.ops if not op.void]


def _run_checks(execution: Execution, checked: Checked) -> Procedure[str | None]:
    """Returns why the saga must abort, if it must. A check that raises has not passed."""
    saga, planned = execution.saga, dict[Op, _Planned]()
    with execution.lock:  # an enqueued call that has failed stays in its plan, since a person may retry it
        kept = [op for op in saga.ops if saga.enqueued or not (op.void or _is_backed_out(saga, op))]
    for op in kept:
        planned[op] = yield from _planned(execution, op)
    try:
        context = ANY.load(saga.context) or {}
    except ValueError as error:
        return f"its checks could not be run, as its context cannot be rebuilt: {describe(error)}"
    earlier = (yield from _earlier_in_its_turn(execution)) if saga.alone else []
    plan = Plan(saga.id, [*earlier, *planned.values()], saga.scope, saga.actor, context, execution, planned)
    for name, function in execution.runtime.checks.items():
        try:
            answer = yield call_inputs.ask(function, plan)
            # None passes, unless the check says that it answers yes or no.
            if answer is not True and (answer is not None or function.signature.return_annotation in (bool, "bool")):
                raise answer if isinstance(answer, Rejected) else Rejected(f"it returned {answer!r}")
        except Exception as error:
            verb = "refused the plan" if isinstance(error, Rejected) else "could not be run"
            return f"the {name} {verb}: {describe(error)}"
    if assumed := [op.n for op, it in planned.items() if it.assumed]:
        checked["assumed"] = assumed
    return None
