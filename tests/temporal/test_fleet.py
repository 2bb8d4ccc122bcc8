"""Sagas on a real Temporal server, judged by the service's ledger. One test, since a fleet is costly to start."""

import asyncio
import warnings
from contextlib import closing

import pytest

from benchmarks import service, temporal
from saga import Coordinator
from tests.missing import skip_or_fail


@pytest.fixture
def fleet(postgres_url, tmp_path):
    if temporal.find_binary() is None:
        reason = f"the Temporal tests were NOT RUN: {temporal.HOW_TO_GET_ONE}"
        warnings.warn(reason, stacklevel=1)
        skip_or_fail(reason)
    from . import shop
    from .fleet import Fleet

    options = {"workflows": shop.WORKFLOWS, "routes": shop.ROUTES, "codec": shop.CODEC}
    with (
        service.start() as outside,
        Coordinator(postgres_url, shop.EFFECTS, background=False, **options) as coordinator,
        closing(temporal.Server()) as server,
    ):
        fleet = Fleet(server, outside, coordinator, postgres_url, tmp_path)
        try:
            server.start()
            coordinator.recover()
            fleet.spawn()
            yield fleet
        finally:
            fleet.kill()
            fleet.launcher.close()
            for log in fleet.logs:
                print(log.name, log.read_text()[-6000:], sep="\n")


@pytest.mark.timeout(720)
def test_sagas_on_a_fleet(fleet, subtests):
    from temporalio.client import Client
    from temporalio.worker import Worker
    from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

    from saga.temporal import SagaPlugin

    from . import reruns, scenarios, shop
    from .fleet import PATIENCE
    from .flows import Behind, Flow
    from .rerun_flows import Rerun

    async def side_by_side(some):
        tasks = [asyncio.ensure_future(asyncio.wait_for(scenario(fleet), PATIENCE)) for scenario in some]
        await asyncio.wait(tasks)
        for scenario, task in zip(some, tasks, strict=True):
            with subtests.test(scenario.__name__):
                task.result()

    async def main():
        fleet.client = await Client.connect(fleet.server.address)
        await fleet.ready()
        # Debug mode only turns off the deadlock detector, which a loaded machine would trip.
        options = {"plugins": [SagaPlugin(codec=shop.CODEC)], "debug_mode": True}
        options["patch_activation_callback"] = reruns.is_upgraded
        # Other tests' packages install beartype's import hook. Importing it in each run times out the first tasks.
        restrictions = SandboxRestrictions.default.with_passthrough_modules("beartype")
        options["workflow_runner"] = SandboxedWorkflowRunner(restrictions=restrictions)
        async with Worker(fleet.client, task_queue="flows", workflows=[Behind, Flow, Rerun], **options):
            await side_by_side(scenarios.CALM + reruns.CALM)
            for scenario in scenarios.IN_TURN:
                await side_by_side([scenario])

    asyncio.run(main())
