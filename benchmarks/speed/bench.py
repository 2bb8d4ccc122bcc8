"""What a measure runs on: one server, the run's sizes, and alternating rounds of trials."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psycopg

from benchmarks import postgres, timing

from .isolation import OutOfTime

Sample = dict[str, Any]  # the figures of one trial, by name
Samples = dict[str, list[Sample]]  # for each contestant, one a round

PEERS = ("dbos", "langgraph")
STOPPED = "stopped after s"  # the only figure of a trial that reached its time limit


@dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    seconds: float = 2.0
    rounds: int = 3
    callers: int = 32
    latency: float = 5.0  # milliseconds
    limit: float = 90.0  # seconds
    peers: Sequence[str] = PEERS

    def size(self, full: int) -> int:
        return max(round(full * self.scale), 2)


@dataclass(frozen=True)
class Bench:
    cluster: postgres.Cluster
    settings: Settings
    say: Callable[[str], None]

    @contextmanager
    def database(self) -> Iterator[str]:
        with postgres.fresh_database(self.cluster.url) as url:
            yield url

    @contextmanager
    def sqlite(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="saga-speed-") as folder:  # on the same disk as the cluster
            yield f"sqlite:///{folder}/journal.db"

    def rounds(self, contestants: Sequence[str], trial: Callable[[str], Sample], most: int | None = None) -> Samples:
        """Run `trial` for each contestant in each round, but for peers that were left out and those that timed out."""
        left_out = set(PEERS) - set(self.settings.peers)
        samples: Samples = {name: [] for name in contestants if name.partition(",")[0] not in left_out}
        rounds = min(self.settings.rounds, most or self.settings.rounds)
        for round in range(rounds):
            for name in timing.alternate(list(samples), round):
                if any(STOPPED in sample for sample in samples[name]):
                    continue
                try:
                    sample = trial(name)
                except OutOfTime as stopped:
                    sample = {STOPPED: stopped.limit}
                samples[name].append(sample := sample | {"load average": timing.load_average()})
                figures = (f"{what} {figure(value)}" for what, value in sample.items() if is_figure(value))
                self.say(f"  round {round + 1}/{rounds}, {name}: {', '.join(figures)}")
        return samples


def is_figure(value: object) -> bool:
    return isinstance(value, int | float)


def figure(value: float) -> str:
    """Two significant digits, or more before the point."""
    if abs(value) >= 10 or isinstance(value, int) or not value:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 1 else f"{value:.2f}"


def scalar(url: str, query: str, *parameters: object) -> Any:
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query, parameters or None).fetchall()[0][0]
