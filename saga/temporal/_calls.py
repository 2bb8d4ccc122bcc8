"""The calls of one block in workflow code: numbered, sent in batches, and answered with operations."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError, is_cancelled_exception

from .._receipt import Receipt
from .._rules.planner import PARALLEL
from .._rules.transitions import OPEN
from ..effects.contract import Contract
from ..effects.operation import Operation, view
from ..effects.outcomes import SagaError
from . import _wire
from ._link import Link
from ._operation import Reported
from ._wire import Message

_REROUTE_PAUSE = 1.0


@dataclass(eq=False)
class _Call:
    contract: Contract
    message: Message
    answer: asyncio.Future[Operation[Any]]
    is_admitted: bool = False
    given: Reported | None = None  # what the block's code has for it


class Calls:
    """`admit` is awaited with each call's contract and arguments before it is sent. If it raises, all calls fail.

    If it moves the link to another saga, the calls that have been answered are made again there.
    """

    def __init__(self, link: Link, nonce: str, admit: Callable[[Contract, Message], Awaitable[None]]) -> None:
        self._link, self._nonce, self._admit = link, nonce, admit
        self.count = self._batches = 0
        self.failed = False
        self.doubts: dict[str, None] = {}  # keys of the operations whose final outcomes this code has not been given
        self._waiting: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None
        self._operations: dict[str, Reported] = {}
        self._answered: list[_Call] = []
        self._has_raised = False

    @property
    def can_move(self) -> bool:
        """Whether the block's code has learnt nothing from the answers, apart from that its calls returned."""
        return not (self._has_raised or any(known.latest.is_used for known in self._operations.values()))

    async def make(self, contract: Contract, message: Message) -> Operation[Any]:
        call = _Call(contract, message | {"number": self.count}, asyncio.get_running_loop().create_future())
        self.count += 1
        self._waiting.append(call)
        self._sender = self._sender or asyncio.create_task(self._send())
        return await call.answer

    async def finish(self) -> None:
        if not self._sender and self._move():
            self._sender = asyncio.create_task(self._send())
        if self._sender:
            await asyncio.shield(self._sender)

    def cancel(self) -> None:
        if self._sender:
            self._sender.cancel()

    def update(self, receipt: Receipt, reports: list[Message]) -> None:
        """Bring the operations that the block's code holds up to date."""
        for entry in receipt.operations:
            if known := self._operations.get(entry.key):
                known.latest.entry = entry
        for report in reports:
            if known := self._operations.get(report["entry"]["key"]):
                known.update(report)

    async def _send(self) -> None:
        """A saga has one owner, so it has one activity at a time. Calls that wait together go in the same one."""
        try:
            while batch := self._next_batch():
                for call in batch:
                    if not call.is_admitted:
                        await self._admit(call.contract, call.message["args"])
                        call.is_admitted = True
                if self._move():
                    continue
                queue = self._queue(batch[0])
                message = {"calls": [call.message for call in batch], "doubts": list(self.doubts)}
                summary = ", ".join(dict.fromkeys(call.contract.name for call in batch))[:150]
                reply = await self._link.run(_wire.CALL, queue, message, id=self._next_id(batch), summary=summary)
                answers = [reply] * len(batch) if "error" in reply else reply["answers"]
                for call, answer in zip(batch, answers, strict=True):
                    if answer:
                        self._waiting.remove(call)
                        self._hand_over(call, answer)
                    else:
                        call.message["again"] = True
                if not any(answers):  # workers disagree on its route, as they may during a deploy
                    await workflow.sleep(_REROUTE_PAUSE)
        except (FailureError, SagaError) as error:
            # The activity was given up, or its answer cannot be read. Nothing is known of its calls, so no commit.
            for call in self._waiting:
                if not call.answer.done():
                    call.answer.set_exception(error)
            self.failed = True
            if not is_cancelled_exception(error):
                raise
        else:
            self._sender = None
        finally:
            for call in self._waiting:
                call.answer.cancel()

    def _move(self) -> bool:
        """Queue again the calls that another saga answered."""
        if all(known.latest.saga_id == self._link.id for known in self._operations.values()):
            return False
        self._waiting[:0], self._answered, self._operations = self._answered, [], {}
        return True

    def _next_id(self, batch: list[_Call]) -> str:
        """A replay compares only an activity's type and id, so without the effects' names in the id, changed code
        would be handed the outcome of another effect."""
        self._batches += 1
        names = [call.contract.name for call in batch]
        digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]
        return f"{names[0][:40]}-{digest}-{self._nonce[:16]}-{self._batches}"

    def _queue(self, call: _Call) -> str:
        return self._link.queue_of(call.contract.name)

    def _next_batch(self) -> list[_Call]:
        self._waiting = [call for call in self._waiting if "again" in call.message or not call.answer.cancelled()]
        batch: list[_Call] = []
        room = _wire.ROOM
        for call in self._waiting[:PARALLEL]:
            room -= _wire.size(call.message)
            if batch and (room < 0 or self._queue(call) != self._queue(batch[0])):
                break
            batch.append(call)
        return batch

    def _hand_over(self, call: _Call, answer: Message) -> None:
        operation = self._note(call, answer["operation"]) if "operation" in answer else None
        error = _wire.error_in(answer["error"], operation) if "error" in answer else None
        is_again, call.given = call.given is not None, operation
        self._answered.append(call)
        self._has_raised |= error is not None or call.answer.cancelled()
        if operation and answer["own"]:
            if call.answer.cancelled() or (error and operation.state in (*OPEN, "partial")):
                self.doubts[operation.entry.key] = None
            else:
                self.doubts.pop(operation.entry.key, None)
        if is_again and error:  # the block's code has gone past this call, so it cannot go on
            raise error
        if call.answer.done():
            return
        if error:
            call.answer.set_exception(error)
        else:
            assert operation
            call.answer.set_result(view(operation, returned=True))

    def _note(self, call: _Call, report: Message) -> Reported:
        key = report["entry"]["key"]
        if call.given:
            self._operations[key], call.given.latest.saga_id = call.given, self._link.id
        if key in self._operations:
            self._operations[key].update(report)
        else:
            self._operations[key] = Reported(self._link.id, call.contract, call.message["args"], report)
        return self._operations[key]
