"""Where a saga's workflow stands. A run of its function starts from the top, and goes on until it ends or stops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..effects.values import comparable
from . import masking
from .events import Planned, Returned, Started, Stopped
from .jitter import jitter

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 300.0


class WorkflowState:
    # `due`: its last run ended with its owner, or it has had none. `waiting`: a run stopped, and says for what.
    phase: Literal["running", "due", "waiting", "diverged"] = "running"
    needs: str | None = None  # an effect that the process which runs it next must serve
    why: str | None = None  # how it diverged
    again_at = 0.0
    pauses = 0  # how often it has been put off

    def __init__(self, event: Planned) -> None:
        self.name = event["workflow"]
        self.arguments: dict[str, Any] | None = event.get("arguments")  # None once erased
        self.starts = [event["t"]]  # of its runs
        self.returned: list[tuple[int, int]] = []  # each operation, with how many the saga had by then


def registered_as(name: str) -> str:
    """Its name among those of a worker's effects and checks."""
    return f"workflow {name}"


def unfinished(saga: SagaState) -> WorkflowState | None:
    """The saga's workflow, if its function has yet to come to its end."""
    return saga.workflow if saga.workflow and not saga.decided else None


def next_run(saga: SagaState) -> float | None:
    """When a worker is to run it. One that stopped for a call waits until nothing is open."""
    workflow = unfinished(saga)
    if workflow is None or workflow.phase in ("running", "diverged") or (workflow.phase == "waiting" and saga.open):
        return None
    return workflow.again_at


def is_put_off(saga: SagaState, now: float) -> bool:
    workflow = unfinished(saga)
    return workflow is not None and workflow.phase == "waiting" and workflow.again_at > now


def time_into_run(workflow: WorkflowState, op: Op) -> float:
    """How long the run that made a call took to come to it."""
    return op.at - max((at for at in workflow.starts if at <= op.at), default=op.at)


def made_again(saga: SagaState) -> set[str]:
    """The keys of calls that never got their turn, and that a later run has replaced."""
    if not (unsent := [op for op in saga.ops if op.discarded and not op.admitted]):
        return set()
    last = {(op.effect, comparable(op.args)): op for op in saga.ops}
    return {op.key for op in unsent if last[op.effect, comparable(op.args)] is not op}


def planned(saga: SagaState, event: Planned) -> None:
    saga.workflow = WorkflowState(event)
    if names := event.get("sensitive", {}).get("args"):
        masking.note_values(saga, [value for name, value in event.get("arguments", {}).items() if name in names])


def started(saga: SagaState, event: Started) -> None:
    assert saga.workflow
    saga.workflow.phase, saga.workflow.needs, saga.workflow.again_at = "running", None, 0.0
    saga.workflow.starts.append(event["t"])


def returned(saga: SagaState, leg: Leg, event: Returned) -> None:
    assert saga.workflow
    saga.workflow.returned.append((leg.op.n, len(saga.ops)))


def stopped(saga: SagaState, event: Stopped) -> None:
    workflow = saga.workflow
    assert workflow
    workflow.why, workflow.needs = event.get("why"), event.get("needs")
    workflow.phase = "diverged" if workflow.why else "waiting"
    if event.get("later"):
        # Two that get in each other's way must not always run at once.
        pause = min(_FIRST_PAUSE * 2.0 ** min(workflow.pauses, 60), _LONGEST_PAUSE)
        workflow.again_at = event["t"] + pause * jitter(saga.uid, workflow.pauses)
        workflow.pauses += 1


def owner_left(workflow: WorkflowState) -> None:
    if workflow.phase == "running":
        workflow.phase = "due"


def claimed(workflow: WorkflowState) -> None:
    """The new owner may have other code than the one in which it diverged."""
    if workflow.phase == "diverged":
        workflow.phase = "due"
