"""Holds what callers were told, and what the journal says, against what happened outside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.service import Entry

from .plans import IN_THE_DATABASE, KINDS, SHARED, Plan, Step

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
    plans: Sequence[Plan],
    ledger: Sequence[Entry],
    rows: Sequence[Entry],
    journal: Mapping[str, str],
    lost: Collection[str] = (),
    torn: Collection[str] = (),
) -> list[Violation]:
    """`rows` are the application's table. `journal` has each saga's last state, and lacks those that never began.

    A failover `lost` commits of some sagas. Those, and their business keys, are held only to what the manual promises
    for that case. The `torn` ones were closed by a person.
    """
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
        elif saga in answered and saga not in lost:
            found.append(Violation("out of order", saga, f"{entry.intention} landed after its caller's answer"))
    for entry in (*ledger, *rows):
        legs[entry.intention.rpartition("/")[0]].append(entry.tool)

    sharers: dict[Step, list[bool]] = defaultdict(list)
    for plan in plans:
        own = [step for step in plan.steps if step.effect != SHARED]
        state = journal.get(plan.id, "aborted")
        if plan.id in lost:
            found += _judge_after_loss(plan, own, legs, state, is_torn=plan.id in torn)
        else:
            found += _judge_saga(plan, own, legs, told[plan.id] | {state})
            found += [Violation("stuck", plan.id, "torn, though it lost no commit")] if plan.id in torn else []
        for step in set(plan.steps) - set(own):
            sharers[step].append(all(_stands(other, legs[other.subject]) for other in own))
    in_doubt = {step for plan in plans if plan.id in lost for step in plan.steps}
    for step, committed in sharers.items():
        if step not in in_doubt:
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


def _judge_after_loss(
    plan: Plan, steps: list[Step], legs: Mapping[str, list[str]], state: str, *, is_torn: bool
) -> Iterator[Violation]:
    """It settles, `committed` still means that each call landed, and the database's own rows agree with the journal."""
    detail = f"{state} after a loss; " + ", ".join(f"{step.subject}: {legs[step.subject]}" for step in steps)
    inside = [step for step in steps if step.effect in IN_THE_DATABASE]
    committed = state == "committed"
    broken = {
        "duplicate": any(len(legs[it.subject]) > len(set(legs[it.subject])) for it in inside),
        "lost": committed
        and not (all("do" in legs[it.subject] for it in steps) and all(_stands(it, legs[it.subject]) for it in inside)),
        "left behind": state == "aborted" and not is_torn and not all(_is_gone(legs[it.subject]) for it in inside),
        "wrongly committed": not plan.may_commit
        and (committed or any(legs[it.subject] for it in steps if KINDS[it.effect].staged and it not in inside)),
        "stuck": state not in ("committed", "aborted"),
    }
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
