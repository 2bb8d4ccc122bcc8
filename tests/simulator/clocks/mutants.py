"""Ways to trust a clock too far, or never."""

import math

from saga._engine.core.running import RunningAttempt
from saga._rules import elapsed

from ..mutants import Mutant


def _on_its_own_machine(real):
    return lambda leg, event, *rest: _sent_here(leg, event) or real(leg, event, *rest)


def _on_other_machines(real):
    return lambda leg, event, *rest: not _sent_here(leg, event) or real(leg, event, *rest)


def _sent_here(leg, event):
    return "clock" not in event or leg.attempts[-1].sent.clock["id"] == event["clock"]["id"]


def _by_the_journal(real):
    return lambda then, now: now.t - then.t


def _ended_long_ago(real):
    return lambda attempt, sent, lapsed: real(attempt, sent, -math.inf)


MUTANTS = {
    "the-clock-never-steps-forward": Mutant("A1", (elapsed,), "waited", _on_its_own_machine),
    "machines-agree-on-the-time": Mutant("A1", (elapsed,), "waited", _on_other_machines),
    "the-clock-never-steps-back": Mutant("A1", (elapsed,), "most_between", _by_the_journal),
    "a-lapsed-lease-ended-long-ago": Mutant("A1", (elapsed,), "_lapsed", _ended_long_ago),
    "an-ousted-owner-says-nothing": Mutant("progress", (RunningAttempt,), "tick", lambda _: lambda *args: None),
    "only-a-steady-clock-ends-a-wait": Mutant("progress", (elapsed,), "WAITS", lambda _: math.inf),
}
