"""What the plugin puts around a workflow's code and its handlers."""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ExecuteWorkflowInput,
    HandleSignalInput,
    HandleUpdateInput,
    Interceptor,
    StartChildWorkflowInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from .._errors import Aborted, Diverged, Unsettled
from ..effects.operation import Unresolved
from . import _names, _reruns
from ._wire import GUARD, PLUGGED_IN


class SagaInterceptor(Interceptor):
    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[PLUGGED_IN] = lambda: None
        return _Inbound


class _Outbound(WorkflowOutboundInterceptor):
    async def start_child_workflow(self, input: StartChildWorkflowInput) -> workflow.ChildWorkflowHandle[Any, Any]:
        if input.workflow != GUARD:
            header = Payload(metadata={"encoding": b"json/plain"}, data=_reruns.Run.current().header_for(input.id))
            input.headers = {**input.headers, _reruns.HEADER: header}
        return await super().start_child_workflow(input)


class _Inbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = _reruns.Run(outbound.info())
        super().init(_Outbound(outbound))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        """Temporal does not retry a workflow whose saga needs a person, or would only give the same error again."""
        self._run.main = asyncio.current_task()
        try:
            return await super().execute_workflow(input)
        except (Aborted, Diverged, Unresolved, Unsettled) as error:
            if isinstance(error, Aborted) and not (error.receipt.residue and error.receipt.id in self._run.ours):
                raise
            raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None

    async def handle_signal(self, input: HandleSignalInput) -> None:
        """A reset delivers a run's signals again. A retry does not, so a signal that it gets is a new request."""
        _reruns.handler.set(_names.tag("signal", workflow.info().original_execution_run_id))
        await super().handle_signal(input)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        _reruns.handler.set(_names.tag("update", input.id))
        return await super().handle_update_handler(input)
