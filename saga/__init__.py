"""A saga and transaction coordinator for agent tool calls."""

from ._agents.invoke import Result
from ._agents.statement import Fact
from ._agents.turn import Answer
from ._coordinator import Coordinator
from ._engine.dispatch.checks import Plan
from ._errors import Aborted, Busy, Conflict, Diverged, NotFound, Pruned, Unsettled
from ._receipt import Event, Receipt
from ._saga import Saga
from ._scope import Branch
from ._turn import Turn
from .effects.call import Call
from .effects.contract import Retry
from .effects.declare import Effect, effect
from .effects.operation import Operation, Unresolved
from .effects.outcomes import Absent, Denied, InvalidCall, NoSaga, NotSent, Partial, Pending, Rejected, SagaError
from .effects.toolsets import as_effects
from .effects.workflow import workflow
from .stores.errors import StoreError

__all__ = [
    "Aborted", "Absent", "Answer", "Branch", "Busy", "Call", "Conflict", "Coordinator", "Denied", "Diverged", "Effect",
    "Event", "Fact", "InvalidCall", "NoSaga", "NotFound", "NotSent", "Operation", "Partial", "Pending", "Plan",
    "Pruned", "Receipt", "Rejected", "Result", "Retry", "Saga", "SagaError", "StoreError", "Turn", "Unresolved",
    "Unsettled", "as_effects", "effect", "workflow",
]  # fmt: skip
