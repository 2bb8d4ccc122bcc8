"""What a Temporal worker needs in order to run sagas."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import ReplayerConfig, Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from .._coordinator import Coordinator
from .._internal import open_runtime_of, runtime_of
from ..effects.outcomes import SagaError
from ..stores.codec import Codec, Rows
from ._activities import activities
from ._interceptor import SagaInterceptor
from ._relay import Relay
from ._sealing import sealed
from ._workflows import Guard, Settlement


class SagaPlugin(SimplePlugin):
    """For `Worker(plugins=[...])`. It lets workflows use `WorkflowSaga`, and fail with this library's errors.

    With a coordinator, the worker also does the sagas' work: the calls of the effects routed to its task queue; or, if
    none are, the calls of all unrouted effects, and settlement. Its codec also encrypts what the sagas put in
    Temporal's history. A worker that has no coordinator is given that `codec` here.
    """

    def __init__(self, coordinator: Coordinator | None = None, *, codec: Codec | None = None) -> None:
        if not isinstance(coordinator, Coordinator | None):
            raise TypeError(f"SagaPlugin takes a Coordinator, or nothing, not a {type(coordinator).__name__}")
        if coordinator and codec is not None:
            raise TypeError("SagaPlugin uses its coordinator's codec. Pass it as Coordinator(codec=)")
        self._coordinator = coordinator
        self._codec = (runtime_of(coordinator).store.rows if coordinator else Rows(codec)).codec
        super().__init__(
            "saga",
            data_converter=partial(sealed, self._codec) if self._codec else None,
            interceptors=[SagaInterceptor()],
            activities=activities(coordinator) if coordinator else None,
            workflows=[Guard, Settlement] if coordinator else None,
            workflow_runner=self._runner,
            workflow_failure_exception_types=[SagaError],
        )

    def _runner(self, runner: WorkflowRunner | None) -> WorkflowRunner:
        """The sandbox would import the effects' modules again for each run, and with them clients and coordinators.

        It would also crash on the usual codec's `cryptography`, whose extension cannot be imported twice.
        """
        runner = runner or SandboxedWorkflowRunner()
        if not isinstance(runner, SandboxedWorkflowRunner):
            return runner
        contracts = runtime_of(self._coordinator).contracts.values() if self._coordinator else ()
        modules = {getattr(contract.do.function.inner, "__module__", "saga") for contract in contracts} - {"__main__"}
        return replace(
            runner, restrictions=runner.restrictions.with_passthrough_modules("saga", "cryptography", *modules)
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if self._coordinator:
            runtime, queue = runtime_of(self._coordinator), config.get("task_queue")
            runtime.queues |= {queue if queue in runtime.routes.values() else None}
        if self._codec:  # a worker has its client's converter
            client = config["client"].config(active_config=True)
            client["data_converter"], client["plugins"] = sealed(self._codec, client["data_converter"]), []
            config["client"] = Client(**client)
        return super().configure_worker(config)

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        """Our own workflows replay with no coordinator."""
        if not self._coordinator:
            config["workflows"] = [*config.get("workflows", ()), Guard, Settlement]
        return super().configure_replayer(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        runtime = open_runtime_of(self._coordinator) if self._coordinator else None
        if runtime is None or worker.task_queue in runtime.routes.values():
            return await next(worker)
        relay = asyncio.create_task(Relay(runtime, worker.client, worker.task_queue).run())
        try:
            await next(worker)
        finally:
            relay.cancel()
