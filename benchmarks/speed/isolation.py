"""Each trial runs in a new process, so that no contestant runs beside another's threads or garbage.

The processes are forked from one that has done the imports, which take longer than most trials.
"""

from __future__ import annotations

import gc
import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from benchmarks import timing

T = TypeVar("T")

PROCESSES = multiprocessing.get_context("forkserver")


class OutOfTime(Exception):
    def __init__(self, limit: float) -> None:
        self.limit = limit


def _child(work: Callable[[], object], results: Connection) -> None:
    gc.freeze()  # or each contestant's collections would walk the others' modules too
    try:
        results.send((work(), None))
    except timing.WrongResult as error:
        results.send((None, error))
    except Exception:
        results.send((None, timing.WrongResult(f"a trial raised:\n{traceback.format_exc()}")))


def together(works: Sequence[Callable[[], T]], limit: float | None = None) -> list[T]:
    """Run each in a process of its own. At the first failure, or after `limit` seconds, all are killed."""
    deadline = None if limit is None else time.monotonic() + limit
    processes, results = {}, {}
    try:
        for work in works:
            reading, writing = PROCESSES.Pipe(duplex=False)
            process = PROCESSES.Process(target=_child, args=(work, writing), daemon=True)
            with writing:
                process.start()
            processes[reading] = process
        while running := [reading for reading in processes if reading not in results]:
            ready = wait(running, None if deadline is None else deadline - time.monotonic())
            if limit is not None and not ready:
                raise OutOfTime(limit)
            for reading in (it for it in running if it in ready):
                try:
                    results[reading], error = reading.recv()
                except EOFError:
                    raise timing.WrongResult("a trial's process died") from None
                if error:
                    raise error
        return [results[reading] for reading in processes]
    finally:
        for reading, process in processes.items():
            process.kill()
            process.join()
            reading.close()


def isolated(function: Callable[..., T], *arguments: Any, limit: float | None = None) -> T:
    return together([partial(function, *arguments)], limit)[0]
