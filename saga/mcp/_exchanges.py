"""One client request from start to end: its work, and the questions that a server puts to the client meanwhile.

A 2025 client is sent a question on its open request. A 2026 client is given it as the result, and sends the request
again with the answer; the work waits here in between.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from mcp import types
from mcp.server import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ..effects.outcomes import printable
from ._upstream import Json, dump

Context = ServerRequestContext[Any, Any]
Question = tuple[Json, "asyncio.Future[Json | None]"]

_ANSWER_WITHIN = 900.0
_DRAIN = 10.0
_ASKED: dict[str, Any] = {
    "elicitation/create": (types.ElicitRequest, types.ElicitResult),
    "sampling/createMessage": (types.CreateMessageRequest, types.CreateMessageResult),
}


class Exchange:
    work: asyncio.Task[Json]

    def __init__(self, context: Context) -> None:
        self.context, self.subject = context, _subject(context)
        # Over stdio there is one client. Over HTTP, nothing shows that two requests are from the same one.
        self.client: object = self if context.request else "stdio"
        self.on_leave: Callable[[], None] | None = None
        """Called if the client goes away without the result."""
        self.on_reply: Callable[[], None] | None = None
        """Called as the result is handed to a client that is still there."""
        self.questions: asyncio.Queue[Question] = asyncio.Queue()
        self.waiting: list[asyncio.Future[Json | None]] = []
        self.gone = False
        self.is_settling = False
        self._visits: list[Json] = []

    @property
    def is_modern(self) -> bool:
        return self.context.protocol_version in MODERN_PROTOCOL_VERSIONS

    def takes(self, request: Json) -> bool:
        """Whether the client has declared that it can answer such a question."""
        declared, params = self.context.session.client_capabilities, request.get("params") or {}
        match request.get("method"):
            case "elicitation/create" if declared and (modes := declared.elicitation):
                # One that names no mode is from before there were two.
                return bool(modes.url if params.get("mode") == "url" else modes.form or not modes.url)
            case "sampling/createMessage" if declared and declared.sampling:
                return bool(declared.sampling.tools or not (params.get("tools") or params.get("toolChoice")))
        return False

    def note_visits(self, asked: list[Json]) -> None:
        if self.is_settling and not (self._visits or self.gone):  # it keeps trying, and so must not wait for its reply
            for question in filter(self.takes, map(self._visit, asked)):
                self._put(question)
        self._visits = asked

    def _visit(self, asked: Json) -> Json:
        """A request to open a URL, in this client's protocol. Only the earlier ones have an id, and they need it."""
        id = {} if self.is_modern else {"elicitationId": asked.get("elicitationId") or secrets.token_hex(8)}
        params = {"mode": "url", "url": str(asked.get("url")), "message": str(asked.get("message", "")), **id}
        return {"method": "elicitation/create", "params": params}

    async def pass_on_visits(self, *, nothing_was_done: bool) -> str:
        """Tell the user of the pages that they must visit, as this client allows. Returns the words for its reply."""
        questions = [self._visit(asked) for asked in self._visits]
        visits = [question["params"] for question in questions]
        unasked = [question for question in questions if self.takes(question) and not self.is_settling]
        for question in unasked:
            if nothing_was_done and not self.is_modern:
                raise MCPError(types.URL_ELICITATION_REQUIRED, visits[0]["message"], {"elicitations": visits})
            await self.ask(question)
        lines = [printable(f"The server asks the user to open {it['url']} ({it['message']})") for it in visits]
        if lines and nothing_was_done:
            lines.append("Once they have, send the call again.")
        return "\n".join(lines)

    async def ask(self, request: Json) -> Json | None:
        is_a_visit = (request.get("params") or {}).get("mode") == "url"
        if self.gone or not self.takes(request):
            if is_a_visit:
                self.note_visits([request["params"]])
            return None
        return await self._put(self._visit(request["params"]) if is_a_visit else request)

    def _put(self, request: Json) -> asyncio.Future[Json | None]:
        answer: asyncio.Future[Json | None] = asyncio.get_running_loop().create_future()
        self.waiting.append(answer)
        self.questions.put_nowait((request, answer))
        return answer

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if not self.gone:
            await self.context.session.report_progress(progress, total, message)

    def leave(self) -> None:
        self.gone = True
        for answer in self.waiting:
            _give(answer, None)
        if self.on_leave:
            self.on_leave()


def _subject(context: Context) -> object:
    return context.method, *((context.params or {}).get(key) for key in ("name", "uri", "arguments"))


def _give(answer: asyncio.Future[Json | None], value: Json | None) -> None:
    if not answer.done():
        answer.set_result(value)


class Exchanges:
    """Work goes on when its client leaves: stopping a call in flight would only make its outcome unknown."""

    def __init__(self) -> None:
        self._parked: dict[str, tuple[Exchange, Question, asyncio.TimerHandle]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lingering: set[asyncio.Task[Any]] = set()
        self._deadline: float | None = None

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # its client may have left
        return task

    def let_linger(self, task: asyncio.Task[Any]) -> None:
        """Its client has the answer, so a stop need not wait for it."""
        self._lingering.add(task)
        task.add_done_callback(self._lingering.discard)

    async def drain(self) -> None:
        """Wait for the work under way, until a while after the first time that this was asked."""
        self._deadline = self._deadline or time.monotonic() + _DRAIN
        for task in self._lingering:
            task.cancel()
        for token in list(self._parked):
            self._expire(token)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=max(self._deadline - time.monotonic(), 0))

    async def serve(
        self,
        context: Context,
        params: types.InputResponseRequestParams,
        work: Callable[[Exchange], Coroutine[Any, Any, Json]],
    ) -> Json:
        if params.request_state is None:
            exchange = Exchange(context)
            if asked_again := self._ask_again(exchange):
                return asked_again
            exchange.work = self.spawn(work(exchange))
        else:
            exchange = self._take_up(context, params)
        try:
            while question := await _next_question(exchange):
                if exchange.is_modern:
                    return self._park(exchange, question)
                asking = asyncio.create_task(_ask_directly(exchange, question))
                ends: list[asyncio.Future[Any]] = [question[1], exchange.work]  # it may lapse, or not be waited for
                try:
                    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    asking.cancel()
        except asyncio.CancelledError:
            exchange.leave()
            raise
        result = exchange.work.result()
        if exchange.on_reply:
            exchange.on_reply()
        return result

    def _park(self, exchange: Exchange, question: Question) -> Json:
        token = secrets.token_urlsafe(24)
        timer = asyncio.get_running_loop().call_later(_ANSWER_WITHIN, self._expire, token)
        self._parked[token] = exchange, question, timer
        return {"resultType": "input_required", "inputRequests": {"input": question[0]}, "requestState": token}

    def _ask_again(self, new: Exchange) -> Json | None:
        """A 2026 client that drops a question says nothing. It sends its request anew, and that takes its place."""
        for token, (exchange, question, timer) in list(self._parked.items()):
            if (exchange.client, exchange.subject) == (new.client, new.subject):
                if question[1].done() or not new.takes(question[0]):
                    self._expire(token)
                    continue
                timer.cancel()
                del self._parked[token]
                return self._park(exchange, question)
        return None

    def _expire(self, token: str) -> None:
        exchange, _, timer = self._parked.pop(token)
        timer.cancel()
        exchange.leave()

    def _take_up(self, context: Context, params: types.InputResponseRequestParams) -> Exchange:
        token = params.request_state or ""
        if token not in self._parked or self._parked[token][0].subject != _subject(context):
            raise MCPError(
                types.INVALID_PARAMS,
                "No such request is waiting for input: it has expired, or the gateway was restarted. The answer was"
                " not passed on, and the request may have had an effect. Check before repeating it.",
            )
        exchange, (_, answer), timer = self._parked.pop(token)
        timer.cancel()
        exchange.context = context
        given = (params.input_responses or {}).get("input")
        _give(answer, None if given is None else dump(given))
        return exchange


async def _next_question(exchange: Exchange) -> Question | None:
    """None once the work is done."""
    asked = asyncio.ensure_future(exchange.questions.get())
    try:
        await asyncio.wait([asked, exchange.work], return_when=asyncio.FIRST_COMPLETED)
        return None if exchange.work.done() else asked.result()
    finally:
        asked.cancel()


async def _ask_directly(exchange: Exchange, question: Question) -> None:
    (request, answer), context = question, exchange.context
    request_type, result_type = _ASKED[request["method"]]
    related = ServerMessageMetadata(related_request_id=context.request_id)
    with suppress(MCPError, ValueError):  # the client cannot answer, or its protocol cannot carry the question
        sent = request_type.model_validate(request)
        _give(answer, dump(await context.session.send_request(sent, result_type, _ANSWER_WITHIN, related)))
    _give(answer, None)
