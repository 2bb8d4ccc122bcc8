"""Checks: named functions over the whole plan, run just before the decision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..._rules.resolution import Move
from ...effects.operation import Operation
from ...effects.outcomes import Rejected, describe
from ...effects.values import decode
from ..core.execution import Execution
from ..core.steps import Procedure
from . import call_inputs
from .operation_handle import Handle

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True)
class Plan:
    """What a check is given."""

    id: str
    operations: list[Operation[Any]]
    """In the order of their calls: all that are confirmed or staged, apart from those of discarded branches."""
    scope: str | None
    actor: str | None
    context: Mapping[str, Any]
    _execution: Execution = field(repr=False, compare=False)

    @cached_property
    def dag(self) -> networkx.DiGraph[str]:
        """As `Receipt.dag`, but each node's `operation` is an `Operation`."""
        graph = self._execution.receipt().dag
        for op in self._execution.saga.ops:
            graph.nodes[op.key]["operation"] = Handle(self._execution, op)
        return graph


def check(execution: Execution, move: Move) -> Procedure[None]:
    """A check passes by returning None or True. One that raises has not passed, so it aborts too."""
    saga = execution.saga
    yield from execution.flush()  # with the request journaled, a worker goes on if this owner stops
    with execution.lock:
        kept: list[Operation[Any]] = [
            Handle(execution, op) for op in saga.ops if not (op.void or op.in_discarded_branch)
        ]
    plan = Plan(saga.id, kept, saga.scope, saga.actor, decode(saga.context) or {}, execution)
    for name, function in execution.runtime.checks.items():
        try:
            answer = yield call_inputs.ask(function, plan)
            if answer is not None and answer is not True:
                raise answer if isinstance(answer, Rejected) else Rejected(f"it returned {answer!r}")
        except Exception as error:
            verb = "refused the plan" if isinstance(error, Rejected) else "could not be run"
            return execution.begin_abort(f"the {name} {verb}: {describe(error)}")
    if saga.approvals:
        yield from execution.read_inbox()  # an approval may have been taken back meanwhile
    with execution.lock:
        if move.stands(saga):
            execution.record({"e": "checked"})
