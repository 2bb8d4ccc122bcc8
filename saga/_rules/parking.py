"""Whether a process has the code for a saga's work. If not, the saga is parked: nothing is sent, and it is flagged."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..effects.contract import Contract
from ..effects.workflow import Workflow
from . import approvals, fit, workflows
from .state import Op, SagaState
from .transitions import LANDED, SETTLED

Workflows = Mapping[str, Workflow[..., Any]]


class Parking(NamedTuple):
    needs: str  # the name of an effect, a check or a workflow
    why: str | None = None  # why the code that has that name here will not do. None if no code has it

    def __str__(self) -> str:
        if self.why is None:
            return f"it waits for a coordinator that has {self.needs!r} registered"
        return f"it waits for a process whose {self.needs!r} fits what was journaled: {self.why}"


def reason(
    saga: SagaState, contracts: Mapping[str, Contract], known: Workflows, checks: Collection[str]
) -> Parking | None:
    """Why a process with this code can do nothing for the saga as it stands."""
    found = _unregistered(saga, contracts)
    if saga.workflow and not saga.decided:
        found = found or _for_the_workflow(saga, contracts, known)
    is_checked = bool(saga.checks or checks) and saga.state == "open" and saga.decided
    if is_checked:
        found = found or _missing_for_checks(saga, contracts, checks)
    if saga.own_from and not found:
        found = _misfit(saga, contracts, is_checked)
    if found and found.why is None and saga.unfit and saga.needs:
        return Parking(saga.needs, saga.unfit)  # it is one more process that the saga does not fit
    return found


def foreseen(
    saga: SagaState, contracts: Mapping[str, Contract], known: Workflows, checks: Collection[str]
) -> Parking | None:
    """`reason`, now or once the saga commits or aborts."""
    futures: list[dict[str, Any]] = [{}]
    futures += [{"deadline": math.inf}] if not saga.decided else []
    futures += [{"state": "aborting"}] if saga.can_abort else []
    for changes in futures:
        then = copy.copy(saga)
        for name, value in {**changes, "misfits": None, "unfit": None}.items():
            setattr(then, name, value)
        if found := reason(then, contracts, known, checks):
            return found
    return None


def _unregistered(saga: SagaState, contracts: Mapping[str, Contract]) -> Parking | None:
    """An effect that has work left here, and is not registered."""
    if saga.effects <= contracts.keys():
        return None
    return next((Parking(op.effect) for op in saga.ops if op.effect not in contracts and _has_work(saga, op)), None)


def _for_the_workflow(saga: SagaState, contracts: Mapping[str, Contract], known: Workflows) -> Parking | None:
    workflow = saga.workflow
    assert workflow
    name = workflows.registered_as(workflow.name)
    if workflow.name not in known:
        return Parking(name)
    if workflow.needs and workflow.needs not in contracts:
        return Parking(workflow.needs)
    if workflow.phase == "diverged":
        return Parking(name, workflow.why)
    if workflow.phase != "running" and (why := known[workflow.name]._parameters.misfit(workflow.arguments or {})):
        return Parking(name, why)
    return None


def _missing_for_checks(saga: SagaState, contracts: Mapping[str, Contract], checks: Collection[str]) -> Parking | None:
    """A check that is not registered; or an effect, since a check may read any operation's arguments and preview."""
    missing = [name for name in saga.checks if name not in checks] or saga.effects - contracts.keys()
    return Parking(min(missing)) if missing else None


def _misfit(saga: SagaState, contracts: Mapping[str, Contract], is_checked: bool) -> Parking | None:
    """Only what another owner recorded can fail to fit. That is looked through again when its work may have changed."""

    def matters(op: Op) -> bool:
        return op.effect in contracts and (_has_work(saga, op) or (is_checked and not op.void))

    stage = saga.state, saga.decided, saga.inbox_read
    if saga.misfits is None or saga.misfits[0] != stage:
        inherited = filter(matters, saga.ops[: saga.own_from])
        found = {op: fit.misfit(saga, op, contracts[op.effect], contracts) for op in inherited}
        saga.misfits = stage, {op: why for op, why in found.items() if why}
    if saga.has_discarded_branches:
        for op in saga.losers.unfinished:
            if op.n < saga.own_from and matters(op) and (why := fit.misfit(saga, op, contracts[op.effect], contracts)):
                return Parking(op.effect, why)
    return next((Parking(op.effect, why) for op, why in saga.misfits[1].items() if matters(op)), None)


def _has_work(saga: SagaState, op: Op) -> bool:
    if op in saga.joins or any(leg in saga.open for leg in op.legs):
        return True
    if op.void or op.joined or any(leg.waived for leg in op.legs):
        return False
    if saga.backs_out(op):
        return op.undoable and op.do.state in LANDED
    if saga.state in SETTLED:
        return False
    if not saga.decided:  # a workflow will come to each of its calls again
        return bool(saga.workflow) or (op.approval.needed and approvals.can_be_filled(saga, op))
    return op.state == "staged" or (op.is_hold and op.leg("confirm").state == "staged")
