"""A Temporal server, PostgreSQL, the stand-in service and three worker processes. Workflow code runs in this one."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock
from uuid import uuid4

import httpx
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from typer.testing import CliRunner

from benchmarks import temporal
from saga import NotFound
from saga._cli import app
from saga.console import application

from .launcher import Launcher

ROOT = Path(__file__).parent.parent.parent
TOKEN = "a-token-for-the-console"
PATIENCE = 240  # for all the scenarios that run side by side


class Fleet:
    def __init__(self, server, service, coordinator, url, folder):
        self.server, self.service, self.coordinator, self.folder = server, service, coordinator, folder
        self.variables = temporal.environment() | {"JOURNAL": url, "SERVICE": str(service.port), "MARKERS": str(folder)}
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be half of each worker's CPU time
        self.workers, self.logs, self.payers = {}, [], set()
        self.client, self.launcher = None, Launcher(ROOT, self.variables)

    def command(self, *options):
        return ["saga", "worker", "tests.temporal.app:coordinator", "--temporal", self.server.address, *options]

    def spawn(self, *names):
        commands = {
            "command": self.command(),
            "embedded": ["tests.temporal.app", self.server.address],
            "payments": self.command("--task-queue", "payments"),
        }
        for name in names or commands:
            self.logs.append(log := self.folder / f"{len(self.logs)}-{name}.log")
            process = self.launcher.start(commands[name], {"CARD_SECRET": "s3cret"} if name == "payments" else {}, log)
            self.workers[name] = process, log
            if name == "payments":
                self.payers.add(process.pid)

    async def ready(self):
        for process, log in self.workers.values():
            await until(lambda: process.poll() is not None or "is ready" in log.read_text())  # noqa: B023
            assert process.poll() is None, log.read_text()

    def kill(self):
        for process, _ in self.workers.values():
            process.send_signal(signal.SIGKILL)
            process.wait()
        self.workers = {}

    async def program(self, *words, cwd=ROOT):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(sys.executable, *words, cwd=cwd, env=self.variables, **pipes)
        try:
            output = (await process.communicate())[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0, output
        return output

    def operator(self, *words):
        """The `saga` command, in this process."""
        with mock.patch.dict(os.environ, JOURNAL=self.variables["JOURNAL"], SAGA_OPERATOR="ada"):
            result = CliRunner().invoke(app, [*words, "--app", "tests.temporal.app:coordinator"])
        assert result.exit_code == 0, result.output

    async def console(self, id, action="", **form):
        """A saga's page in the console, or one of its forms."""
        console = application(self.coordinator, token=TOKEN)
        options = {"base_url": "http://localhost", "headers": {"Authorization": f"Bearer {TOKEN}"}}
        page = f"/sagas/{self.coordinator._runtime.store.load(id).uid}"
        async with httpx.AsyncClient(transport=httpx.ASGITransport(console), **options) as browser:
            response = await (browser.post(f"{page}/{action}", data=form) if action else browser.get(page))
        assert response.status_code == (303 if action else 200), response.text
        return response.text

    async def start(self, plan, subject, **options):
        return await self.client.start_workflow(
            "Flow", args=[plan, subject], id=f"{plan}-{subject}", task_queue="flows", **options
        )

    async def run(self, plan, subject, **options):
        return await (await self.start(plan, subject, **options)).result()

    async def failure(self, plan, subject):
        return await failure_of(await self.start(plan, subject))

    async def waiting(self, handle, activity="saga.wait", tries=2):
        """Returns the workflow's description, once that activity has found nothing to answer."""
        while True:
            found = await handle.describe()
            assert found.close_time is None, f"the workflow is {found.status.name}"
            pending = found.raw_description.pending_activities
            if any(it.activity_type.name == activity and it.attempt >= tries for it in pending):
                return found
            await asyncio.sleep(0.5)

    async def reset(self, handle, point):
        await self.client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace="default",
                workflow_execution=WorkflowExecution(workflow_id=handle.id),
                workflow_task_finish_event_id=point.event_id,
                request_id=str(uuid4()),
            )
        )
        return self.client.get_workflow_handle(handle.id)

    async def entries(self, subject):
        return [it for it in await asyncio.to_thread(self.service.ledger) if it.intention.startswith(f"{subject}/")]

    async def done(self, subject):
        """What the service recorded."""
        return Counter(entry.tool for entry in await self.entries(subject))

    async def receipt(self, id, condition):
        def look():
            try:
                return condition(receipt := self.coordinator.receipt(id)) and receipt
            except NotFound:
                return None

        return await until(look)

    async def settled(self, id):
        return await self.receipt(id, lambda receipt: receipt.state in ("committed", "aborted"))

    async def stalled(self, subject):
        await until((self.folder / subject).exists)

    def let_on(self, subject):
        (self.folder / f"{subject}.go").touch()

    def settlement(self, id):
        return self.client.get_workflow_handle(f"saga-settlement/{self.coordinator._runtime.store.load(id).uid}")


def scenarios_in(names):
    """The public coroutine functions that a module has defined so far."""
    found = (it for name, it in names.items() if asyncio.iscoroutinefunction(it) and name[0] != "_")
    return [it for it in found if it.__module__ == names["__name__"]]


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := await asyncio.to_thread(condition)):
        assert time.monotonic() < deadline, "it did not happen in time"
        await asyncio.sleep(0.3)
    return found


async def failure_of(handle):
    try:
        result = await handle.result()
    except WorkflowFailureError as error:
        return error.cause
    raise AssertionError(f"the workflow returned {result!r}")


async def first_events(handle, kind, count=1):
    """Waits for them."""
    found = []
    async for event in handle.fetch_history_events(wait_new_event=True):
        found += [event] * event.HasField(f"{kind}_event_attributes")
        if len(found) == count:
            return found
    raise AssertionError(f"the workflow ended with {len(found)} of {count} {kind} events")


async def events(handle, kind):
    return [event for event in (await handle.fetch_history()).events if event.HasField(f"{kind}_event_attributes")]
