"""How workflow code reaches one saga: by activities, on the task queues that their last answer named."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from typing import Any

from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

from . import _wire, _workflows
from ._wire import Message

# An answer comes at most a fifth of the wait late, and at most 30 seconds.
_POLLS = RetryPolicy(timedelta(seconds=0.5), backoff_coefficient=1.2, maximum_interval=timedelta(seconds=30))


class Link:
    def __init__(self, id: str, options: Message, home: str) -> None:
        self.id, self.options, self.home = id, options, home
        self._routes: dict[str, str] = {}
        self._lease = _workflows.FIRST_LEASE

    @property
    def saga(self) -> Message:
        return {"id": self.id, "options": self.options}

    def queue_of(self, effect: str) -> str:
        return self._routes.get(effect, self.home)

    async def run(self, name: str, queue: str, message: Message, **options: Any) -> Message:
        reply = await _workflows.run(name, queue, self.saga | message, self._lease, **options)
        self._routes, self._lease = reply["routes"], reply["lease"]
        return reply

    async def wait(self, name: str, message: Message) -> Message:
        """Run an activity that fails until it has an answer. Between tries it holds no slot, and adds no event."""
        try:
            reply = await self.run(name, self.home, message, retry=_POLLS)
        except ActivityError as error:
            if is_cancelled_exception(error):  # `asyncio.timeout` knows no other form of it
                raise asyncio.CancelledError from None
            raise
        if "error" in reply:
            raise _wire.error_in(reply["error"])
        return reply
