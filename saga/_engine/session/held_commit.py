"""A commit that its caller asks for only while the approvals are in force.

Asked for sooner or for longer, a late approval could commit the saga of a caller that is gone.
"""

from __future__ import annotations

import copy
import math

from ..._rules import status
from ..._rules.events import JournalEvent
from ..._rules.planner import plan
from ..._rules.state import SagaState
from ..._rules.transitions import SETTLED
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution
from . import lifecycle

_MARGIN = 0.1  # seconds by which a commit's deadline comes before an approval lapses


def hold_or_request(execution: Execution) -> bool:
    """Whether the commit is held. If not, it is asked for only for as long as the approvals last."""
    with execution.lock:
        saga, lapses = execution.saga, _lapses_if_held(execution.runtime, execution.saga)
        if execution.owned:
            for lapse in lapses or ():
                execution.record(lapse)
            given = [op.approval.until for op in saga.approvals if op.state == "staged" and op.approval.by]
            if lapses is None and given:
                lifecycle.request_commit(
                    execution, min(min(given) - execution.now() - _MARGIN, lifecycle.COMMIT_WITHIN)
                )
    return lapses is not None


def must_wait(runtime: BaseRuntime, saga: SagaState) -> bool:
    """Whether the caller has nothing to do yet: the saga is not settled, and its held commit has no next step."""
    return saga.state not in SETTLED and (saga.decided or _lapses_if_held(runtime, saga) == [])


def _lapses_if_held(runtime: BaseRuntime, saga: SagaState) -> list[JournalEvent] | None:
    """The events that ask again for the approvals that have lapsed, or None if the commit need not be held.

    It is held while an undecided saga lacks an approval, and would not abort anyway if it were asked to commit.
    """
    now = runtime.store.now()
    if saga.decided or not any(status.waits_for_approval(saga, op, now) for op in saga.approvals):
        return None
    asked = copy.copy(saga)
    asked.deadline = math.inf
    records = plan(asked, runtime.contracts, now, checks=runtime.check_names).records
    if any(event["e"] == "moved" for event in records):
        return None
    return [event for event in records if event["e"] == "expired"]
