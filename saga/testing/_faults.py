"""Faults, the boundaries at which they strike, and the text that a schedule of them is written in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._internal import action_of
from .._rules.state import Leg
from ..effects.contract import Action, Contract
from ..effects.declare import Attached, Effect

WRITE = "journal"
CRASHES = ("crash before", "crash after")
KINDS = ("lose_reply", "lose_request", "arrive_late", "fail", *CRASHES)

_FAULT = re.compile(rf"\s*({'|'.join(KINDS)})\s+(.+?)#([1-9][0-9]{{0,8}})(\s+then rerun)?\s*(?:,|\Z)")


class Crash(BaseException):
    """The coordinator's process was killed. Until `restart()`, nothing reaches its journal or an effect."""


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    nth: int = 1  # which call of the target, or which write
    times: float = 1
    rerun: bool = False  # after this crash, the plan is run from the top
    by: float | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.target}#{self.nth}{' then rerun' * self.rerun}"


class Boundary(NamedTuple):
    """One journal write or outside call."""

    target: str
    nth: int
    kinds: tuple[str, ...]  # what an honest network and service could do to it
    struck: int  # how many faults had struck before it

    def __str__(self) -> str:
        return f"{self.target}#{self.nth}"


def parse(text: str) -> tuple[Fault, ...]:
    faults, rest = [], text.strip().strip("\"'")
    while rest:
        match = _FAULT.match(rest)
        if not match or (match[4] and match[1] not in CRASHES):
            raise ValueError(
                f"{rest.strip()[:80]!r} is not a fault. Give replay= the text that explore printed, such as"
                f' "lose_reply charge#1, crash after {WRITE}#3 then rerun"'
            )
        faults.append(Fault(match[1], match[2], int(match[3]), rerun=bool(match[4])))
        rest = rest[match.end() :]
    return tuple(faults)


class Script:
    """The faults of one run, and the boundaries that it has passed."""

    def __init__(self, faults: Iterable[Fault] = ()) -> None:
        self.faults = list(faults)
        self.counts = Counter[str]()
        self.passed: list[Boundary] = []
        self.struck: list[Fault] = []

    @property
    def missed(self) -> list[Fault]:
        return [fault for fault in self.faults if fault not in self.struck]

    def reach(self, target: str, kinds: tuple[str, ...] = CRASHES) -> Boundary:
        self.counts[target] += 1
        self.passed.append(boundary := Boundary(target, self.counts[target], kinds, len(self.struck)))
        return boundary

    def strike(self, at: Boundary, *kinds: str) -> Fault | None:
        for fault in self.faults:
            if fault.target == at.target and fault.kind in kinds and 0 <= at.nth - fault.nth < fault.times:
                self.struck.append(fault)
                return fault
        return None


def target_of(effect: str, kind: str, role: str = "") -> str:
    return ".".join(filter(None, (effect, "" if kind == "do" else kind, role)))


def possible(contract: Contract, leg: Leg, role: str) -> tuple[str, ...]:
    """A service that has done something does not then refuse it, and SQL in the journal's database is not lost."""
    if contract.transactional:
        return ("fail", *CRASHES) if not role else CRASHES
    if role or contract.read_only:
        return ("lose_reply", *CRASHES)
    return KINDS if len(leg.attempts) == 1 else tuple(kind for kind in KINDS if kind != "fail")


def _targets(contract: Contract) -> Iterator[tuple[str, object]]:
    for kind in ("do", "undo", "confirm"):
        if action := contract.action(kind):
            yield target_of(contract.name, kind), action
            if action.probe:
                yield target_of(contract.name, kind, "probe"), action.probe.function.fn
    for role, function in (("snapshot", contract.snapshot), ("preview", contract.preview)):
        if function:
            yield target_of(contract.name, "do", role), function.fn


def find(contracts: Mapping[str, Contract], given: object) -> tuple[str, Contract]:
    """The name of an effect, an undo, a confirm or a probe, given as itself or by that name."""
    wanted: Action | object = action_of(given) if isinstance(given, Effect | Attached) else given
    known = [(name, it, contract) for contract in contracts.values() for name, it in _targets(contract)]
    found = [(name, contract) for name, it, contract in known if wanted in (name, it)]
    if len(found) != 1:
        problem = "serves several effects" if found else "is not a call of this coordinator"
        names = ", ".join(it[0] for it in found or known) or "none, as it has no effects"
        raise ValueError(f"{getattr(given, '__name__', given)!r:.80} {problem}. Name one of: {names}")
    return found[0]
