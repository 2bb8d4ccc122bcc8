"""Plans: several calls in one saga, named by a handle. Between calls the saga is suspended, so it is in the journal."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from .._agents.invoke import show
from .._coordinator import Coordinator
from .._errors import Aborted, NotFound, Pruned, Unsettled
from .._internal import callers_receipt, remarks_of
from .._receipt import Receipt
from ..effects.outcomes import InvalidCall
from ..effects.schemas import misfit
from . import _approvals, _replies, _tools
from ._callers import PLANS
from ._calls import attending
from ._catalog import HANDLE, Catalog
from ._exchanges import Exchange
from ._upstream import Json

INSTRUCTIONS = (
    f"To make several calls all or nothing, call saga_begin, pass its {HANDLE} to each of them, and end with"
    " saga_commit or saga_abort. A call that is staged is not done until the commit succeeds."
)


def _tool(name: str, description: str, *, read_only: bool = False, **more: Json) -> Json:
    handle = {} if name == "saga_begin" else {HANDLE: _replies.HANDLE_SCHEMA}
    schema = {"type": "object", "properties": handle | more, "required": list(handle), "additionalProperties": False}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": {"readOnlyHint": read_only}}


_WITHOUT = {"type": "array", "items": {"type": "string"}, "description": "Tools whose failed calls are given up."}
TOOLS = {
    tool["name"]: tool
    for tool in (
        _tool("saga_begin", f"Begin a plan, and get its handle. {INSTRUCTIONS}"),
        _tool(
            "saga_commit",
            "Make a plan final, and run its staged calls. If one of its writes failed, and no later call of that tool"
            " succeeded, the plan is aborted instead, unless the tool is listed in `without`.",
            without=_WITHOUT,
        ),
        _tool("saga_abort", "Give a plan up: drop its staged calls, and undo those that were done."),
        _tool("saga_status", "Say how a plan and each of its calls stand.", read_only=True),
    )
}


def _saga_id(handle: object) -> str:
    """An id is shown to operators, and to whoever waits for the plan's resources. It must not give the handle away."""
    if not (isinstance(handle, str) and handle.isascii()):
        raise InvalidCall(f"{HANDLE} must be the text that saga_begin gave")
    return f"{PLANS}{hashlib.sha256(handle.strip().encode()).hexdigest()[:32]}"


class Plans:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, timeout: float) -> None:
        self._coordinator, self._catalog, self._timeout = coordinator, catalog, timeout
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def _receipt(self, id: str) -> Receipt:
        try:
            return await asyncio.to_thread(callers_receipt, self._coordinator, id)
        except Pruned:
            raise
        except NotFound:
            raise InvalidCall(f"no plan has this {HANDLE}. Check it, or call saga_begin for a new plan") from None

    async def call(self, name: str, arguments: Json, handle: object, exchange: Exchange) -> Json:
        id, entry = _saga_id(handle), self._catalog.entries[name]
        async with self._locks.setdefault(id, asyncio.Lock()):
            receipt = await self._receipt(id)
            if receipt.state != "open":
                raise InvalidCall(f"this plan is {receipt.state}, and takes no more calls. Call saga_begin for another")
            with attending(self._catalog, id, exchange):
                async with self._coordinator.resume(id) as saga:
                    saga.suspend(self._timeout)
                    result = await saga.ainvoke(name, arguments)
        if result.state == "confirmed":
            reply = _replies.done(entry, result.value, remarks_of(result), plans=True)
        else:
            reply = _replies.staged(result.text) if result.state == "staged" else _replies.refusal(result.text)
        return _replies.stamped(reply, id, result.state)

    async def control(self, name: str, arguments: Json, exchange: Exchange) -> Json:
        if problem := misfit(arguments, TOOLS[name]["inputSchema"]):
            raise InvalidCall(problem)
        if name == "saga_begin":
            return await self._begin()
        id = _saga_id(arguments[HANDLE])
        if name == "saga_status":
            return _report(await self._receipt(id), None)
        async with self._locks.setdefault(id, asyncio.Lock()):
            receipt = await self._receipt(id)
            exchange.is_settling = True
            with attending(self._catalog, id, exchange):
                if name == "saga_abort":
                    await asyncio.to_thread(self._coordinator.abort, id)
                    return _report(await self._receipt(id), "aborted")
                if receipt.state == "open":
                    await self._commit(id, arguments.get("without", []), exchange)
                return _report(await self._receipt(id), "committed")

    async def _begin(self) -> Json:
        handle = f"plan_{secrets.token_hex(16)}"
        async with self._coordinator.resume(_saga_id(handle), resume_within=self._timeout) as saga:
            saga.suspend(self._timeout)
        text = (
            f"The plan is open. Pass {HANDLE}={handle} to each of its calls, then to saga_commit or saga_abort. It is"
            f" aborted after {self._timeout:g} s without a call."
        )
        return _replies.stamped(_tools.reply_of(text) | {"structuredContent": {HANDLE: handle}}, saga.id, "open")

    async def _commit(self, id: str, without: list[str], exchange: Exchange) -> None:
        if unknown := sorted(set(without) - self._catalog.entries.keys()):
            raise InvalidCall(f"without: there is no tool named {unknown[0][:80]!r}. The plan is still open")
        await _approvals.ask(self._coordinator, self._catalog, id, exchange)
        with suppress(Aborted, Unsettled):
            async with self._coordinator.resume(id) as saga:
                for name in without:
                    await asyncio.to_thread(saga.proceed_without, name)


def _report(receipt: Receipt, wanted: str | None) -> Json:
    calls: list[Json] = []
    lines = [_replies.account(receipt)]
    for op in receipt.operations:
        if not op.read_only:
            result: Any = _tools.data_of(_tools.reply_of(op.result)) if op.state == "confirmed" else None
            calls.append({"tool": op.effect, "key": op.key, "state": op.state, "reason": op.reason, "result": result})
            if result is not None or op.reason:
                lines.append(f"{op.effect} ({op.state}): {op.reason or show(result, 2000)}")
    data = {"state": receipt.state, "needs_attention": receipt.needs_attention, "calls": calls}
    reply = _tools.reply_of("\n".join(lines)) | {"structuredContent": data}
    return _replies.stamped(reply | {"isError": wanted not in (None, receipt.state)}, receipt.id, receipt.state)
