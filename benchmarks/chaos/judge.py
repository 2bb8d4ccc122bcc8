"""Holds what callers were told, and what the journal says, against what happened outside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.service import Entry

from .plans import KINDS, SHARED, Plan, Step

VIOLATIONS = {
    "duplicate": "an effect, undo or confirm landed twice",
    "lost": "said to be committed, and an effect is missing or undone",
    "left behind": "said to be aborted, and an effect remains",
    "half done": "some of a saga's effects stand, and some do not",
    "out of order": "an undo or confirm came before its effect, or anything after the caller's answer",
    "wrongly committed": "a plan that raised, or was declined, took effect",
    "stuck": "not settled, or flagged, though its contracts let it settle",
    "error": "a caller got an exception that the manual does not lead it to expect",
}


class Violation(NamedTuple):
    kind: str
    subject: str
    detail: str


def judge(
    plans: Sequence[Plan], ledger: Sequence[Entry], rows: Sequence[Entry], journal: Mapping[str, str]
) -> list[Violation]:
    """`rows` are the application's table. `journal` has each saga's last state, and lacks those that never began."""
    legs: dict[str, list[str]] = defaultdict(list)
    told: dict[str, set[str]] = defaultdict(set)
    answered: set[str] = set()
    found = []
    for entry in ledger:
        saga = entry.intention.partition("/")[0]
        if entry.tool == "told" and entry.args["state"] == "enqueued":  # a promise, which workers have yet to keep
            told[saga].add("committed")
        elif entry.tool == "told":
            told[saga].add(entry.args["state"])
            answered.add(saga)
        elif saga in answered:
            found.append(Violation("out of order", saga, f"{entry.intention} landed after its caller's answer"))
    for entry in (*ledger, *rows):
        legs[entry.intention.rpartition("/")[0]].append(entry.tool)

    sharers: dict[Step, list[bool]] = defaultdict(list)
    for plan in plans:
        own = [step for step in plan.steps if step.effect != SHARED]
        found += _judge_saga(plan, own, legs, told[plan.id] | {journal.get(plan.id, "aborted")})
        for step in set(plan.steps) - set(own):
            sharers[step].append(all(_stands(other, legs[other.subject]) for other in own))
    for step, committed in sharers.items():
        found += _judge_shared(step, legs[step.subject], any(committed))
    return found


def _stands(step: Step, legs: list[str]) -> bool:
    return set(legs) == set(KINDS[step.effect].legs) - {"undo"}


def _is_gone(legs: list[str]) -> bool:
    return set(legs) in (set(), {"do", "undo"})


def _judge_saga(plan: Plan, steps: list[Step], legs: Mapping[str, list[str]], said: set[str]) -> Iterator[Violation]:
    for step in steps:
        landed = legs[step.subject]
        if len(landed) > len(set(landed)):
            yield Violation("duplicate", plan.id, f"{step.subject}: {landed}")
        if landed and landed[0] != "do":
            yield Violation("out of order", plan.id, f"{step.subject}: {landed}")
    whole = all(_stands(step, legs[step.subject]) for step in steps)
    gone = all(_is_gone(legs[step.subject]) for step in steps)
    broken = {
        "lost": "committed" in said and not whole,
        "left behind": "aborted" in said and not gone,
        "half done": not (whole or gone),
        "wrongly committed": whole and not plan.may_commit,
        "stuck": bool(said - {"committed", "aborted"}),
    }
    detail = f"said to be {' and '.join(sorted(said))}; " + ", ".join(f"{s.subject}: {legs[s.subject]}" for s in steps)
    yield from (Violation(kind, plan.id, detail) for kind, is_so in broken.items() if is_so)


def _judge_shared(step: Step, legs: list[str], wanted: bool) -> Iterator[Violation]:
    """An undo frees a business key, so its effect may land again, but never while it stands."""
    standing = 0
    for leg in legs:
        standing += 1 if leg == "do" else -1
        if standing not in (0, 1):
            yield Violation("duplicate", step.subject, str(legs))
            return
    if standing != wanted:
        yield Violation("lost" if wanted else "left behind", step.subject, str(legs))
