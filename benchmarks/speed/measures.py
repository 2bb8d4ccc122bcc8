"""Every measure, in the order of a run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import contention, growth, storage, trips, workers
from .bench import Bench, Samples
from .throughput import race


class Measure(NamedTuple):
    title: str  # a template over the run's settings
    run: Callable[[Bench], Samples]
    by_default: bool = True


_OURS = ("steps", "order", "turn")
_MAIN = partial(race, contestants=[*_OURS, "dbos", "dbos, no ping", "langgraph"])
_OTHERS = ("later turn", "keyless", "staged", "dbos")

MEASURES = {
    "one": Measure("The three workloads, one caller", partial(_MAIN, alone=True)),
    "threads": Measure("The three workloads, {callers} threads", _MAIN),
    "tasks": Measure("The three workloads, {callers} asyncio tasks", partial(_MAIN, tasks=True)),
    "latency": Measure(
        "The three workloads, one caller, {latency:g} ms away", partial(_MAIN, alone=True, far=True, share=0.5)
    ),
    "sqlite": Measure(
        "The three workloads, one caller on SQLite",
        partial(race, contestants=[*_OURS, "dbos", "dbos, WAL"], alone=True, sqlite=True, share=0.4),
    ),
    "others-one": Measure(
        "A long chat and other effects, one caller",
        partial(race, contestants=[*_OTHERS, "langgraph, later turn"], alone=True, share=0.5),
    ),
    "others-threads": Measure(
        "A long chat and other effects, {callers} threads", partial(race, contestants=_OTHERS, share=0.5)
    ),
    "trips": Measure("Round trips, commits and WAL", trips.trips),
    "hand-over": Measure("A queue for one resource", contention.hand_over),
    "long-turn": Measure("A turn of many calls", growth.long_turn),
    "branches": Measure("A saga of many branches", growth.branches),
    "long-saga": Measure("A saga of many steps", growth.long_saga),
    "memory": Measure("Memory after many sagas", growth.memory),
    "stored": Measure("Many sagas stored: throughput and query plans", storage.stored),
    "wake": Measure("From the commit of an enqueue to its send", workers.wake),
    "outbox": Measure("Draining the outbox", workers.outbox),
    "recovery": Measure("Recovering abandoned sagas", workers.recovery),
    "idle": Measure("An idle worker", trips.idle),
    "import": Measure("Importing", growth.imports),
    "bloat": Measure("Bloat under ten minutes of load (only if named)", storage.bloat, by_default=False),
}
