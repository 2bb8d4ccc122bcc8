"""The floor: one durable append before each step and one at the end, batched, with no protocol at all."""

from __future__ import annotations

import asyncio
import json
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import psycopg

from .workflow import STEPS, AsyncWorkflows, Workflows, async_nothing, nothing

Row = dict[str, Any]

_TABLE = 'CREATE TABLE appends (uid text COLLATE "C", seq int, events text NOT NULL, PRIMARY KEY (uid, seq))'
_APPEND = "INSERT INTO appends SELECT * FROM jsonb_to_recordset(%s::jsonb) AS w(uid text, seq int, events text)"


def _rows() -> list[Row]:
    uid = f"{time.time_ns():x}{os.urandom(8).hex()}"
    return [{"uid": uid, "seq": n, "events": json.dumps([{"step": n, "args": {"n": n}}])} for n in range(STEPS + 1)]


class _Batcher:
    """Writes inline when idle. Otherwise a row joins the next batch, which the first of its callers writes."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._cursor = connection.cursor()
        self._joining, self._writing = threading.Lock(), threading.Lock()
        self._rows: list[Row] = []
        self._written: Future[None] = Future()

    def append(self, row: Row) -> None:
        with self._joining:
            rows, written = self._rows, self._written
            rows.append(row)
        if rows[0] is row:
            with self._writing:
                with self._joining:
                    self._rows, self._written = [], Future()
                try:
                    self._cursor.execute(_APPEND, [json.dumps(rows)], prepare=True)
                except BaseException as error:
                    written.set_exception(error)
                else:
                    written.set_result(None)
        written.result()


class _AsyncBatcher:
    """The same, among the tasks of one loop."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._cursor = connection.cursor()
        self._writing = asyncio.Lock()
        self._rows: list[Row] = []

    async def append(self, row: Row) -> None:
        if not self._rows:
            self._written = asyncio.create_task(self._write())
        self._rows.append(row)
        await self._written

    async def _write(self) -> None:
        async with self._writing:
            rows, self._rows = self._rows, []
            await self._cursor.execute(_APPEND, [json.dumps(rows)], prepare=True)


@contextmanager
def appends(url: str, callers: int) -> Iterator[Workflows]:
    def workflow() -> None:
        *intents, decision = _rows()
        for intent in intents:
            batcher.append(intent)
            nothing(intent["seq"])
        batcher.append(decision)

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(_TABLE)
        batcher = _Batcher(connection)
        yield [workflow] * callers


@asynccontextmanager
async def async_appends(url: str, callers: int) -> AsyncIterator[AsyncWorkflows]:
    async def workflow() -> None:
        *intents, decision = _rows()
        for intent in intents:
            await batcher.append(intent)
            await async_nothing(intent["seq"])
        await batcher.append(decision)

    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute(_TABLE)
        batcher = _AsyncBatcher(connection)
        yield [workflow] * callers
