"""Calling a server's tool, following the task that it may start, and reading its reply."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from mcp import types

from ..effects.declarative.served import data_of as data_of
from ..effects.declarative.served import reply_of as reply_of
from ..effects.declarative.served import text_of as text_of
from ..effects.declarative.tool import NoReply
from ..effects.outcomes import Failure, Pending
from ._callers import Caller
from ._upstream import Json, ServerError, Upstream, kind_of, unknown_kind

_POLL_MS = 1000


class TaskEnded(NoReply):
    """It failed, was cancelled or is forgotten. That is final, and does not show that nothing happened."""


async def call(upstream: Upstream, tool: str, arguments: Json, meta: Json, caller: Caller | None) -> Json | Pending:
    """The reply, or the handle of a task. Raises `ServerError` for an error reply."""
    params: Json = {"name": tool, "arguments": arguments, **({"_meta": meta} if meta else {})}
    if upstream.tools[tool].get("execution", {}).get("taskSupport") == "required":
        params["task"] = {}  # under the 2025 protocol it is the client that asks for a task
    result = await upstream.request("tools/call", params, caller)
    if result.get("resultType") == "task":
        return _pending(result, legacy=False)
    if isinstance(result.get("task"), dict) and "taskId" in result["task"]:
        return _pending(result["task"], legacy=True)
    return _reply(upstream, result)


def _reply(upstream: Upstream, result: Json) -> Json:
    if result.get("isError"):
        raise ServerError(upstream.redact(text_of(result)) or "the tool reported an error")
    reply = {key: result[key] for key in ("content", "structuredContent") if key in result}
    own = {key: v for key, v in (result.get("_meta") or {}).items() if not key.startswith("io.modelcontextprotocol/")}
    return reply | ({"_meta": own} if own else {})


def _pending(task: Json, *, legacy: bool, answered: list[str] | None = None) -> Pending:
    """The handle is journaled, so it holds all that another process needs to go on polling."""
    interval = task.get("pollIntervalMs", task.get("pollInterval"))
    seconds = (interval if isinstance(interval, int | float) else _POLL_MS) / 1000
    return Pending({"task": task["taskId"], "legacy": legacy, "due": time.time() + seconds, "answered": answered or []})


def is_task(handle: Any) -> bool:
    """Any other handle is a reply that said it was not finished."""
    return isinstance(handle, dict) and {"task", "due"} <= handle.keys()


async def poll(upstream: Upstream, handle: Json, caller: Caller | None, patience: float) -> Json | Pending:
    """Ask after a task, no sooner than its server wishes. `NoReply` if it ended in a way that proves nothing."""
    early = handle["due"] - time.time()
    if early > patience:
        return Pending(handle)
    await asyncio.sleep(early)
    about, legacy, answered = {"taskId": handle["task"]}, handle["legacy"], list(handle["answered"])
    status = None
    try:
        task = await upstream.request("tasks/get", about)
        status = task.get("status")
        if legacy and status in ("completed", "failed", "input_required"):
            result = await upstream.request("tasks/result", about, caller)  # this also delivers its requests for input
            if status == "input_required":  # it has ended since, and only its status says how
                task = await upstream.request("tasks/get", about)
            status = task.get("status")
            if status == "completed" or (status == "failed" and result.get("isError")):
                status, task["result"] = "completed", result
            elif status == "failed":
                task["statusMessage"] = task.get("statusMessage") or text_of(result)
        elif status == "input_required":
            new = {key: it for key, it in (task.get("inputRequests") or {}).items() if key not in answered}
            if new:
                await upstream.request("tasks/update", about | {"inputResponses": await upstream.answers(new, caller)})
                answered += new
    except ServerError as error:
        is_final = status == "failed" or (error.error and error.error.code == types.INVALID_PARAMS)
        raise (TaskEnded if is_final else NoReply)(f"the server cannot say how its task ended: {error}") from None
    if status == "completed":
        if not isinstance(task.get("result"), dict) or task.get("error"):
            raise TaskEnded("its task is completed, but has no result")
        if kind_of(task["result"]) != "complete":
            raise TaskEnded(str(unknown_kind(kind_of(task["result"]))))
        return _reply(upstream, task["result"])
    if status in ("working", "input_required"):
        return _pending(about | task, legacy=legacy, answered=answered)
    why = upstream.redact(str((task.get("error") or {}).get("message") or task.get("statusMessage") or ""))
    kind = TaskEnded if status in ("failed", "cancelled") else NoReply
    raise kind(f"its task is {status}{why and f' ({why})'}, which does not show that nothing happened")


async def finish(upstream: Upstream, reply: Json | Pending, caller: Caller | None) -> Json:
    """Wait for a task here, for a call that has no journal entry of its own."""
    try:
        while isinstance(reply, Pending):
            reply = await poll(upstream, reply.handle, caller, float("inf"))
    except Failure as failure:
        raise NoReply(f"it had begun as a task, and then {failure}") from None
    return reply
