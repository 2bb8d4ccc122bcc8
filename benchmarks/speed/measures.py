"""Every measure, and the ratios that are taken from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from . import contention, process, storage, throughput, workers
from .bench import Bench, Samples
from .throughput import EVERYONE, RATE, race, tasks_trial


class Ratio(NamedTuple):
    """One contestant's figure over another's, round by round."""

    figure: str
    of: str
    to: str
    must: float | None = None
    aim: float | None = None
    at_most: bool = False


class Measure(NamedTuple):
    title: str  # a template over the run's settings
    run: Callable[[Bench], Samples]
    ratios: Sequence[Ratio] = ()


def _against_all(must: float | None = None, aim: float | None = None) -> list[Ratio]:
    others = (Ratio(RATE, "saga", other) for other in ("dbos, no ping", "langgraph", "floor"))
    return [Ratio(RATE, "saga", "dbos", must, aim), *others]


_MAIN_RACE = partial(race, contestants=[*EVERYONE, "dbos, no ping"])
_KINDS = ("saga, keyless", "saga, staged", "saga, own ids")
_KINDS_RACE = partial(race, contestants=[*_KINDS, "saga", "dbos"])
_KINDS_RATIOS = [Ratio(RATE, kind, other) for kind in _KINDS for other in ("dbos", "saga")]
_SLOW = ", commit_delay of {commit_delay} µs"

MEASURES = {
    "one": Measure("One caller", partial(_MAIN_RACE, alone=True), _against_all(2.5, 4)),
    "threads": Measure("{callers} threads", _MAIN_RACE, _against_all(6, 12)),
    "tasks": Measure("{callers} asyncio tasks", partial(_MAIN_RACE, trial=tasks_trial), _against_all(6, 12)),
    "sqlite": Measure(
        "One caller on SQLite",
        partial(race, contestants=["saga", "dbos", "dbos, WAL"], alone=True, sqlite=True),
        [Ratio(RATE, "saga", "dbos", 4, 8), Ratio(RATE, "saga", "dbos, WAL", 4, 8)],
    ),
    "long": Measure(
        "A long saga",
        process.long_saga,
        [
            Ratio(cost, "long", shorter, 1.3, 1, True)
            for cost in ("step µs", "abort µs/step", "reload µs/step")
            for shorter in ("short", "middling")
        ],
    ),
    "stored": Measure("Many sagas stored", storage.stored, [Ratio(RATE, "full", "empty", 0.8, 1)]),
    "memory": Measure("Memory", process.memory, [Ratio("resident MiB", "late", "early", 1.1, 1, True)]),
    "import": Measure("Importing", process.imports, [Ratio("import ms", "saga", "dbos", 1, 0.5, True)]),
    "kinds-one": Measure("Other effects, one caller", partial(_KINDS_RACE, alone=True), _KINDS_RATIOS),
    "kinds-threads": Measure("Other effects, {callers} threads", _KINDS_RACE, _KINDS_RATIOS),
    "counts-one": Measure("Database work, one caller", partial(throughput.counts, alone=True)),
    "counts-threads": Measure("Database work, {callers} threads", partial(throughput.counts, alone=False)),
    "slow-one": Measure("One caller" + _SLOW, partial(race, alone=True, slow=True), _against_all()),
    "slow-threads": Measure("{callers} threads" + _SLOW, partial(race, slow=True), _against_all()),
    "slow-tasks": Measure(
        "{callers} asyncio tasks" + _SLOW, partial(race, trial=tasks_trial, slow=True), _against_all()
    ),
    "contention": Measure(
        "Throughput under contention, {callers} threads",
        contention.contention,
        [Ratio(RATE, name, contention.BASELINE) for name in contention.CONTESTANTS],
    ),
    "outbox": Measure("Draining the outbox", workers.outbox, [Ratio("drained/s", "two workers", "one worker")]),
    "recovery": Measure("Recovering abandoned sagas", workers.recovery),
    "idle": Measure("An idle worker", throughput.idle),
    "plans": Measure("Plans of the hot queries", storage.plans),
    "bloat": Measure("Bloat under steady load", storage.bloat),
}
