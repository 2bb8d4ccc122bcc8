"""What a user is told in place of an answer, or after it: the facts, and their wording in English."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from .._engine.core.execution import Execution
from .._receipt import refusal_in_words, title_of
from .._rules import answer_gate, planner, shortfalls, status
from .._rules.missing_writes import MissingWrite
from .._rules.state import Op, SagaState
from .._rules.status import TookEffect
from ..effects.operation import OperationState
from ..effects.outcomes import printable

UNSETTLED_ELSEWHERE = "another request for it is not settled"


@dataclass(frozen=True)
class Fact:
    """How one call stands. Sensitive values appear as `***`."""

    effect: str
    title: str
    """What `effect(title=)` calls it, or else the effect's name."""
    key: str | None
    """None for a call that was refused before it was recorded, or only claimed. Its `args` are then empty."""
    args: dict[str, Any]
    state: OperationState
    """`confirmed` only if it is done and final."""
    reason: str | None
    """The tool's own words, if it refused."""
    text: str = field(repr=False)
    """Its state in English."""
    earlier: bool = False
    """It is of an earlier turn."""


class Statement(NamedTuple):
    text: str
    facts: list[Fact]
    pending: list[Fact]  # those that wait for approval


class _Paragraph(NamedTuple):
    headline: str
    facts: list[Fact]
    remarks: list[str]


def of(earlier: Sequence[Execution], ours: Sequence[Execution], unsupported: Iterable[str]) -> Statement:
    """Each receipt's own text, and when what is open will be checked again."""
    paragraphs = [
        *_paragraphs(ours, earlier=False),
        *(it for one in earlier for it in _paragraphs([one], earlier=True)),
    ]
    texts = []
    for headline, group in groupby(paragraphs, lambda it: it.headline):
        alike = list(group)
        lines = (printable(f"- {fact.title}: {fact.text}") for it in alike for fact in it.facts)
        texts.append("\n".join([headline, *lines, *dict.fromkeys(remark for it in alike for remark in it.remarks)]))
    facts = [fact for it in paragraphs for fact in it.facts]
    stated = {
        name for fact in facts if not (fact.earlier and fact.state == "confirmed") for name in (fact.effect, fact.key)
    }
    unstated = dict.fromkeys(printable(claim[:200]) for claim in unsupported if claim not in stated)
    texts.append("\n".join(f"There is no record that this was done: {claim}" for claim in unstated))
    facts += [Fact(claim, claim, None, {}, "failed", None, "not done") for claim in unstated]
    waiting = {op.key for it in (*earlier, *ours) for op in status.awaiting_approval(it.saga, it.runtime.store.now())}
    return Statement("\n\n".join(filter(None, texts)), facts, [fact for fact in facts if fact.key in waiting])


def _paragraphs(turn: Sequence[Execution], *, earlier: bool) -> Iterable[_Paragraph]:
    refused = [it for it in shortfalls.of_turn([execution.saga for execution in turn]) if it.write.op is None]
    stated = set[tuple[str, str, str, str | None]]()  # a run that is resumed twice is refused twice
    for execution in turn:
        saga, receipt = execution.saga, execution.receipt()
        facts = [
            Fact(it.effect, it.title, it.key, it.args, _state(saga, op), refusal_in_words(saga, op), it.text, earlier)
            for op, it in zip(saga.ops, receipt.operations, strict=False)
            if not op.read_only and not (op.withdrawn and (not op.staged or _has_a_twin(saga, op)))
        ]
        unsent = (it.write for it in refused if it.saga is saga and not _has_a_line(saga, it.write))
        new = [it for write in unsent if (it := (*_as_unsent(saga, write), write.request)) not in stated]
        stated.update(new)
        for effect, title, words in dict.fromkeys(it[:3] for it in new):
            facts.append(Fact(effect, title, None, {}, "failed", None, words, earlier))
        if facts:
            remarks = ["A person needs to look at this."] if receipt.needs_attention else []
            if (seconds := _next_check(execution)) is not None:
                remarks.append(f"This will be checked again {_in(seconds)}.")
            headline = str(receipt).partition("\n")[0]
            yield _Paragraph(f"About an earlier request. {headline}" if earlier else headline, facts, remarks)


def _has_a_twin(saga: SagaState, op: Op) -> bool:
    return any(map(MissingWrite.of(op, 0).is_made_by, answer_gate.writes(saga)))


def _as_unsent(saga: SagaState, write: MissingWrite) -> tuple[str, str, str]:
    """Of the reasons, a user needs only the one that no other line shows."""
    words = f"not sent, as {UNSETTLED_ELSEWHERE}" if write.reason == UNSETTLED_ELSEWHERE else "not sent"
    return write.effect, title_of(saga, write.title) or write.effect, words


def _has_a_line(saga: SagaState, write: MissingWrite) -> bool:
    """Whether the line of an operation stands for a refused call too: one that it corrected, or may have repeated."""
    for op in answer_gate.writes(saga):
        if (op.state == "failed" and write.is_corrected_by(op)) or (op.discarded and write.is_made_by(op)):
            return True
        if write.excused == "maybe a repeat" and write.is_for(op) and answer_gate.has_no_final_outcome(saga, op):
            return True
    return False


def _state(saga: SagaState, op: Op) -> OperationState:
    match status.took_effect(saga, op):
        case TookEffect.DOUBTED | TookEffect.UNDO_IN_DOUBT:
            return "unknown"
        case TookEffect.PARTLY_UNDONE:
            return "partial"
        case TookEffect.HELD:
            return "partial" if saga.backing_out else "pending"
    return op.state


def _next_check(execution: Execution) -> float | None:
    runtime, saga = execution.runtime, execution.saga
    if not saga.open:
        return None
    now = runtime.store.now()
    agenda = planner.plan(saga, runtime.contracts, now, (), runtime.check_names)
    times = [advice.move.at for _, _, advice in agenda.open if advice.move]
    if times or any(leg.in_flight for leg in saga.open):
        return min(times, default=now) - now
    return None  # only a webhook or a person can settle it


def _in(seconds: float) -> str:
    unit, size = ("second", 1) if seconds < 90 else ("minute", 60) if seconds < 5400 else ("hour", 3600)
    count = max(math.ceil(seconds / size), 1)
    return f"in about {count} {unit}{'' if count == 1 else 's'}"
