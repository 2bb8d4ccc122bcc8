"""Run one runner through one scenario, and judge its reports by the service's ledger."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks import service as stand_in

from . import loop
from .sagas import Player
from .scenario import Report, Scenario
from .trajectories import Turn

LOOP, AT_ONCE, STAGED = RUNNERS = ("retry loop", "saga", "saga, staged")
THREADS = 8

Databases = Callable[[], AbstractContextManager[str]]
"""Gives the URL of an empty store."""


@dataclass(frozen=True)
class Score:
    faults: int
    duplicates: int
    missing: int
    false_successes: int
    false_failures: int
    finished: int
    aborted: int
    left: list[Report]

    @property
    def breaches(self) -> list[str]:
        """What a saga must never show."""
        counts = {
            "duplicates": self.duplicates,
            "false successes": self.false_successes,
            "false failures": self.false_failures,
            "turns left that should have settled": sum(report.avoidable for report in self.left),
        }
        return [f"{name}: {count}" for name, count in counts.items() if count]


def run(runner: str, scenario: Scenario, turns: list[Turn], databases: Databases) -> Score:
    with ExitStack() as stack:
        service = stack.enter_context(stand_in.start())
        service.script(scenario.scripts(turns))
        play: Callable[[Turn], Report] = partial(loop.play, scenario, service)
        if runner != LOOP:
            player = Player(scenario, service, stack.enter_context(databases()), turns, staged=runner == STAGED)
            stack.enter_context(player.coordinator)
            play = player.play
        with ThreadPoolExecutor(THREADS) as pool:
            reports = list(pool.map(play, turns))
        return judge(reports, service.ledger(), service.injected().total())


def judge(reports: list[Report], ledger: list[stand_in.Entry], faults: int) -> Score:
    landed = Counter(entry.intention for entry in ledger)
    # Turns that only read meet no fault, and would pad the count.
    endings = Counter(report.ending for report in reports if report.turn.writes)
    return Score(
        faults=faults,
        duplicates=landed.total() - len(landed),
        missing=sum(c.took_effect and c.intention not in landed for report in reports for c in report.turn.writes),
        false_successes=sum(len(report.done - landed.keys()) for report in reports),
        false_failures=sum(len(report.not_done & landed.keys()) for report in reports),
        finished=endings["finished"],
        aborted=endings["aborted"],
        left=[report for report in reports if report.ending == "left"],
    )
