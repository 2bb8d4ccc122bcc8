"""The connection to one server: kept up, made again when it dies, and clear on whether a request left."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, ClassVar, TypeVar

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.extension import advertise
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import TypeAdapter

from .._internal import destination_of
from ..effects.call import Call
from ..effects.declarative.tool import NoReply, ToolError
from ..effects.outcomes import Denied, Failure, NotSent, describe
from ..effects.retry_after import retry_after
from ._callers import PLANS, Caller
from ._destinations import Destination
from ._format import Server
from ._paging import all_pages

T = TypeVar("T")
Json = dict[str, Any]

TASKS = "io.modelcontextprotocol/tasks"
_RAW: Any = TypeAdapter(Json)
_MAX_ROUNDS = 20
_VISIT_TAKES = 1.0  # seconds, at the least
_MAX_EVENT = 64 << 20
_NEVER_LEFT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_KIND = "staged-saga/resultType"  # the SDK drops `resultType` from a handshake-era server's result
# The SDK's own words for an HTTP response that holds no JSON-RPC message.
_NOT_A_REPLY = ("Server returned an error response", "Failed to parse ", "Unexpected content type")


class ServerError(ToolError):
    """The server answered with a JSON-RPC error, or an error result."""

    def __init__(self, text: str, error: types.ErrorData | None = None) -> None:
        super().__init__(text)
        self.error = error

    @property
    def is_a_reply(self) -> bool:
        """False for an error that a proxy may have given while the server works on."""
        return self.error is None or not self.error.message.startswith(_NOT_A_REPLY)


class _VisitFirst(Denied):
    """The request has not run, and will not until the user has been to a page."""


class _TurnedAway(httpx2.RequestError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"it answered HTTP {response.status_code}")
        self.status, self.retry_after = response.status_code, retry_after(response.headers)


async def _note_refusal(response: httpx2.Response) -> None:
    """The SDK reports every status alike, and these come before any tool runs."""
    if response.request.method == "POST" and response.status_code in (401, 403, 429):
        raise _TurnedAway(response)


class _Request(types.Request[Json, str]):
    pass


class _TaskRequest(_Request):
    name_param: ClassVar[str | None] = "taskId"


class _Link:
    """One connection. A task of its own holds it, since the SDK's contexts must end in the task that began them."""

    def __init__(self) -> None:
        self.ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()


class Upstream:
    """It lives on the event loop that made it. From any other, go through `run`."""

    def __init__(self, name: str, server: Server, secrets: Collection[str], destination: Destination) -> None:
        self.name, self.server, self.destination = name, server, destination
        self.tools: dict[str, Json] = {}
        self.capabilities = types.ServerCapabilities()
        self.instructions: str | None = None
        self.callers: dict[str, Caller] = {}  # by saga id
        self._secrets = sorted((secret for secret in secrets if len(secret) >= 6), key=len, reverse=True)
        self._loop = asyncio.get_running_loop()
        self._link: _Link | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._in_flight: list[Caller | None] = []
        self._closed = False

    async def run(self, call: Call, work: Callable[[Call], Coroutine[Any, Any, T]]) -> T:
        if self._closed:
            raise Denied(f"the connection to the server {self.name} was closed")
        if elsewhere := self.destination.differs(destination_of(call), call.context):
            raise NotSent(elsewhere)
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(call), self._loop))
        except _VisitFirst as error:
            caller = self.callers.get(call.saga_id)
            if call.saga_id.startswith(PLANS) and (caller is None or caller.is_settling):  # no client can repeat it
                raise NotSent(error.reason, retry_after=_VISIT_TAKES) from None
            raise

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    async def close(self) -> None:
        self._closed = True
        for holder in self._holders:
            holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    async def connect(self) -> tuple[_Link, Client]:
        if self._closed:
            raise NotSent(f"the connection to the server {self.name} was closed")
        if self._link is None or self._link.ended.is_set():
            self._link = _Link()
            holder = asyncio.create_task(self._hold(self._link))
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
        link = self._link
        return link, await asyncio.shield(link.ready)

    async def _hold(self, link: _Link) -> None:
        trouble: BaseException = ConnectionError("it was closed")
        try:
            client = Client(
                self._transport(link),
                mode=self.server.protocol,
                client_info=types.Implementation(name="staged-saga", version="1"),
                extensions=[advertise(TASKS)],
                elicitation_callback=self._on_elicit,
                sampling_callback=self._on_sample,
                cache=None,
            )
            async with asyncio.timeout(self.server.timeout) as starting, client:
                self.capabilities, self.instructions = client.server_capabilities, client.instructions
                tools = await self._list_tools(client) if self.capabilities.tools else {}
                self.tools = self.tools or tools  # the contracts were made for the first listing
                starting.reschedule(None)
                link.ready.set_result(client)
                await link.ended.wait()
        except Exception as error:
            trouble = error
        finally:
            link.ended.set()
            if not link.ready.done():
                link.ready.set_exception(NotSent(f"the server {self.name} cannot be reached: {self._cause(trouble)}"))
                link.ready.exception()  # its caller may have gone

    async def _list_tools(self, client: Client) -> dict[str, Json]:
        async def fetch(cursor: str | None) -> Json:
            return dump(await client.list_tools(cursor=cursor))

        return {tool["name"]: tool for tool in await all_pages(fetch, "tools")}

    def _cause(self, error: BaseException) -> str:
        while inner := (error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None):
            error = inner
        if isinstance(error, TimeoutError):
            return f"no answer within {self.server.timeout:g} s"
        error = error.__cause__ or error if isinstance(error, MCPError) else error
        return describe(self.redact(str(error) or type(error).__name__))

    @asynccontextmanager
    async def _transport(self, link: _Link) -> AsyncIterator[Any]:
        server = self.server
        async with AsyncExitStack() as stack:
            if server.url:
                http = httpx2.AsyncClient(
                    headers=server.headers,
                    timeout=httpx2.Timeout(None, connect=min(10, server.timeout / 2)),
                    limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                    event_hooks={"response": [_note_refusal]},
                )
                transport = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=_MAX_EVENT,
                    keep_open_on_network_error=True,
                )
            else:
                process = StdioServerParameters(
                    command=server.command or "", args=server.args, env=server.env, cwd=server.cwd
                )
                transport = stdio_client(process, errlog=sys.__stderr__ or sys.stderr)
            incoming, outgoing = await stack.enter_async_context(transport)
            send, receive = anyio.create_memory_object_stream[Any]()

            async def watch() -> None:
                try:
                    async for item in incoming:
                        result = getattr(getattr(item, "message", None), "result", None)
                        if isinstance(result, dict) and ("task" in result or kind_of(result) != "complete"):
                            result[_KIND] = kind_of(result)
                            result.setdefault("content", [])  # without it, the SDK refuses a task in reply to a call
                        await send.send(item)
                except (anyio.ClosedResourceError, anyio.BrokenResourceError):
                    pass
                finally:
                    send.close()
                    link.ended.set()

            stack.callback(asyncio.create_task(watch()).cancel)
            yield receive, outgoing

    async def request(self, method: str, params: Json, caller: Caller | None = None) -> Json:
        """The result, after any rounds of input. Raises `NotSent` or `Denied` only if the server did not get it."""
        result = await self._send(method, params, caller)
        for _ in range(_MAX_ROUNDS):
            kind = result.pop(_KIND, "complete")
            if kind == "complete" or (kind == "task" and method == "tools/call"):
                return result | {"resultType": kind}
            if kind != "input_required":
                raise unknown_kind(kind)
            answers = await self.answers(result.get("inputRequests") or {}, caller)
            if not answers:
                await asyncio.sleep(0.25)
            again = {"inputResponses": answers or None, "requestState": result.get("requestState")}
            try:
                result = await self._send(method, params | {k: v for k, v in again.items() if v is not None}, caller)
            except Failure as failure:
                raise NoReply(f"it had begun and asked for input, and then {failure}") from None
        raise NoReply(f"the server {self.name} asked for input more than {_MAX_ROUNDS} times")

    async def _send(self, method: str, params: Json, caller: Caller | None) -> Json:
        link, client = await self.connect()
        if link.ended.is_set():
            raise NotSent(f"the server {self.name} has stopped")
        request = (_TaskRequest if method.startswith("tasks/") else _Request)(method=method, params=params)
        try:
            with self._serving(caller):
                progress = caller.progress if caller else None
                result: Any = await client.session.send_request(request, _RAW, progress_callback=progress)
                return dict(result)
        except SessionNotFoundError:
            link.ended.set()
            raise NotSent(f"the server {self.name} has forgotten the session") from None
        except ConnectionClosedError as error:
            if not self.server.url:
                link.ended.set()
            raise self._no_answer(error) from None
        except MCPError as error:
            if error.code == types.URL_ELICITATION_REQUIRED:
                raise self._visit_first(error, caller) from None
            told = types.ErrorData(code=error.code, message=self.redact(error.message), data=error.data)
            raise ServerError(f"MCP error {told.code}: {told.message}", told) from None

    def _visit_first(self, error: MCPError, caller: Caller | None) -> Denied:
        listed = error.data.get("elicitations") if isinstance(error.data, dict) else None
        visits = [it for it in listed if isinstance(it, dict) and "url" in it] if isinstance(listed, list) else []
        where = "a page" if caller or not visits else " and ".join(str(it["url"]) for it in visits)
        if caller:
            caller.note_visits(visits)  # not in the reason, which is journaled: a URL may stand for the user
        return _VisitFirst(
            self.redact(f"the server {self.name} needs the user to visit {where} first: {error.message}")
        )

    def _no_answer(self, error: ConnectionClosedError) -> Exception:
        cause, words = error.__cause__, f"the server {self.name} did not answer: {self._cause(error)}"
        # A failure to connect is also the cause when a reply broke off and could not be picked up again.
        if not error.message.startswith("HTTP request failed"):
            return NoReply(words)
        if isinstance(cause, _TurnedAway) and cause.status == 429:
            return NotSent(words, retry_after=cause.retry_after)
        if isinstance(cause, _TurnedAway):
            return Denied(f"the server {self.name} refused its credentials with HTTP {cause.status}. Check its headers")
        return NotSent(words) if isinstance(cause, _NEVER_LEFT) else NoReply(words)

    @contextmanager
    def _serving(self, caller: Caller | None) -> Iterator[None]:
        self._in_flight.append(caller)
        try:
            yield
        finally:
            self._in_flight.remove(caller)

    async def answers(self, requests: dict[str, Json], caller: Caller | None) -> dict[str, Json]:
        return {key: await self._answer(request, caller) for key, request in requests.items()}

    async def _answer(self, request: Json, caller: Caller | None) -> Json:
        if caller and (answer := await caller.ask(request)) is not None:
            return answer
        if request.get("method") == "elicitation/create":
            return {"action": "cancel"}
        raise NoReply(f"the server {self.name} asked for {request.get('method')}, and no client could answer")

    def _sole_caller(self) -> Caller | None:
        """A 2025 server does not say which call it asks about, and one client must never get another's question."""
        clients = {caller and caller.client for caller in self._in_flight}
        return self._in_flight[-1] if len(clients) == 1 else None

    async def _on_elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        request = {"method": "elicitation/create", "params": dump(params)}
        return types.ElicitResult.model_validate(await self._answer(request, self._sole_caller()))

    async def _on_sample(
        self, context: object, params: types.CreateMessageRequestParams
    ) -> types.CreateMessageResult | types.ErrorData:
        request = {"method": "sampling/createMessage", "params": dump(params)}
        try:
            return types.CreateMessageResult.model_validate(await self._answer(request, self._sole_caller()))
        except NoReply:
            return types.ErrorData(code=types.INVALID_REQUEST, message="The client does not offer sampling")

    async def pages(self, method: str, field: str) -> list[Json]:
        async def fetch(cursor: str | None) -> Json:
            try:
                return await self.request(method, {} if cursor is None else {"cursor": cursor})
            except ServerError as error:
                raise MCPError.from_error_data(error.error) if error.error else error from None

        return await all_pages(fetch, field)


def kind_of(result: Json) -> Any:
    """A result with no `resultType` is from before there were other kinds."""
    return "complete" if result.get("resultType") is None else result["resultType"]


def unknown_kind(kind: object) -> NoReply:
    return NoReply(f"its result is of the type {str(kind)[:80]!r}, which does not say that it is done")


def dump(model: Any) -> Json:
    data: Json = model.model_dump(by_alias=True, mode="json", exclude_none=True)
    return data
