"""What grows inside one process: the cost of a step in a long saga, memory, and the time to import."""

from __future__ import annotations

import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import psutil

from benchmarks import timing
from saga import Coordinator

from . import workflow
from .bench import Bench, Sample, Samples, isolated

_SHORT = 100
_WINDOW = 50  # a step's cost is the median of so many, up to that step
_SHORT_SAGAS = 9


class _Dropped(Exception):
    pass


def _life(coordinator: Coordinator, steps: int) -> Sample:
    """Run so many steps, put the saga away, load it again and abort it."""
    costs, undone = [], workflow.undone.count
    with coordinator.saga() as s:
        for n in range(steps):
            began = time.perf_counter()
            workflow.step(n)
            costs.append(time.perf_counter() - began)
        s.suspend(3600)
    began = time.perf_counter()
    with suppress(_Dropped), coordinator.resume(s.id) as resumed:
        loaded = time.perf_counter()
        raise _Dropped
    ended = time.perf_counter()
    timing.expect("the long saga", (resumed.receipt.state, workflow.undone.count - undone), ("aborted", steps))
    return {
        "step µs": 1e6 * median(costs[-_WINDOW:]),
        "reload µs/step": 1e6 * (loaded - began) / steps,
        "abort µs/step": 1e6 * (ended - loaded) / steps,
        "steps": steps,
    }


def _long_trial(url: str, steps: int) -> Sample:
    with Coordinator(url, workflow.EFFECTS) as coordinator:
        _life(coordinator, _SHORT)
        lives = [_life(coordinator, steps) for _ in range(_SHORT_SAGAS if steps == _SHORT else 1)]
    return {name: median(life[name] for life in lives) for name in lives[0]}


def long_saga(bench: Bench) -> Samples:
    """A saga's fixed costs weigh more on a short one's steps, so a middling one is the harder comparison."""
    long, middling = (bench.size(steps, least=2 * _SHORT) for steps in (10_000, 1000))
    lengths = {"long": long, "middling": middling, "short": _SHORT}

    def one(name: str) -> Sample:
        with bench.database() as url:
            return isolated(_long_trial, url, lengths[name])

    return bench.rounds(list(lengths), one)


def _memory_trial(url: str, callers: int, tenth: int) -> list[Sample]:
    def caller(number: int) -> None:
        for _ in range(number, tenth, callers):
            workflow.run(coordinator)

    series = []
    with Coordinator(url, workflow.EFFECTS) as coordinator, ThreadPoolExecutor(callers) as pool:
        for tenths in range(1, 11):
            list(pool.map(caller, range(callers)))
            timing.expect("steps that ran", workflow.done.count, tenths * tenth * workflow.STEPS)
            resident = psutil.Process().memory_info().rss / 2**20
            series.append({"sagas": tenths * tenth, "resident MiB": resident, "objects": len(gc.get_objects())})
    return series


def memory(bench: Bench) -> Samples:
    with bench.database() as url:
        first, *_, last = series = isolated(_memory_trial, url, bench.settings.callers, bench.size(10_000))
    return {"late": [last | {"series": series, "load average": timing.load_average()}], "early": [first]}


_IMPORT = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"
_IMPORTS = {"saga": "saga", "dbos": "dbos", "langgraph": "langgraph.graph, langgraph.checkpoint.postgres"}


def imports(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        command = [sys.executable, "-c", _IMPORT.format(_IMPORTS[name])]
        # The first may have to read the disk, and to compile.
        return {"import ms": 1000 * min(float(subprocess.check_output(command)) for _ in range(2))}

    return bench.rounds(list(_IMPORTS), one)
