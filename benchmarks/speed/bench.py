"""What a measure runs on: one server, the run's sizes, and alternating rounds of trials in new processes."""

from __future__ import annotations

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import psycopg
from psycopg import sql

from benchmarks import postgres, timing

T = TypeVar("T")

Sample = dict[str, Any]  # the figures of one trial, by name
Samples = dict[str, list[Sample]]  # for each contestant, one a round

PEERS = ("dbos", "langgraph")
SPAWN = multiprocessing.get_context("spawn")
# Statements are counted only in the databases that ask for it, so no timed trial pays for that.
SERVER = {"shared_preload_libraries": "pg_stat_statements", "pg_stat_statements.track": "none"}
COUNTED = {"pg_stat_statements.track": "top"}


@dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    seconds: float = 5.0
    rounds: int = 5
    callers: int = 32
    commit_delay: int = 2000  # microseconds
    peers: Sequence[str] = PEERS


@dataclass(frozen=True)
class Bench:
    cluster: postgres.Cluster
    settings: Settings
    say: Callable[[str], None]

    def size(self, full: int, least: int = 10) -> int:
        return max(round(full * self.settings.scale), least)

    @contextmanager
    def database(self, parameters: Mapping[str, object] | None = None) -> Iterator[str]:
        with postgres.fresh_database(self.cluster.url) as url:
            configure(url, parameters or {})
            yield url

    @contextmanager
    def sqlite(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="saga-speed-") as folder:  # on the same disk as the cluster
            yield f"sqlite:///{folder}/journal.db"

    def rounds(self, contestants: Sequence[str], trial: Callable[[str], Sample], most: int | None = None) -> Samples:
        """Run `trial` for each contestant in each round. Peers that were left out of the run are skipped."""
        left_out = set(PEERS) - set(self.settings.peers)
        samples: Samples = {name: [] for name in contestants if name.partition(",")[0] not in left_out}
        rounds = min(self.settings.rounds, most or self.settings.rounds)
        for round in range(rounds):
            for name in timing.alternate(list(samples), round):
                samples[name].append(sample := trial(name) | {"load average": timing.load_average()})
                figures = (f"{what} {figure(value)}" for what, value in sample.items() if is_figure(value))
                self.say(f"  round {round + 1}/{rounds}, {name}: {', '.join(figures)}")
        return samples


def is_figure(value: object) -> bool:
    return isinstance(value, int | float)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call it in a new process, so that no contestant runs beside another's threads, heap or imports."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def configure(url: str, parameters: Mapping[str, object]) -> None:
    """Set server parameters for this database's later connections."""
    with psycopg.connect(url, autocommit=True) as connection:
        for name, value in parameters.items():
            change = sql.SQL("ALTER DATABASE {} SET {} = {}")
            connection.execute(change.format(sql.Identifier(connection.info.dbname), sql.Identifier(name), str(value)))


def scalar(url: str, query: str, *parameters: object) -> Any:
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query, parameters or None).fetchall()[0][0]
