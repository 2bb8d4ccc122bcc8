"""`saga worker --temporal`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from urllib.parse import urlsplit

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from .._coordinator import Coordinator
from .._internal import runtime_of
from ..effects.outcomes import SagaError, describe
from ._plugin import SagaPlugin

_PORT = 7233
_TICK = 0.05
_RECONNECT = 1.0
_LATELY = 10.0  # seconds within which a loop that turns has done so, and a server that is up has answered
_STICKY = timedelta(seconds=2)  # how long a workflow waits for the worker that had it last, which may be dead
_PASSING = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.RESOURCE_EXHAUSTED)


def configure(address: str, namespace: str | None) -> ClientConnectConfig:
    """TLS, the API key and the default namespace come from the SDK's own variables and profile."""
    text = address.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else _PORT)
    except ValueError:
        host = None
    if not host or host.isdecimal() or " " in host or parts.scheme not in ("", "grpc", "http", "https"):
        raise ValueError("--temporal takes the server's host and port, such as localhost:7233")
    if "@" in parts.netloc or parts.path.strip("/") or parts.query:
        raise ValueError("--temporal takes only a host and port. Use --namespace, and TEMPORAL_API_KEY for a key")
    try:
        config = ClientConfig.load_client_connect_config()
    except (RuntimeError, OSError) as error:
        raise ValueError(f"Temporal's configuration (TEMPORAL_* or its profile) cannot be used: {error}") from None
    config["target_host"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    config["namespace"] = (namespace or "").strip() or config.get("namespace") or "default"
    if parts.scheme == "https":
        config["tls"] = config.get("tls") or True
    return config


class Serving:
    def __init__(self, config: ClientConnectConfig, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        self.place = f"Temporal at {config.get('target_host')} (namespace {config.get('namespace')})"
        self._turned_at = time.monotonic()
        self._connected = self._watched = False

    def is_turning(self) -> bool:
        return time.monotonic() - self._turned_at < _LATELY

    def is_connected(self) -> bool:
        """The server is asked only while someone wants to know."""
        self._watched = True
        return self._connected

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._turned_at = time.monotonic()
            await asyncio.sleep(_TICK)

    async def _watch(self, client: Client) -> None:
        request, within = DescribeNamespaceRequest(namespace=client.namespace), timedelta(seconds=_LATELY)
        while True:
            await asyncio.sleep(_RECONNECT)
            if self._watched:
                self._watched = False
                try:
                    await client.workflow_service.describe_namespace(request, timeout=within)
                    self._connected = True
                except RPCError:
                    self._connected = False

    async def run(
        self,
        coordinator: Coordinator,
        queue: str,
        concurrency: int,
        limit: float,
        stopping: Callable[[], bool],
        ready: Callable[[], None],
        draining: Callable[[], None],
    ) -> bool:
        """Serve until asked to stop. Returns whether all that was in flight ended within `limit`."""
        stop, connecting = asyncio.create_task(self._until(stopping)), asyncio.create_task(self._connect())
        await asyncio.wait([stop, connecting], return_when=asyncio.FIRST_COMPLETED)
        if not connecting.done():
            return True
        worker = Worker(
            connecting.result(),
            task_queue=queue,
            plugins=[SagaPlugin(coordinator)],
            max_concurrent_activities=concurrency,
            graceful_shutdown_timeout=timedelta(seconds=limit),
            sticky_queue_schedule_to_start_timeout=_STICKY,
        )
        self._connected = True
        running, watching = asyncio.create_task(worker.run()), asyncio.create_task(self._watch(connecting.result()))
        ready()
        await asyncio.wait([stop, running], return_when=asyncio.FIRST_COMPLETED)
        watching.cancel()
        if running.done():
            raise SagaError(f"the worker on {self.place} stopped: {describe(running.exception())}")
        runtime = runtime_of(coordinator)
        runtime.draining = True
        draining()
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.shutdown(), limit)
        return not runtime.live

    async def _connect(self) -> Client:
        said = None
        while True:
            try:
                client = await Client.connect(**self._config)
                await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
                return client
            except RPCError as error:
                if error.status not in _PASSING:
                    raise SagaError(
                        f"{self.place} refused the worker: {error.message} Check --namespace and the credentials"
                    ) from None
                why = error.message
            except RuntimeError as error:
                why = str(error)
            except ValueError as error:
                raise SagaError(f"{self.place} cannot be used: {error}") from None
            if why != said:
                self._say(f"waiting: {self.place} cannot be reached: {why}")
            said = why
            await asyncio.sleep(_RECONNECT)
