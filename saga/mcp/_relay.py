"""Resources, prompts and completions. They change nothing, so they go straight through."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.shared.exceptions import MCPError

from ..effects.declarative.tool import NoReply
from ..effects.outcomes import Failure, describe
from ._exchanges import Context, Exchange, Exchanges
from ._upstream import Json, ServerError, Upstream, dump

log = logging.getLogger("saga")

FRESH = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_LISTS = {
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
    "prompts/list": ("prompts", "prompts"),
}


class Relay:
    def __init__(self, upstreams: Sequence[Upstream], exchanges: Exchanges) -> None:
        self._upstreams, self._exchanges = upstreams, exchanges
        self._owners: dict[str, Upstream] = {}  # of the URIs and prompt names that were listed

    def _offering(self, capability: str) -> list[Upstream]:
        return [upstream for upstream in self._upstreams if getattr(upstream.capabilities, capability)]

    def attach(self, server: Server[Any], *, everything: bool) -> None:
        """`everything` is for a server that is still to come, since a client is told only once what is offered."""
        for method, (capability, _) in _LISTS.items():
            if everything or self._offering(capability):
                server.add_request_handler(method, types.PaginatedRequestParams, self._list)
        if everything or self._offering("resources"):
            server.add_request_handler("resources/read", types.ReadResourceRequestParams, self._read)
        if everything or self._offering("prompts"):
            server.add_request_handler("prompts/get", types.GetPromptRequestParams, self._prompt)
        if everything or self._offering("completions"):
            server.add_request_handler("completion/complete", types.CompleteRequestParams, self._complete)

    async def _list(self, context: Context, params: object) -> Json:
        capability, field = _LISTS[context.method]
        merged: dict[str, Json] = {}
        for upstream in self._offering(capability):
            try:
                async with asyncio.timeout(upstream.server.timeout):
                    items = await upstream.pages(context.method, field)
            except (MCPError, Failure, NoReply, TimeoutError) as error:
                if not (isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND):
                    log.warning("%s leaves out the server %s: %s", context.method, upstream.name, describe(error))
                continue
            for item in items:
                if field == "prompts":
                    item["name"] = upstream.server.prefix + item["name"]
                name = item.get("uri") or item.get("uriTemplate") or item["name"]
                if merged.setdefault(name, item) is item:
                    self._owners[name] = upstream
        return {field: list(merged.values()), **FRESH}

    def _candidates(self, capability: str, name: str) -> list[Upstream]:
        return [self._owners[name]] if name in self._owners else self._offering(capability)

    def _prompts(self, capability: str, name: str) -> list[tuple[Upstream, str]]:
        named = [it for it in self._candidates(capability, name) if name.startswith(it.server.prefix)]
        return [(upstream, name.removeprefix(upstream.server.prefix)) for upstream in named]

    async def _read(self, context: Context, params: types.ReadResourceRequestParams) -> Json:
        asks = [(upstream, {"uri": params.uri}) for upstream in self._candidates("resources", params.uri)]
        reply = await self._exchanges.serve(context, params, lambda exchange: _first(context.method, asks, exchange))
        return (FRESH if "contents" in reply else {}) | reply

    async def _prompt(self, context: Context, params: types.GetPromptRequestParams) -> Json:
        arguments = params.arguments or {}
        asks = [(it, {"name": name, "arguments": arguments}) for it, name in self._prompts("prompts", params.name)]
        return await self._exchanges.serve(context, params, lambda exchange: _first(context.method, asks, exchange))

    async def _complete(self, context: Context, params: types.CompleteRequestParams) -> Json:
        sent = {key: value for key, value in dump(params).items() if key != "_meta"}
        if isinstance(params.ref, types.PromptReference):
            found = self._prompts("completions", params.ref.name)
            asks = [(upstream, sent | {"ref": sent["ref"] | {"name": name}}) for upstream, name in found]
        else:
            asks = [(upstream, sent) for upstream in self._candidates("completions", params.ref.uri)]
        return await _first(context.method, asks, None)


async def _first(method: str, asks: Sequence[tuple[Upstream, Json]], exchange: Exchange | None) -> Json:
    """The answer of the first server that has one."""
    problem = types.ErrorData(code=types.INVALID_PARAMS, message="No server offers this")
    for upstream, params in asks:
        try:
            async with asyncio.timeout(upstream.server.timeout):
                result = await upstream.request(method, params, exchange)
            return {key: value for key, value in result.items() if key != "_meta"} | {"resultType": "complete"}
        except ServerError as error:
            problem = error.error or problem
        except (Failure, NoReply, TimeoutError) as error:
            problem = types.ErrorData(code=types.INTERNAL_ERROR, message=describe(error))
    if exchange and (visits := await exchange.pass_on_visits(nothing_was_done=True)):
        problem.message += f"\n{visits}"
    raise MCPError.from_error_data(problem)
