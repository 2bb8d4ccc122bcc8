"""The work: each saga's plan follows from the seed and its number, so every process draws the same one."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Literal

from benchmarks.service import Script

DECLINED = "declined"
LIES = {
    "key": "charge is declared idempotent, and sends no key",
    "settles_within": "the probes declare that a request lands at once",
    "undo": "the undo of ship does nothing",
    "reply": "the service drops some emails that it reports as sent",
}


@dataclass(frozen=True)
class Settings:
    sagas: int = 10_000
    seed: int = 1
    processes: int = 4
    callers: int = 12
    """Sagas at once in each process."""
    faults: int = 200
    lease: float = 2.0
    patience: float = 120.0
    """How long the run waits without progress before it calls what is left stuck."""
    lies: tuple[str, ...] = ()
    standby: Literal["sync", "async"] = "sync"
    """An asynchronous standby is cut off shortly before each promotion, so acknowledged commits are lost."""
    slack: float = 6.0
    """For a process that was stopped or starved of CPU to send what it was about to, and for the service to show it."""

    @property
    def longest_stop(self) -> float:
        return 2 * self.lease

    @property
    def settles_within(self) -> float:
        """A process can be stopped between its lease check and its send, so a true bound covers the longest stop."""
        return 0.0 if "settles_within" in self.lies else self.longest_stop + self.slack


@dataclass(frozen=True)
class Kind:
    """What the judge and the service's script need to know of a contract."""

    legs: tuple[str, ...]
    faults: tuple[str, ...]
    staged: bool = False


_KEYED = ("unavailable", "lost_request", "lost_reply", "error_after_write", "late_arrival")
_PROBED = (*_KEYED, "lagging_read", "queued")
KINDS = {
    "charge": Kind(("do", "undo"), _KEYED),
    "ship": Kind(("do", "undo"), _PROBED),
    "hold": Kind(("do", "undo", "confirm"), _KEYED),
    "coupon": Kind(("do", "undo"), _KEYED),
    "email": Kind(("do",), _PROBED, staged=True),
    "notify": Kind(("do",), _KEYED, staged=True),
    "fax": Kind(("do",), ("lost_request", "lost_reply"), staged=True),
    "debit": Kind(("do", "undo"), ()),
    "credit": Kind(("do",), (), staged=True),
    "order": Kind(("do",), ()),
}
OWN_ROW = "order"  # not an effect: the application writes it in the transaction in which it enqueues one
SHARED = "coupon"  # has a business key, which neighbouring sagas share
IN_THE_DATABASE = ("debit", "credit", OWN_ROW)  # these share their fate with the journal
BLIND = "fax"  # has neither a key nor a probe, so a person may have to say what happened
_NEIGHBOURS = 6
_FAULT_RATE = 0.04


@dataclass(frozen=True)
class Step:
    effect: str
    subject: str
    """Its one argument, which names it in the ledger."""

    def intention(self, leg: str) -> str:
        return f"{self.subject}/{leg}"


@dataclass(frozen=True)
class Plan:
    id: str
    steps: tuple[Step, ...]
    ending: Literal["commit", "commit_later", "raise", "declined"]
    caller: Literal["sync", "async", "gather"]
    rerun: bool
    """A caller that got no final answer runs it again from the top. Otherwise it is left to recovery."""
    scripts: dict[str, Script]
    style: Literal["compensating", "physical", "enqueued"] = "compensating"

    @property
    def may_commit(self) -> bool:
        return self.ending in ("commit", "commit_later")


def plan(settings: Settings, number: int) -> Plan:
    rng, id = random.Random(f"{settings.seed}/{number}"), f"saga-{number}"
    style = rng.choices(["compensating", "physical", "enqueued"], [75, 15, 10])[0]
    if style == "enqueued":
        names = [OWN_ROW, rng.choice(["email", "notify", "charge", "credit"])]
    else:
        names = rng.choices([name for name in KINDS if name not in (SHARED, BLIND, OWN_ROW)], k=rng.randint(2, 5))
    if style == "physical":
        names[rng.randrange(len(names))] = rng.choice(["debit", "credit"])
    steps = [Step(name, f"{id}/{n}-{name}") for n, name in enumerate(names)]
    refusable = [step for step in steps if KINDS[step.effect].faults and not KINDS[step.effect].staged]
    # Never both: a saga that waits for a person would keep its neighbours waiting too.
    draw = 1.0 if style == "enqueued" else rng.random()
    if draw < 0.25:
        steps.insert(rng.randint(0, len(steps)), Step(SHARED, f"{SHARED}-{number // _NEIGHBOURS}"))
    elif draw < 0.30:
        steps.append(Step(BLIND, f"{id}/{BLIND}"))

    scripts = {
        step.intention(leg): Script(faults=[rng.choice(KINDS[step.effect].faults)])
        for step in steps
        for leg in KINDS[step.effect].legs
        if KINDS[step.effect].faults and rng.random() < _FAULT_RATE
    }
    scripts |= _exposing(settings.lies, steps, rng)
    later = "commit_later" if style == "compensating" else "commit"
    refusal = "declined" if refusable and style != "enqueued" else "raise"
    ending = rng.choices(["commit", later, "raise", refusal], [65, 10, 15, 10])[0]
    if ending == "declined":
        scripts[rng.choice(refusable).intention("do")] = Script(DECLINED, declines=True)
    caller = rng.choice(["sync", "sync", "async", "gather"])
    return Plan(id, tuple(steps), ending, caller, rng.random() < 0.6, scripts, style)


def _exposing(lies: tuple[str, ...], steps: list[Step], rng: random.Random) -> dict[str, Script]:
    """The service's part in a lie. A missing key shows only when a reply is lost, so more of them are."""
    faults = {"charge": "lost_reply"} if "key" in lies else {}
    faults |= {"ship": "late_arrival"} if "settles_within" in lies else {}
    faults |= {"email": "dropped"} if "reply" in lies else {}
    chosen = [step for step in steps if step.effect in faults and rng.random() < 0.3]
    return {step.intention("do"): Script(faults=[faults[step.effect]]) for step in chosen}
