"""Callers who read chats at the same time share one statement, as those who write share a commit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from .heads import Ask, Head
from .store import Store

Answer = list[Head] | None  # None if the shared statement failed. Each caller then reads, and retries, by itself


class _Blocked:
    answer: Answer = None

    def __init__(self) -> None:
        self.done = threading.Lock()
        self.done.acquire()


class SharedReads:
    """A read is never answered by a statement that began before it was asked."""

    def __init__(self, store: Store, on_a_thread: Callable[[Callable[[], None]], bool]) -> None:
        """`on_a_thread` starts some work, or returns False if there is no thread for it."""
        self._store, self._on_a_thread = store, on_a_thread
        self._lock = threading.Lock()
        self._queue: list[tuple[Ask, _Blocked | asyncio.Future[Answer]]] = []
        self._busy = False

    def read(self, ask: Ask) -> Answer:
        inline = False
        try:
            with self._lock:
                inline, self._busy = not self._busy, True
                if not inline:
                    self._queue.append((ask, waiter := _Blocked()))
            if inline:
                return self._store.heads.read([ask])[0]
        finally:
            if inline:
                self._hand_on()
        waiter.done.acquire()
        return waiter.answer

    def start(self, ask: Ask, future: asyncio.Future[Answer]) -> None:
        with self._lock:
            self._queue.append((ask, future))
            is_first, self._busy = not self._busy, True
        if is_first:
            self._hand_on()

    def _hand_on(self) -> None:
        with self._lock:
            self._busy = bool(self._queue)
            if not self._busy:
                return
        if not self._on_a_thread(self._drain):
            self._drain(reads=False)

    def _drain(self, *, reads: bool = True) -> None:
        while True:
            with self._lock:
                batch, self._queue, self._busy = self._queue, [], bool(self._queue)
            if not batch:
                return
            answers: list[Answer] = [None] * len(batch)
            if reads:
                with suppress(Exception):
                    answers = [*self._store.heads.read([ask for ask, _ in batch])]
            loops: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Answer], Answer]]] = {}
            for (_, waiter), answer in zip(batch, answers, strict=True):
                if isinstance(waiter, _Blocked):
                    waiter.answer = answer
                    waiter.done.release()
                else:
                    loops.setdefault(waiter.get_loop(), []).append((waiter, answer))
            for loop, futures in loops.items():
                with suppress(RuntimeError):  # the loop was closed meanwhile
                    loop.call_soon_threadsafe(_finish, futures)


def _finish(futures: list[tuple[asyncio.Future[Answer], Answer]]) -> None:
    for future, answer in futures:
        if not future.done():
            future.set_result(answer)
