"""What the plugin puts around a workflow's code and its handlers."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError
from temporalio.worker import (
    ContinueAsNewInput,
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

_FINAL = Diverged, Unresolved, Unsettled
_FINAL_TYPES = {kind.__name__ for kind in (*_FINAL, Aborted)}


class SagaInterceptor(Interceptor):
    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[PLUGGED_IN] = lambda: None
        return _Inbound


class _Outbound(WorkflowOutboundInterceptor):
    async def start_child_workflow(self, input: StartChildWorkflowInput) -> workflow.ChildWorkflowHandle[Any, Any]:
        if input.workflow == GUARD:
            return await super().start_child_workflow(input)
        run = _reruns.Run.current()
        parent = replace(run.place, is_rerun=run.is_rerun)
        return await run.children.start(parent, _reruns.handler.get(), input, super().start_child_workflow)

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        if (run := _reruns.Run.current()).place.path:
            input.headers = {**input.headers, **run.continued().header()}
        super().continue_as_new(input)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


class _Inbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = _reruns.Run(outbound.info())
        super().init(_Outbound(outbound))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        """Temporal does not retry a workflow whose saga needs a person, or would only give the same error again."""
        self._run.main = asyncio.current_task()
        try:
            return await super().execute_workflow(input)
        except Exception as error:
            if final := self._final(error):
                raise final from None
            causes = list(_causes(error))
            if reports := [nonce for nonce, handled in self._run.handling.items() if handled in causes]:
                workflow.upsert_memo({_names.FAILURE + nonce: True for nonce in reports})
            raise

    def _final(self, error: Exception) -> ApplicationError | None:
        is_left = isinstance(error, Aborted) and error.receipt.residue and error.receipt.id in self._run.ours
        if is_left or isinstance(error, _FINAL) or error in self._run.final:
            return ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
        if isinstance(error, ChildWorkflowError) and workflow.info().retry_policy:  # Temporal would not look inside it
            for cause in _causes(error):
                if isinstance(cause, ApplicationError) and cause.non_retryable and cause.type in _FINAL_TYPES:
                    return ApplicationError(cause.message, type=cause.type, non_retryable=True)
        return None

    async def handle_signal(self, input: HandleSignalInput) -> None:
        """A reset delivers a run's signals again. A retry does not, so a signal that it gets is a new request."""
        _reruns.handler.set(_names.tag("signal", workflow.info().original_execution_run_id))
        await super().handle_signal(input)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        _reruns.handler.set(_names.tag("update", input.id))
        return await super().handle_update_handler(input)
