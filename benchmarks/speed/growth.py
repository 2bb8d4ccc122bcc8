"""What could grow inside one process: the cost of a call, a step or a branch with those before it, and memory."""

from __future__ import annotations

import gc
import multiprocessing
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import count, pairwise
from statistics import median

import psutil

from benchmarks import timing
from saga import Coordinator

from . import workloads
from .bench import Bench, Sample, Samples
from .isolation import isolated
from .workloads import Workload

# The small size and the large one.
CALLS = 20, 200
BRANCHES = 100, 10_000
STEPS = 100, 10_000
SAGAS = 1000, 10_000

_WINDOW = 50  # a cost at some size is the median of so many
_TRACED = 15  # branches whose memory is taken; each needs a full collection

_step = workloads.EFFECTS["step"]


def _timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - began)


def _turn_trial(url: str, calls: int) -> Sample:
    """A whole turn's time over its calls, so that `news` and `finish` count too."""
    turn, repeats = Workload(["step"] * calls, in_turn=True), 3
    with workloads.coordinator_for(url) as coordinator:
        workloads.run(coordinator, workloads.TURN)
        before = workloads.done.count
        cost = median(_timed(workloads.run, coordinator, turn) for _ in range(repeats))
    timing.expect("calls that ran", workloads.done.count - before, calls * repeats)
    return {"call ms": cost / calls}


def _branch_trial(url: str, earlier: int) -> Sample:
    """Each branch makes one call and is discarded, which undoes it."""
    names, undone, window = map(str, count()), workloads.undone.count, min(earlier, _WINDOW)

    def branch() -> None:
        with s.branch(name := next(names)) as loser:
            _step(name)
            loser.discard()

    def memory_after_one() -> int:
        branch()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with workloads.coordinator_for(url) as coordinator, coordinator.saga(workloads.new_id()) as s:
        for _ in range(earlier):
            branch()
        cost = median(_timed(branch) for _ in range(window))
        tracemalloc.start()
        marks = [memory_after_one() for _ in range(min(earlier, _TRACED))]
        tracemalloc.stop()
    timing.expect("branches that were undone", workloads.undone.count - undone, earlier + window + len(marks))
    return {"branch ms": cost, "branch kB": median(after - before for before, after in pairwise(marks)) / 1000}


class _Dropped(Exception):
    pass


def _life(coordinator: Coordinator, steps: int) -> Sample:
    """Run so many steps, put the saga away, load it again and abort it."""
    undone = workloads.undone.count
    with coordinator.saga(workloads.new_id()) as s:
        costs = [_timed(_step, str(n)) for n in range(steps)]
        s.suspend(3600)
    began = time.perf_counter()
    with suppress(_Dropped), coordinator.resume(s.id) as resumed:
        loaded = time.perf_counter()
        raise _Dropped
    ended = time.perf_counter()
    timing.expect("the long saga", (resumed.receipt.state, workloads.undone.count - undone), ("aborted", steps))
    return {
        "step ms": median(costs[-_WINDOW:]),
        "reload µs": 1e6 * (loaded - began) / steps,
        "abort ms": 1000 * (ended - loaded) / steps,
    }


def _saga_trial(url: str, steps: int) -> Sample:
    with workloads.coordinator_for(url) as coordinator:
        _life(coordinator, min(steps, _WINDOW))
        return _life(coordinator, steps)


def _by_size(bench: Bench, trial: Callable[[str, int], Sample], sizes: tuple[int, int], most: int | None) -> Samples:
    full = dict(zip(("small", "large"), sizes, strict=True))

    def one(name: str) -> Sample:
        with bench.database() as url:
            return isolated(trial, url, bench.settings.size(full[name]), limit=bench.settings.limit)

    return bench.rounds(list(full), one, most)


def long_turn(bench: Bench) -> Samples:
    return _by_size(bench, _turn_trial, CALLS, most=None)


def branches(bench: Bench) -> Samples:
    return _by_size(bench, _branch_trial, BRANCHES, most=1)


def long_saga(bench: Bench) -> Samples:
    return _by_size(bench, _saga_trial, STEPS, most=1)


def _memory_trial(url: str, callers: int, sizes: list[int]) -> list[Sample]:
    def caller(share: range) -> None:
        for _ in share:
            workloads.run(coordinator)

    samples, before = [], workloads.done.count
    with workloads.coordinator_for(url) as coordinator, ThreadPoolExecutor(callers) as pool:
        for ran, size in pairwise([0, *sizes]):
            list(pool.map(caller, (range(first, size, callers) for first in range(ran, ran + callers))))
            timing.expect("steps that ran", workloads.done.count - before, size * workloads.STEPS)
            samples.append({"resident MiB": psutil.Process().memory_info().rss / 2**20})
    return samples


def memory(bench: Bench) -> Samples:
    """Its process is not forked, since the peers' modules would then count as ours."""
    sizes = [bench.settings.size(full) for full in SAGAS]
    with bench.database() as url, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        small, large = pool.submit(_memory_trial, url, bench.settings.callers, sizes).result()
    return {"small": [small], "large": [large]}


_IMPORT = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"


def imports(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        return {"import ms": 1000 * float(subprocess.check_output([sys.executable, "-c", _IMPORT.format(name)]))}

    return bench.rounds(["saga", "dbos"], one)
