"""The gateway: an MCP server whose tools are those of other servers, run through a coordinator."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.session import ServerSession
from mcp.shared.exceptions import MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from .._coordinator import Coordinator
from .._errors import Aborted, Unsettled
from .._internal import add_effects, runtime_of
from .._receipt import Event
from ..effects.declarative.reading import ConfigError
from ..effects.outcomes import InvalidCall, SagaError, describe
from . import _catalog, _journal, _plans, _replies
from ._calls import Calls
from ._catalog import HANDLE, Catalog, Entry
from ._exchanges import Context, Exchange, Exchanges
from ._format import Config
from ._relay import FRESH, Relay
from ._upstream import Json, Upstream

log = logging.getLogger("saga")

_PATIENCE = 10.0  # seconds for which a slow server holds up the start of the others


class Gateway:
    def __init__(self, config: Config, catalog: Catalog, coordinator: Coordinator) -> None:
        self.exchanges = Exchanges()
        self._catalog, self._coordinator = catalog, coordinator
        self._listener: ServerSession | None = None  # a handshake-era client on stdio, once it has listed the tools
        self._calls = Calls(coordinator, catalog, self.exchanges, plans=config.plans)
        self._plans = _plans.Plans(coordinator, catalog, config.plan_timeout) if config.plans else None
        advice = [upstream.instructions for upstream in catalog.upstreams] + [_plans.INSTRUCTIONS] * config.plans
        self.server: Server[Any] = Server(
            "staged-saga", version=version("staged-saga"), instructions="\n\n".join(filter(None, advice)) or None
        )
        self.server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list)
        self.server.add_request_handler("tools/call", types.CallToolRequestParams, self._call)
        Relay(catalog.upstreams, self.exchanges).attach(self.server, everything=bool(catalog.missing))

    @property
    def _offered(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self._catalog.entries.items() if not entry.contract.hidden}

    async def await_server(self, upstream: Upstream) -> None:
        """Offer a missing server's tools once it is up."""
        try:
            added = await self._catalog.await_server(upstream)
        except ConfigError as error:
            return log.error("the server %s is up, but is left out until a restart: %s", upstream.name, error)
        add_effects(self._coordinator, [entry.effect for entry in added])
        log.warning("the server %s is up, and its tools are offered", upstream.name)
        if self._listener:
            await self._listener.send_tool_list_changed()

    async def _list(self, context: Context, params: object) -> Json:
        modern, plans = context.protocol_version in MODERN_PROTOCOL_VERSIONS, self._plans is not None
        if not (modern or context.request):
            self._listener = context.session
        tools = [_replies.listed(name, entry, plans=plans, modern=modern) for name, entry in self._offered.items()]
        return {"tools": [*tools, *(_plans.TOOLS.values() if plans else ())], **FRESH}

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> Json:
        name, arguments = params.name, dict(params.arguments or {})
        if name not in self._offered and not (self._plans and name in _plans.TOOLS):
            raise MCPError(
                types.INVALID_PARAMS, f"There is no tool named {name[:200]!r}{self._catalog.absences}. Nothing was sent"
            )
        reply = await self.exchanges.serve(context, params, partial(self._answer, name, arguments))
        if (
            context.protocol_version not in MODERN_PROTOCOL_VERSIONS
            and type(reply.get("structuredContent")) is not dict
        ):
            reply.pop("structuredContent", None)
        return {"resultType": "complete"} | reply

    async def _answer(self, name: str, arguments: Json, exchange: Exchange) -> Json:
        reply = await self._work(name, arguments, exchange)
        state = reply.get("_meta", {}).get(_replies.SAGA_KEY, {}).get("state")
        if state != "committed":
            reply = _replies.with_note(reply, await exchange.pass_on_visits(nothing_was_done=state == "failed"))
        if name in _plans.TOOLS and state in ("open", "committing", "aborting") and name != "saga_begin":
            for upstream in self._catalog.missing:
                away = f"The server {upstream.name} is not available. What waits for it goes on once it is back."
                reply = _replies.with_note(reply, away)
        return reply

    async def _work(self, name: str, arguments: Json, exchange: Exchange) -> Json:
        try:
            if self._plans and name in _plans.TOOLS:
                return await self._plans.control(name, arguments, exchange)
            if self._plans and (handle := arguments.pop(HANDLE, None)) is not None:
                return await self._plans.call(name, arguments, handle, exchange)
            if HANDLE in arguments and HANDLE not in self._offered[name].tool["inputSchema"].get("properties", ()):
                raise InvalidCall(f"this gateway has no plans, so it takes no {HANDLE}. Its file needs plans = true")
            return await self._calls.call(name, arguments, exchange)
        except InvalidCall as error:
            return _replies.refusal(f"Not done: {describe(error)}.")
        except (Aborted, Unsettled) as error:
            return _replies.refusal(_replies.account(error.receipt))
        except SagaError as error:
            return _replies.refusal(describe(error))


def _on_event(event: Event) -> None:
    for op in event.receipt.operations:
        if event.kind == "attention" and op.needs_attention:
            known = f"{op.effect} ({op.key}) is {op.state}: {op.reason}"
            log.warning("%s needs a person (see `saga attention`): %s", event.saga_id, known)
        elif event.kind == "approval" and op.state == "staged" and op.reason:
            log.warning("%s: %s (%s): %s", event.saga_id, op.effect, op.key, op.reason)


@asynccontextmanager
async def running(config: Config, source: Path, database: str | None, schema: str | None) -> AsyncIterator[Gateway]:
    async with _catalog.opened(config, source, patience=_PATIENCE) as catalog:
        database = database or _journal.url(config, source)  # by now a server has made its own
        effects = [entry.effect for entry in catalog.entries.values()]
        try:
            coordinator = Coordinator(
                database, effects, schema=schema, lease=config.lease, background=False, on_event=_on_event
            )
        except ValueError as error:
            raise ConfigError(source, f"database: {error}") from None
        try:
            runtime = runtime_of(coordinator)
            runtime.store.prepare()
            gateway = Gateway(config, catalog, coordinator)  # notes what a crash left, before that is recovered
            runtime.background = True
            runtime.ensure_worker()
            awaiting = [asyncio.create_task(gateway.await_server(upstream)) for upstream in catalog.missing]
            try:
                yield gateway
            finally:
                for task in awaiting:
                    task.cancel()
                await gateway.exchanges.drain()
        finally:
            await asyncio.to_thread(coordinator.close)
