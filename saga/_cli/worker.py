"""`saga worker`."""

import asyncio
import logging
import os
import signal
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from .._internal import open_runtime_of
from .._worker import CONCURRENCY, POLL, Worker
from ..stores.errors import StoreError
from ..stores.store import Store
from . import health as health_check
from . import options

if TYPE_CHECKING:
    from ..temporal._serving import Serving

commands = typer.Typer()

_TICK = 0.05
_LONGEST_DRAIN = 365 * 86400.0


@commands.command()
def worker(
    target: options.Target,
    concurrency: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="How many sagas to work on at once.")
    ] = CONCURRENCY,
    drain: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for calls in flight after SIGTERM or SIGINT.")
    ] = "25s",
    temporal: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Take the work from this Temporal server: localhost:7233.")
    ] = None,
    task_queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --temporal: the task queue. The default is saga.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --temporal: overrides TEMPORAL_NAMESPACE.")
    ] = None,
    health: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Answer GET /live and /ready there. The default host is 127.0.0.1."),
    ] = None,
) -> None:
    """Carry on the sagas that are due: releases, undos, probes and recovery. Run as many as you like."""
    limit = min(options.duration(drain, "--drain", needs_unit=False), _LONGEST_DRAIN)
    if temporal is None and (task_queue or namespace):
        options.fail("--task-queue and --namespace need --temporal ADDRESS", 2)
    server = None if temporal is None else _temporal(temporal, namespace)
    health_at = None if health is None else _address(health)
    coordinator = options.load(target)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")  # unless the application has
    stop = _Stop()
    with options.reported():
        runtime = open_runtime_of(coordinator)
        status = health_check.Health(runtime, lambda: stop.asked)
        if health_at:
            _serve_health(status, *health_at)
        if not _await_journal(runtime.store, stop):
            return

        def ready(on: str = "") -> None:
            served = sum(map(runtime.serves, runtime.contracts))
            options.say(
                f"worker {os.getpid()} is ready on {options.place(runtime.store)}{on}"
                f" (effects: {served}, concurrency: {concurrency})"
            )

        def draining() -> None:
            options.say(f"draining, for at most {limit:g} s. Another signal exits at once")

        def stopping() -> bool:
            return stop.asked or runtime.outdated is not None

        if server:
            queue = (task_queue or "").strip() or "saga"
            role = "its routed effects" if queue in runtime.routes.values() else "unrouted effects and settlement"
            began = partial(ready, f" and {server.place}, task queue {queue}, for {role}")
            status.loop = lambda: health_check.Loop(True, server.is_turning(), connected=server.is_connected())
            drained = asyncio.run(server.run(coordinator, queue, concurrency, limit, stopping, began, draining))
        else:
            runtime.worker = serving = Worker(runtime, runtime.drivers, concurrency)
            status.loop = lambda: health_check.Loop(not serving.ended, serving.alive(), serving.polled_at)
            ready()
            while not stopping():
                stop.wait(_TICK)
            serving.drain()
            draining()
            drained = serving.stop(limit)
        left = ", ".join(repr(execution.saga.id) for execution in list(runtime.live.values()))
        coordinator.close(0)
    if not drained:
        options.say(
            f"still at work after {limit:g} s{left and f' on {left}'}. Another worker resolves what was in flight"
            f" once the lease of {runtime.lease:g} s has run out. To wait longer, raise --drain"
        )
        logging.shutdown()
        os._exit(1)  # a normal exit would wait for any thread pool that the tool is stuck in
    if runtime.outdated:
        options.fail(runtime.outdated)
    options.say("stopped")


def _address(text: str) -> tuple[str, int]:
    try:
        return health_check.address(text)
    except ValueError as error:
        options.fail(str(error), 2)


def _serve_health(status: health_check.Health, host: str, port: int) -> None:
    try:
        options.say(f"health checks are answered at {health_check.serve(status, host, port)}")
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or "that is no host name"
        options.fail(f"--health cannot listen on port {port} of {host}: {why}. Give it another address")


def _temporal(address: str, namespace: str | None) -> "Serving":
    options.need_extra("temporal", "temporalio", subject="--temporal")
    from ..temporal._serving import Serving, configure

    try:
        return Serving(configure(address, namespace), options.say)
    except ValueError as error:
        options.fail(str(error), 2)


class _Stop:
    """The first signal asks for a drain, and the second exits. A handler must take no lock, so this one polls."""

    asked = False

    def __init__(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if self.asked:
            os._exit(128 + number)
        self.asked = True

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.asked and time.monotonic() < deadline:
            time.sleep(_TICK)


def _await_journal(store: Store, stop: _Stop) -> bool:
    """A worker never creates a journal: one that it made at a wrong path would look healthy, and stay empty."""
    said = None
    while not stop.asked:
        try:
            if store.version_if_any() is not None:
                store.prepare()
                return True
            why = f"there is no journal at {options.place(store)} until the application or `saga migrate` creates it"
        except StoreError as error:
            if not error.transient:
                raise
            why = str(error)
        if why != said:
            options.say(f"waiting: {why}")
        said = why
        stop.wait(POLL / 2)
    return False
