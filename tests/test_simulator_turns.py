"""A seeded share of the schedules of turns and of policies: none fails, and each draws what it claims to."""

from collections import Counter

import pytest

from tests.simulator import kinds
from tests.simulator.world import scratch_store, simulate

_FAULTS = ["crash", "freeze", "interrupt", "failed write", "lost commit reply", "outage", "lost reply"]
DRAWN = {
    "chats": [
        *(f"answer {how}" for how in ("released", "released with a statement", "sent back", "withheld")),
        *(
            f"turn {how}"
            for how in ("cancelled", "given up", "run again from its start", "run again from a checkpoint")
        ),
        "answer lost on its way",
        "call replayed under its id",
        "call withdrawn",
        "call on a kept saga",
        "call after its kept saga was taken",
        "rival replica",
        "calls side by side",
        "cancelled call made again",
        "claim that passed",
        "failed call given up",
        "repeat answered from its first call",
        "repeat of a call of an earlier turn",
        *(
            f"call reworded {when}, and refused"
            for when in ("at once", "in a later turn", "in a turn that is run again")
        ),
        "call of an earlier turn withdrawn",
        "confirmed call repeated after feedback",
        "invalid call",
        "misspelt call",
        "plan committed with a correction",
        "staged A, B, A",
        "answer of a sub-agent",
        "sub-agent that raised after a write",
        "saga committed without a refused release",
        "turn of writes that stand alone",
        "text streamed",
        "approval",
        "news",
        "pause",
    ],
    "policies": [
        *(f"{check} {how}" for check in ("veto", "budget", "countersign", "confine") for how in ("passed", "refused")),
        "check or predicate that raised",
        "slow check or predicate",
        "left to a worker that has the check",
        "release that was checked",
        "sent after a secret",
        "approval",
        "denial",
    ],
}


@pytest.mark.parametrize("kind", DRAWN)
def test_schedules_keep_the_promise(kind):
    """It runs 40, and goes on until the rarest thing is drawn, so that a change to the engine needs no new seeds."""
    tally, missing = Counter(), [*_FAULTS, *DRAWN[kind]]
    with scratch_store() as store:
        for seed in range(1000):
            world = simulate(store, seed, kind=kinds.world_of(kind))
            assert not world.violations, f"python -m tests.simulator --schedules 1 --trace --kind {kind} --seed {seed}"
            tally += world.tally
            missing = [name for name in missing if not tally[name]]
            if seed >= 40 and not missing:
                break
    assert missing == []
