"""One life of a contestant's process. It plays the callers too, and runs until it is killed."""

from __future__ import annotations

import asyncio
import importlib
import os
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.service import Client

from . import api
from .contestants import CONTESTANTS, Servers
from .judge import TOLD
from .scenarios import KEYED, PROBED, Order, Trial

ANSWERS = {
    "committed",
    "aborted",
    "NeedsPerson",
    "Declined",
    "NoAnswer",
    "Unavailable",
    "DBOSAwaitedWorkflowMaxRecoveryAttemptsExceeded",
}
"""Any other error, such as a pool timeout, is not a trial's doing, and fails the benchmark."""

_AT_ONCE = 12  # beside the trials that are killed, which all run at once
_TICK = 0.25


@dataclass(frozen=True)
class Life:
    contestant: str
    offer: str
    servers: Servers
    port: int
    log: Path
    timeout: float
    trials: list[Trial]
    doomed: bool
    """Each trial is frozen at its kill point, so that one SIGKILL finds them all there."""
    told: Collection[str] = ()
    """The orders that were answered in an earlier life. The others are submitted again, under the same ids."""
    begun: Collection[str] = ()
    """The orders that wrote in an earlier life."""


class _Callers:
    def __init__(self, life: Life, pipe: Connection) -> None:
        self._life, self._pipe, self._lock = life, pipe, threading.Lock()
        self._trials = {order.id: trial for trial in life.trials for order in trial.orders}
        self._frozen: set[str] = set()
        self._wrote: dict[str, threading.Event] = defaultdict(threading.Event)
        self._answered: dict[str, threading.Event] = defaultdict(threading.Event)
        for id in self._trials:
            for events, earlier in ((self._wrote, life.begun), (self._answered, life.told)):
                event = events[id]
                if id in earlier:
                    event.set()

    @contextmanager
    def around(self, tool: str, order: str) -> Iterator[None]:
        trial = self._trials[order]
        if order == trial.id and len(trial.orders) > 1 and tool == trial.steps[-1]:
            self._answered[trial.orders[1].id].wait(self._life.timeout / 3)  # a slow step lets the rival in
        self._pass(trial, (tool, "before") if order == trial.id else None)
        try:
            with self.on_time():
                yield
        finally:
            self._pass(trial, (tool, "after") if order == trial.id else None)
            self._wrote[order].set()

    @contextmanager
    def on_time(self) -> Iterator[None]:
        """For what takes no time on an idle machine. A long stall could pass for a death, and spoil the trials."""
        began = time.monotonic()
        try:
            yield
        finally:
            if (seconds := time.monotonic() - began) > self._life.timeout / 2:
                self._say("stalled", f"{seconds:.1f} s")

    def play(self, run: Callable[..., str], trial: Trial) -> None:
        try:
            with ThreadPoolExecutor(1) as rival:
                later = [rival.submit(self._follow, run, trial, order) for order in trial.orders[1:]]
                self._submit(run, trial, trial.orders[0])
                self._wrote[trial.id].set()
                for future in later:
                    future.result()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        self._say("ended", trial.id)

    def _follow(self, run: Callable[..., str], trial: Trial, order: Order) -> None:
        self._wrote[trial.id].wait()
        self._submit(run, trial, order)

    def _submit(self, run: Callable[..., str], trial: Trial, order: Order) -> None:
        if order.id in self._life.told:
            return
        told = _answer(run, order)
        if told.partition(":")[0] not in ANSWERS:
            self._say("error", f"{order.id}: {told}")
        self._pass(trial, None)
        api.service.write(f"{order.id}/{TOLD}", TOLD, {TOLD: told})
        self._answered[order.id].set()

    def _pass(self, trial: Trial, point: tuple[str, str] | None) -> None:
        if self._life.doomed and point and point == trial.kill:
            self._frozen.add(trial.id)
            self._say("frozen", trial.id)
        if trial.id in self._frozen:
            threading.Event().wait()

    def _say(self, what: str, detail: str) -> None:
        with self._lock:
            self._pipe.send((what, detail))


def _answer(run: Callable[..., str], order: Order) -> str:
    try:
        return run(order.id, order.steps, order.item)
    except Exception as error:
        while type(error).__module__.startswith("temporalio") and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return f"{getattr(error, 'type', None) or type(error).__name__}: {error}"


def live(life: Life, pipe: Connection) -> None:
    with life.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # of the names that turn tracing on, this one is read first
    callers = _Callers(life, pipe)
    api.KEYS, api.PROBE, api.TIMEOUT = life.offer in KEYED, life.offer in PROBED, life.timeout
    api.service, api.around = Client(life.port, timeout=120), callers.around
    module = importlib.import_module(f"{__package__}.contestants.{CONTESTANTS[life.contestant].files[0]}")
    serving = module.serve(life.servers)
    run = serving.__enter__() if isinstance(serving, AbstractContextManager) else _enter_in_loop(serving)
    killed, others = ThreadPoolExecutor(len(life.trials)), ThreadPoolExecutor(_AT_ONCE)
    for trial in life.trials:
        (killed if trial.kill else others).submit(callers.play, run, trial)
    while True:
        with callers.on_time():
            if pipe.poll(_TICK):  # the benchmark is gone
                os._exit(0)


def _enter_in_loop(serving: AbstractAsyncContextManager[Any]) -> Callable[..., str]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    run = asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result()
    return lambda *order: asyncio.run_coroutine_threadsafe(run(*order), loop).result()
