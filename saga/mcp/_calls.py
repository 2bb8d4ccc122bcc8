"""A tool call that is a saga of its own."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

from .._agents.invoke import Result
from .._coordinator import Coordinator
from .._engine.session.lifecycle import COMMIT_WITHIN
from .._errors import Aborted, NotFound, Unsettled
from .._internal import callers_receipt, refusal_of
from .._receipt import Receipt
from .._rules.transitions import OPEN, SETTLED
from .._saga import Saga
from ..effects.outcomes import SagaError
from . import _approvals, _replies
from ._catalog import Catalog, Entry
from ._exchanges import Exchange, Exchanges
from ._untold import MARKS_DELIVERY, WRITES, Noted, Untold
from ._upstream import Json

_TICK = 0.1


@contextmanager
def attending(catalog: Catalog, id: str, exchange: Exchange) -> Iterator[None]:
    """What servers ask about this saga goes to this client."""
    for upstream in catalog.upstreams:
        upstream.callers[id] = exchange
    try:
        yield
    finally:
        for upstream in catalog.upstreams:
            upstream.callers.pop(id, None)


def value_of(result: Result) -> Any:
    with suppress(SagaError):
        return result.operation.value if result.operation else None
    return None


class Calls:
    """A client that has not been told how a write ended will send it again, and that must not be a second write."""

    def __init__(self, coordinator: Coordinator, catalog: Catalog, exchanges: Exchanges, *, plans: bool) -> None:
        self._coordinator, self._catalog, self._exchanges, self._plans = coordinator, catalog, exchanges, plans
        self._untold = Untold(coordinator, catalog, exchanges)
        self._running: dict[str, asyncio.Task[Any]] = {}

    async def call(self, name: str, arguments: Json, exchange: Exchange) -> Json:
        entry = self._catalog.entries[name]
        if entry.contract.read_only:
            return await self._read(entry, arguments, exchange)
        digest = hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:20]
        if (noted := self._untold.get(digest)) and (reply := await self._repeat(entry, noted, exchange)):
            return reply
        id = f"{WRITES}{digest}/{uuid4().hex[:16]}"
        exchange.on_leave = partial(self._untold.add, id)
        if exchange.gone:
            return _replies.refusal("Not done: the request was cancelled.")
        saga = self._coordinator.saga(id, context={MARKS_DELIVERY: True}, resume_within=0)
        self._running[id] = self._exchanges.spawn(self._run(saga, entry, arguments, exchange, []))
        try:
            result = await self._running[id]
        except SagaError:
            self._untold.add(id)
            raise
        finally:
            del self._running[id]
        receipt = await asyncio.to_thread(callers_receipt, self._coordinator, id)
        if receipt.state not in SETTLED:
            self._untold.add(id)
        elif not _left_nothing(receipt):
            exchange.on_reply = partial(self._untold.told, id)
        if result.operation is None or (result.state == "failed" and receipt.state == "aborted"):
            why = result.operation.reason if result.operation else refusal_of(result)
            return _replies.stamped(_replies.refusal(_not_done(why)), id, "failed")
        return self._reply(entry, receipt, value_of(result), "")

    async def _run(self, saga: Saga, entry: Entry, arguments: Json, exchange: Exchange, early: list[Result]) -> Result:
        try:
            with attending(self._catalog, saga.id, exchange):
                async with saga:
                    early.append(await saga.ainvoke(entry.effect.name, arguments))
                    if early[0].state in OPEN:  # its caller has waited once already
                        saga.commit_later(COMMIT_WITHIN)
                    elif early[0].state == "staged" and entry.contract.approval:
                        await _approvals.ask(self._coordinator, self._catalog, saga.id, exchange)
        except (Aborted, Unsettled) as error:
            early.append(Result("failed", _replies.account(error.receipt)))
        return early[0]

    async def _read(self, entry: Entry, arguments: Json, exchange: Exchange) -> Json:
        """A read of what an open plan wrote commits only with that plan. Its client is told so, and not held."""
        saga = self._coordinator.saga(f"mcp-read/{uuid4().hex}", resume_within=0)
        early: list[Result] = []
        running, note = self._exchanges.spawn(self._run(saga, entry, arguments, exchange, early)), ""
        while not note:
            await asyncio.wait([running], timeout=_TICK)
            if early and (await asyncio.to_thread(lambda: saga.receipt)).reason:
                note = "This may show writes that are not final, and that may be undone."
                self._exchanges.let_linger(running)
            elif running.done():
                running.result()
                break
        result = early[0]
        if result.state != "confirmed":
            return _replies.stamped(_replies.refusal(result.text), saga.id, result.state)
        return _replies.stamped(_replies.done(entry, result.value, note, plans=self._plans), saga.id, result.state)

    async def _repeat(self, entry: Entry, noted: Noted, exchange: Exchange) -> Json | None:
        """How the earlier call stands. None if it left nothing, or settled too long ago to be what is meant."""
        if await self._untold.was_told_elsewhere(noted):
            self._untold.drop(noted)
            return None
        id, deadline, was_open = noted.id, time.monotonic() + entry.contract.wait, False
        while True:
            running = id in self._running
            try:
                receipt = await asyncio.to_thread(callers_receipt, self._coordinator, id)
            except NotFound:
                if not running:
                    self._untold.drop(noted)
                    return None
            else:
                if receipt.state in SETTLED or receipt.needs_attention or time.monotonic() > deadline:
                    break
            was_open = True
            await asyncio.sleep(_TICK)
        if receipt.state in SETTLED and not exchange.gone:
            self._untold.drop(noted)
            if _left_nothing(receipt) or (not was_open and self._untold.is_stale(noted)):
                return None
            exchange.on_leave, exchange.on_reply = partial(self._untold.add, id), partial(self._untold.told, id)
        value = receipt.operations[0].result if receipt.operations and not receipt.operations[0].cut else None
        return self._reply(entry, receipt, value, "This repeats an earlier call, and was not sent again.")

    def _reply(self, entry: Entry, receipt: Receipt, value: Any, note: str) -> Json:
        operation = receipt.operations[0] if receipt.operations else None
        state = operation.state if operation else "running"
        if receipt.state == "committed":
            reply = _replies.done(entry, value, note, plans=self._plans)
        elif _left_nothing(receipt):
            own = operation and state != "discarded" and operation.reason
            reply = _replies.refusal(_not_done(own or receipt.reason))
        else:
            known = f"What is known: {operation.reason}" if operation and operation.reason else ""
            lead = "Not confirmed. Do not try it another way, and do not say that it is done."
            again = "Send the very same call to learn how it stands." if receipt.state not in SETTLED else ""
            reply = _replies.refusal("\n".join(filter(None, (f"{lead} {again}", note, str(receipt), known))))
        return _replies.stamped(reply, receipt.id, state)


def _left_nothing(receipt: Receipt) -> bool:
    return receipt.state == "aborted" and not receipt.residue


def _not_done(why: str | None) -> str:
    return f"Not done: {why or 'it failed'}"
