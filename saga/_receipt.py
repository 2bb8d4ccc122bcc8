"""The receipt: what a saga did, from the journal alone, with none of the application's code."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ._rules import answer_gate, isolation, masking, remains, status, workflows
from ._rules.events import NOT_RECORDED
from ._rules.parking import Parking
from ._rules.redactor import MASK
from ._rules.state import Op, SagaState
from ._rules.status import TookEffect
from ._rules.torn import LOST
from ._rules.transitions import LANDED, OPEN, SagaPhase
from .effects.operation import OperationState
from .effects.outcomes import printable
from .effects.values import decode

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True)
class Entry:
    """One operation on a receipt. Values are plain data: a model or a dataclass appears as a dict.

    Those that are sensitive, or were erased, appear as `***`.
    """

    effect: str
    key: str
    args: dict[str, Any]
    state: OperationState
    reason: str | None
    result: Any = field(repr=False)
    cut: bool
    """The result could not be stored whole."""
    read_only: bool
    needs_attention: bool
    after: tuple[str, ...] = field(repr=False)
    """The keys of the operations that it depends on."""
    text: str = field(repr=False)
    """Its state in plain words."""
    branch: str | None = field(default=None, repr=False)
    """The names of the branches that it is in, joined by `/`."""
    labels: frozenset[str] = field(default=frozenset(), repr=False)
    approved_by: str | None = field(default=None, repr=False)
    title: str = field(default="", repr=False)
    """What `effect(title=)` calls it, or else the effect's name."""

    @property
    def is_open(self) -> bool:
        return self.state in OPEN


@dataclass(frozen=True)
class Receipt:
    id: str
    state: SagaPhase
    needs_attention: bool
    reason: str | None
    """Why it aborts, or what it is waiting for."""
    operations: list[Entry]
    residue: list[Entry]
    """Effects that an abort or a discarded branch could not take back. Of a `torn` saga, those that may be left."""
    exposed: list[Entry]
    """Open-world effects that were undone after outsiders could see them."""

    @property
    def torn(self) -> bool:
        """Part of its history was lost, so its operations are `unknown`, and the last stands for those not recorded."""
        return bool(self.operations) and self.operations[-1].effect == _LOST_CALLS

    @property
    def dag(self) -> networkx.DiGraph[str]:
        """Nodes are keys, each with its `operation`. An edge leads to what depends on it."""
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph()
        graph.add_nodes_from((op.key, {"operation": op}) for op in self.operations)
        graph.add_edges_from((earlier, op.key) for op in self.operations for earlier in op.after)
        return graph

    def __str__(self) -> str:
        in_chat = self.id.startswith(answer_gate.TURN)  # its reader never chose the id, and has no use for it
        lines = [_IN_CHAT[self.state] if in_chat else f"{self.id}: {self.state}. {_HEADLINES[self.state]}"]
        lines += [f"- {op.title or op.effect}: {op.text}" for op in self.operations if not op.read_only]
        if self.torn and self.state == "aborted":
            lines[0] = _STOPPED if in_chat else f"{self.id}: aborted. {_STOPPED}"
        if self.needs_attention:
            lines.append("A person needs to look at this.")
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class Event:
    """What `Coordinator(on_event=)` is told, at least once."""

    kind: str
    """`attention`, `approval` or `settled`."""
    saga_id: str
    receipt: Receipt


_LOST_CALLS = "calls whose record was lost"
_STOPPED = "This was stopped, and it is not known how much of it happened."
_HEADLINES = {
    "open": "Nothing is final yet.",
    "committing": "It is being completed, and is not finished yet.",
    "committed": "It is complete.",
    "aborting": "It did not go through, and is still being undone.",
    "aborted": "It did not go through.",
}
_IN_CHAT = {
    "open": "This is not finished yet:",
    "committing": "This is not finished yet:",
    "committed": "This is what happened:",
    "aborting": "This did not go through, and is still being undone:",
    "aborted": "This did not go through:",
}
_WORDS = {
    "staged": "not done yet",
    "running": "in progress",
    "pending": "accepted, but not confirmed yet",
    "unknown": "it is not known whether this happened",
    "confirmed": "done",
    "partial": "only partly done",
    "failed": "not done",
    "discarded": "not done",
    "compensated": "undone",
}


def _masked(saga: SagaState, words: str | None) -> str | None:
    """Mask on reading: a later call may have marked as sensitive a value that this text repeats."""
    return words and masking.text(saga, words)


def reason_of(saga: SagaState, op: Op, *, flags: bool = True) -> str | None:
    """Everything that keeps an operation from being simply done."""
    masked = partial(_masked, saga)
    parts = [masked(op.do.reason)]
    for leg in op.legs:
        if leg.kind != "do" and leg.state not in ("staged", "confirmed"):
            parts.append(f"its {leg.kind} is {leg.state}{f': {masked(leg.reason)}' if leg.reason else ''}")
        waived = "a person waived it" if leg.waived and not leg.passed_over else None
        parts += [saga.flags.get(leg) if flags else None, masked(saga.disputes.get(leg)), waived]
    if status.waits_for_approval(saga, op, saga.updated):
        parts.append("it waits for approval")
    if op.do.cut and op.do.cut != NOT_RECORDED and not saga.privacy.erased:
        cut = masked(op.do.cut) or ""
        parts += [] if any(cut in (it or "") for it in parts) else [f"its result is cut, as {cut}"]
    if op.joined:
        parts.append(f"it shares the result of {op.joined}, which has the same business key")
    return "; ".join(dict.fromkeys(filter(None, parts))) or None


def is_residue(saga: SagaState, op: Op) -> bool:
    if not saga.backs_out(op) or op.read_only or op.joined:
        return False
    if op.void:
        return op.do.exceeds_undo and op.state != "failed"  # then its probe has since found that neither landed
    # A discarded branch's call may land after the commit, which then stands however its undo fares.
    return _cannot_be_undone(op) or (op.do.state in LANDED and saga.state == "committed")


def _cannot_be_undone(op: Op) -> bool:
    return (op.do.state in LANDED and not op.undoable) or any(leg.waived for leg in op.legs)


def refusal_in_words(saga: SagaState, op: Op) -> str | None:
    """The application's own reason for refusing a call. No other reason is fit for an end user."""
    is_its_own = op.state == "failed" and op.do.failure == "rejected" and not op.do.raw
    return _masked(saga, op.do.reason) if is_its_own else None


def _in_words(saga: SagaState, op: Op) -> str:
    words = "only reserved" if op.state == "confirmed" and op.is_only_reserved else _WORDS[op.state]
    match status.took_effect(saga, op):
        case TookEffect.DOUBTED:
            return _WORDS["unknown"]
        case TookEffect.NO if refusal := refusal_in_words(saga, op):
            return f"{words} ({refusal})"
        case TookEffect.NOT_YET if status.waits_for_approval(saga, op, saga.updated):
            return f"{words}, as it waits for approval"
        case TookEffect.UNDONE if op.do.exceeds_undo:
            return "undone, but some of it may be left"
        case TookEffect.UNDONE if op.open_world:
            return "undone, but others may already have seen it"
        case TookEffect.UNDO_IN_DOUBT:
            return f"{words}, and its undo is not confirmed"
        case TookEffect.PARTLY_UNDONE:
            return f"{words}, and only partly undone"
        case TookEffect.YES | TookEffect.PARTLY | TookEffect.HELD if op.joined:
            return f"{words}, by an earlier request"
        case TookEffect.YES | TookEffect.PARTLY | TookEffect.HELD if saga.backs_out(op):
            return f"{words}, and could not be undone" if _cannot_be_undone(op) else f"{words}, and not undone yet"
        case TookEffect.HELD:
            return "reserved, but not final"
    return words


def entry_of(saga: SagaState, op: Op) -> Entry:
    return Entry(
        effect=op.effect,
        key=op.key,
        args={name: decode(value) for name, value in masking.arguments(saga, op).items()},
        state=op.state,
        reason=reason_of(saga, op),
        result=decode(masking.result(saga, op, op.do.value)) if op.do.state in LANDED else None,
        cut=op.do.cut is not None,
        read_only=op.read_only,
        needs_attention=any(leg in saga.flags or leg in saga.disputes for leg in op.legs),
        after=tuple(saga.ops[n].key for n in op.after),
        text=_in_words(saga, op),
        branch=op.branch.path if op.branch else None,
        labels=op.labels,
        approved_by=op.approval.by,
        title=title_of(saga, op.title) or op.effect,
    )


def title_of(saga: SagaState, stored: str | None) -> str | None:
    """None if there is none, or it was erased."""
    return None if stored in (None, MASK) else _masked(saga, stored)


def reason_of_saga(saga: SagaState) -> str | None:
    waiting = str(Parking(saga.needs, saga.unfit)) if saga.needs else None
    if saga.state == "open" and saga.decided and not waiting:
        writers = sorted({id for read in isolation.live_reads(saga) for id in read.rests_on.values()})
        waiting = f"it waits for {', '.join(map(repr, writers[:5]))}, whose writes it read" if writers else None
    return "; ".join(filter(None, (_masked(saga, saga.reason), waiting))) or None


def _unknown_entries(saga: SagaState) -> list[Entry]:
    """For a torn saga: each write that can still be seen, and one entry for all that cannot. Its uid is their key."""
    calls = remains.calls(saga)
    seen = [(op.effect, entry_of(calls, op).args) for op in calls.ops if not op.read_only]
    return [
        Entry(effect, saga.uid, args, "unknown", LOST, None, False, False, False, (), _WORDS["unknown"])
        for effect, args in (*seen, (_LOST_CALLS, {}))
    ]


def receipt_of(saga: SagaState) -> Receipt:
    if saga.torn:
        entries = _unknown_entries(saga)
        return Receipt(saga.id, saga.state, False, saga.reason, entries, entries if saga.backing_out else [], [])
    pairs = [(op, entry_of(saga, op)) for op in saga.ops]
    if saga.workflow and (gone := workflows.made_again(saga)):
        kept = ((op, it) for op, it in pairs if op.key not in gone)
        pairs = [(op, replace(it, after=tuple(key for key in it.after if key not in gone))) for op, it in kept]
    return Receipt(
        id=saga.id,
        state=saga.state,
        needs_attention=saga.needs_attention,
        reason=reason_of_saga(saga),
        operations=[entry for _, entry in pairs],
        residue=[entry for op, entry in pairs if is_residue(saga, op)],
        exposed=[entry for op, entry in pairs if op.open_world and op.state == "compensated"],
    )
