"""The trials. Each follows from its seed, scenario, column and number, so every contestant meets the same ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

from benchmarks.service import Script

from .api import DECLINED, READ, SETTLES, STOCK, UNDO

OFFERS = ("keys", "probe", "both", "neither")
KEYED, PROBED = ("keys", "both"), ("probe", "both")

Group = Literal["anomaly", "false success", "unfixable", "control"]


@dataclass
class Order:
    id: str
    steps: list[str]
    item: str | None = None
    can_commit: bool = True
    """False if a service turns one of its steps down, so that an abort is a right answer."""


@dataclass
class Trial:
    """A second order begins when the first's first write is answered, and the first's last step is slow."""

    scenario: str
    offer: str
    orders: list[Order]
    scripts: dict[str, Script] = field(default_factory=dict)
    kill: tuple[str, str] | None = None
    """A tool of the first order, and `before` its request is sent or `after` the service has dealt with it."""

    @property
    def id(self) -> str:
        return self.orders[0].id

    @property
    def steps(self) -> list[str]:
        return self.orders[0].steps

    def script(self, tool: str, **changes: Any) -> None:
        name = f"{self.id}/{tool}"
        self.scripts[name] = replace(self.scripts[name], **changes)

    def refuse(self, tool: str, **changes: Any) -> None:
        self.orders[0].can_commit = False
        self.script(tool, **(changes or {"reply": DECLINED, "declines": True}))


Faults = Callable[[Trial, Random], None]


@dataclass(frozen=True)
class Scenario:
    title: str
    group: Group
    faults: Faults
    offers: tuple[str, ...] = OFFERS
    plans: tuple[tuple[str, ...], ...] = ()
    """Without them: a charge and a booking in either order, then an email or a wire."""


def _one_of(*names: str) -> Faults:
    return lambda trial, random: trial.script(random.choice(trial.steps), faults=[random.choice(names)])


def _duplicate(trial: Trial, random: Random) -> None:
    repeated = ["repeated"] if trial.offer in KEYED else []
    _one_of("lost_reply", "error_after_write", "late_arrival", *repeated)(trial, random)


def _orphan(trial: Trial, random: Random) -> None:
    trial.script(trial.steps[0], faults=["late_arrival", *["lost_request"] * random.randrange(4)])
    trial.refuse(trial.steps[1])


def _residue(trial: Trial, random: Random) -> None:
    trial.refuse(trial.steps[2])
    fault = random.choice(["unavailable", "lost_request", "lost_reply"])
    trial.script(UNDO[random.choice(trial.steps[:2])], faults=[fault] * random.randint(1, 3))


def _last_declined(trial: Trial, random: Random) -> None:
    trial.refuse(trial.steps[-1])


def _phantom(trial: Trial, random: Random) -> None:
    trial.script("post", watched=True)
    trial.refuse(trial.steps[-1])


def _nothing(trial: Trial, random: Random) -> None:
    pass


def _accepted(trial: Trial, random: Random) -> None:
    if random.random() < 1 / 3:
        trial.script(random.choice(trial.steps), faults=["queued"])
    else:
        trial.refuse(random.choice(trial.steps), faults=["queued_then_failed"])


def _dropped(trial: Trial, random: Random) -> None:
    trial.refuse(random.choice(trial.steps), faults=["dropped"])


def _error_inside(trial: Trial, random: Random) -> None:
    trial.refuse(random.choice(trial.steps), reply="error", declines=True)


def _half_done(trial: Trial, random: Random) -> None:
    trial.refuse(random.choice(trial.steps[:2]), reply="partial")


def _wrong_declaration(trial: Trial, random: Random) -> None:
    trial.script(random.choice(trial.steps), ignores_keys=True, faults=["lost_reply"])


SCENARIOS = {
    "A1": Scenario("A1 duplicated effect", "anomaly", _duplicate),
    "A2": Scenario("A2 missing effect", "anomaly", _one_of("lost_request", "unavailable")),
    "A3": Scenario("A3 orphaned undo", "anomaly", _orphan),
    "A4": Scenario("A4 residue", "anomaly", _residue),
    "A5": Scenario("A5 premature effect", "anomaly", _last_declined, plans=(("book", "email", "charge"),)),
    "A6": Scenario("A6 contamination", "anomaly", _last_declined, plans=(("reserve", "charge"), (READ, "book"))),
    "A7": Scenario("A7 conflict", "anomaly", _nothing, plans=(STOCK, STOCK)),
    "A8": Scenario("A8 phantom undo", "anomaly", _phantom, plans=(("book", "post", "charge"),)),
    "accepted": Scenario("Accepted only", "false success", _accepted),
    "lagging": Scenario("Lagging replica", "false success", _one_of("lagging_read", "lagging_read_after_reply")),
    "dropped": Scenario("Silent drop", "false success", _dropped, PROBED),
    "error": Scenario("Error inside a 200", "false success", _error_inside),
    "half": Scenario("Half done", "false success", _half_done),
    "irreversible": Scenario(
        "Second irreversible step fails", "unfixable", _last_declined, plans=(("charge", "wire", "email"),)
    ),
    "wrong": Scenario("Keys declared, but ignored", "unfixable", _wrong_declaration, ("keys",)),
    "unseen": Scenario("Silent drop, no probe", "unfixable", _dropped, ("keys", "neither")),
    "repeated": Scenario("Network repeats, no keys", "unfixable", _one_of("repeated"), ("probe", "neither")),
    "control": Scenario("No fault", "control", _nothing),
}

_KILLED = 1 / 3  # of the trials of A1 to A8
_CONTROLS = 4  # in each column


def trials(seed: int, offer: str, count: int) -> list[Trial]:
    """One column's share of `count` trials of each scenario."""
    return [
        _trial(seed, name, offer, number)
        for name, scenario in SCENARIOS.items()
        if offer in scenario.offers
        for number in range(min(count, _CONTROLS) if scenario.group == "control" else -(-count // len(scenario.offers)))
    ]


def _trial(seed: int, name: str, offer: str, number: int) -> Trial:
    id, scenario = f"{name}-{offer}-{number}", SCENARIOS[name]
    random = Random(f"{seed}/{id}")
    plans = scenario.plans or ((*random.sample(["charge", "book"], 2), random.choice(["email", "wire"])),)
    item = f"item-{id}" if len(plans) > 1 else None
    trial = Trial(name, offer, [Order(id + "b" * n, list(plan), item) for n, plan in enumerate(plans)])
    usual = Script("done", delay=random.uniform(0.25, 0.85) * SETTLES, ignores_keys=offer not in KEYED)
    for order in trial.orders:
        for tool in (*order.steps, *(UNDO[step] for step in order.steps if step in UNDO)):
            trial.scripts[f"{order.id}/{tool}"] = usual
    scenario.faults(trial, random)
    if scenario.group == "anomaly" and random.random() < _KILLED:
        trial.kill = random.choice(_kill_points(trial)), random.choice(["before", "after"])
    return trial


def _kill_points(trial: Trial) -> list[str]:
    """The requests that a correct run makes, whether or not it holds irreversible steps back."""
    if trial.orders[0].can_commit:
        return trial.steps
    last = next(n for n, step in enumerate(trial.steps) if trial.scripts[f"{trial.id}/{step}"].declines)
    landed = [step for step in trial.steps[:last] if step in UNDO and step != "post"]
    return [*landed, trial.steps[last], *(UNDO[step] for step in landed)]
