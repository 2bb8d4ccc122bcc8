"""One application process. It reads sagas' numbers, runs them, and writes how each ended; it also recovers others'."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
from sqlalchemy import create_engine, exc

from benchmarks.service import Client
from saga import (
    Aborted,
    Busy,
    Conflict,
    Coordinator,
    NoSaga,
    NotSent,
    Rejected,
    Saga,
    StoreError,
    Unresolved,
    Unsettled,
)

from .contracts import declare
from .plans import Plan, Settings, plan
from .table import INSERT


class ChangeOfMind(Exception):
    """How a plan aborts itself."""


# Here `Busy` means a business key that a neighbour holds, or a lease that is still a caller's.
_EXPECTED = (ChangeOfMind, Rejected, NotSent, Unresolved, Busy, StoreError)


class Application:
    def __init__(self, settings: Settings, url: str, service: Client) -> None:
        self.settings, self.url, self.service = settings, url, service
        self.engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
        self.effects = declare(settings, service)
        self.coordinator = Coordinator(url, self.effects.values(), lease=settings.lease)
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(4 * settings.callers))
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def serve(self, number: int) -> None:
        try:
            work = plan(self.settings, number)
            told = self.enqueue(work) if work.style == "enqueued" else self.run(work)
            if told in ("committed", "aborted", "enqueued"):  # in the ledger, to show what landed after it
                self.service.write(f"{work.id}/told", "told", {"state": told})
            say(number=number, told=told)
        except BaseException:
            say(number=number, told="error", error=traceback.format_exc())

    def run(self, work: Plan) -> str:
        """The state that the caller is given, or the name of the error that left it without one."""
        options = {"backout": "physical"} if work.style == "physical" else {}
        saga = self.coordinator.saga(work.id, resume_within=2 * self.settings.lease, **options)
        try:
            if work.caller == "sync":
                self.in_thread(saga, work)
            else:
                asyncio.run_coroutine_threadsafe(self.in_loop(saga, work), self.loop).result()
        except Aborted:
            return "aborted"
        except Unsettled as error:
            return error.receipt.state
        except _EXPECTED as error:
            with suppress(StoreError, NoSaga):
                return saga.receipt.state
            return type(error).__name__
        return "later" if work.ending == "commit_later" else "committed"

    def in_thread(self, saga: Saga, work: Plan) -> None:
        with saga:
            for step in work.steps:
                saga.call(self.effects[step.effect], step.subject)
            self.finish(saga, work)

    async def in_loop(self, saga: Saga, work: Plan) -> None:
        async with saga:
            for steps in [work.steps] if work.caller == "gather" else [[step] for step in work.steps]:
                calls = [saga.acall(self.effects[step.effect], step.subject) for step in steps]
                for result in await asyncio.gather(*calls, return_exceptions=True):
                    if isinstance(result, BaseException):
                        raise result
            self.finish(saga, work)

    def enqueue(self, work: Plan) -> str:
        """A row of the application's own and a call, in one transaction."""
        try:
            if work.caller == "sync":
                self.enqueue_in_thread(work)
            else:
                asyncio.run_coroutine_threadsafe(self.enqueue_in_loop(work), self.loop).result()
        except ChangeOfMind:
            return "aborted"
        except (psycopg.OperationalError, exc.OperationalError, StoreError) as error:
            return type(error).__name__
        except Conflict:  # an earlier run committed, and this one's row was rolled back
            pass
        return "enqueued"

    def enqueue_in_thread(self, work: Plan) -> None:
        saga, (row, step) = self.coordinator.saga(work.id), work.steps
        with self.engine.begin() as connection:
            connection.exec_driver_sql(INSERT, (row.subject, "do"))
            saga.enqueue(connection, self.effects[step.effect], step.subject)
            self.finish(saga, work)

    async def enqueue_in_loop(self, work: Plan) -> None:
        saga, (row, step) = self.coordinator.saga(work.id), work.steps
        async with await psycopg.AsyncConnection.connect(self.url) as connection:
            await connection.execute(INSERT, (row.subject, "do"))
            await saga.enqueue(connection, self.effects[step.effect], step.subject)
            self.finish(saga, work)

    def finish(self, saga: Saga, work: Plan) -> None:
        if work.ending == "raise":
            raise ChangeOfMind
        if work.ending == "commit_later":
            saga.commit_later(3600)


def say(**message: object) -> None:
    """One short write to a pipe, which neither another thread nor a kill can split."""
    if "error" in message:
        message["error"] = str(message["error"])[-2000:]
    os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    given = json.loads(sys.stdin.readline())
    settings = Settings(**given["settings"])
    application = Application(settings, given["url"], Client(given["port"]))
    threads = ThreadPoolExecutor(settings.callers)
    say(ready=True)
    for line in sys.stdin:
        threads.submit(application.serve, int(line))
    os._exit(0)  # the run is gone, and its database with it


if __name__ == "__main__":
    main()
