"""Checks: named functions over the whole plan, run just before the decision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._rules.resolution import Move
from ..effects.operation import Operation
from ..effects.outcomes import Rejected, describe
from ..effects.values import decode
from . import inputs
from .handles import Handle
from .ownership import Run
from .steps import Procedure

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
    _run: Run = field(repr=False, compare=False)

    @cached_property
    def dag(self) -> networkx.DiGraph[str]:
        """As `Receipt.dag`, but each node's `operation` is an `Operation`."""
        graph = self._run.receipt().dag
        for op in self._run.saga.ops:
            graph.nodes[op.key]["operation"] = Handle(self._run, op)
        return graph


def check(run: Run, move: Move) -> Procedure[None]:
    """A check passes by returning None or True. One that breaks has not passed, so it aborts too."""
    saga = run.saga
    yield from run.flush()  # with the request journaled, a worker goes on if this owner stops
    with run.lock:
        kept: list[Operation[Any]] = [Handle(run, op) for op in saga.ops if not (op.void or op.lost)]
    plan = Plan(saga.id, kept, saga.scope, saga.actor, decode(saga.context) or {}, run)
    for name, function in run.host.checks.items():
        try:
            answer = yield inputs.ask(function, plan)
            if answer is not None and answer is not True:
                raise answer if isinstance(answer, Rejected) else Rejected(f"it returned {answer!r}")
        except Exception as error:
            verb = "refused the plan" if isinstance(error, Rejected) else "could not be run"
            return run.doom(f"the {name} {verb}: {describe(error)}")
    if saga.approvals:
        yield from run.read_mail()  # an approval may have been taken back meanwhile
    with run.lock:
        if move.stands(saga):
            run.record({"e": "checked"})
