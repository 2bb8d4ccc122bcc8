"""Sagas on Temporal, which schedules the work while the journal stays the record of effects."""

from ._block import WorkflowSaga
from ._plugin import SagaPlugin

__all__ = ["SagaPlugin", "WorkflowSaga"]
