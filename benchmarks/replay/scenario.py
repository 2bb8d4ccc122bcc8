"""What every runner is given, and what it reports of a turn."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.service import Answer, Client, Script

from .trajectories import Recorded, Turn, is_error

OFFERS = ("keys", "probes", "neither")
LOST_MESSAGES = ("unavailable", "lost_request", "lost_reply", "error_after_write", "late_arrival", "lagging_read")
UNTRUE_REPLIES = ("queued", "queued_then_failed", "dropped")

ATTEMPTS = 5
BACKOFF = 0.05
DELAY = 0.2  # of a late arrival, a queued job and a lagging read
SETTLES_WITHIN = 0.25
WAIT = 10.0


@dataclass(frozen=True)
class Scenario:
    name: str
    offers: str
    """What the service gives its clients: one of `OFFERS`."""
    faults: tuple[str, ...]
    rate: float
    seed: int

    @property
    def probes(self) -> bool:
        return self.offers == "probes"

    def scripts(self, turns: list[Turn]) -> dict[str, Script]:
        return {
            call.intention: Script(call.reply, is_error(call.reply), self.draw(call), DELAY)
            for turn in turns
            for call in turn.calls
        }

    def send(self, service: Client, call: Recorded, args: dict[str, object], token: str) -> Answer:
        """Write, with the client's token as an idempotency key, as a tag for the probe, or not at all."""
        key, tag = token if self.offers == "keys" else None, token if self.probes else None
        return service.write(call.intention, call.tool, args, key=key, tag=tag)

    def draw(self, call: Recorded) -> list[str]:
        """Faults depend on the seed and the call's place alone, so every runner meets the same ones."""
        chance = random.Random(f"{self.seed}/{call.intention}")
        faults: list[str] = []
        while call.is_write and len(faults) < 2 and chance.random() < self.rate:
            faults.append(chance.choice(self.faults))
        return faults


@dataclass
class Report:
    """A runner's own account of a turn. Writes are named by their intention."""

    turn: Turn
    ending: Literal["finished", "aborted", "left"] = "finished"
    done: set[str] = field(default_factory=set)
    not_done: set[str] = field(default_factory=set)
    reason: str = ""
    """Why it is left for a person."""
    avoidable: bool = False
    """It is left, although the rules and what the service offers should have settled it."""
