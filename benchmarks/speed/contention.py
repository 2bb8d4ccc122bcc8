"""Sagas a second when each of them writes one of a few shared resources."""

from __future__ import annotations

import random
from collections import Counter

from benchmarks import timing
from saga import Call, Coordinator, effect

from . import throughput, workflow
from .bench import Bench, Sample, Samples, isolated
from .workflow import STEPS

BASELINE = "no resource named"
# How many resources the callers share, and whether a saga names its own in `touches`. With 0, each has a new one.
_SHARING = {
    f"{label}{', touches' * touches}": (shared, touches)
    for label, shared in (("none shared", 0), ("64 shared", 64), ("4 shared", 4), ("1 shared", 1))
    for touches in (False, True)
}
CONTESTANTS = tuple(_SHARING)

_steps: Counter[str] = Counter()  # by resource
_interleaved = workflow.Tally()


@effect(idempotent=True, writes="{resource}", wait=600)
def write(resource: str, n: int) -> int:
    if _steps[resource] % STEPS != n:
        _interleaved.add()
    _steps[resource] += 1
    return workflow.nothing(n)


@write.compensate(idempotent=True)
def _undo(call: Call, result: int) -> None:
    workflow.undone.add()


def trial(name: str, url: str, callers: int, seconds: float) -> Sample:
    if name == BASELINE:
        return throughput.threads_trial("saga", url, callers, seconds)
    shared, touches = _SHARING[name]

    def run() -> None:
        resource = f"item:{random.randrange(shared or 2**63)}"
        with coordinator.saga(touches=[resource] if touches else ()):
            for n in range(STEPS):
                write(resource, n)

    with Coordinator(url, [write]) as coordinator:
        sample = throughput.warm_and_time([run] * callers, seconds)
    timing.expect("steps that came between those of another saga on their resource", _interleaved.count, 0)
    return sample


def contention(bench: Bench) -> Samples:
    def one(name: str) -> Sample:
        with bench.database() as url:
            return isolated(trial, name, url, bench.settings.callers, bench.settings.seconds)

    return bench.rounds([BASELINE, *CONTESTANTS], one, most=3)
