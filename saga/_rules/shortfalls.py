"""What a turn asked for and does not have, and whether an answer may stand beside that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from . import answer_gate, missing_writes, write_skew
from .missing_writes import MissingWrite

if TYPE_CHECKING:
    from .state import Op, SagaState

Why = Literal["failed", "withdrawn", "retried"]
CONTRADICTS = ("open", "failed")  # an answer that says "done"


class Shortfall(NamedTuple):
    saga: SagaState
    write: MissingWrite
    why: Why


def of_turn(sagas: Sequence[SagaState]) -> Iterator[Shortfall]:
    """Each write that is not in place. A refused call that was then made as it was meant is not among them."""
    for at, saga in enumerate(sagas):
        for op in saga.ops:
            if op.withdrawn and op.staged:
                write = MissingWrite.of(op, op.withdrawn_at)
                if why := _of_withdrawn(sagas, at, write):
                    yield Shortfall(saga, write, why)
            elif _fell_short(saga, op):
                write = MissingWrite.of(op, op.n + 1)
                write.excused = next((it.excused for it in saga.missing.all if it.op is op), None)
                if not _is_back_in_place(sagas, at, op, write):
                    yield Shortfall(saga, write, _of_failed(sagas, at, write))
        for write in saga.missing.all:
            if write.op is None and not _was_made(sagas, at, write):
                yield Shortfall(saga, write, _of_failed(sagas, at, write))


def objection(sagas: Sequence[SagaState]) -> str | None:
    """Why an answer over these sagas of one turn needs the receipt's statement."""
    if any(map(answer_gate.is_unfinished, sagas)):
        return "open"
    reasons = {it.why for it in of_turn(sagas)}
    return next((why for why in ("failed", "withdrawn", "retried") if why in reasons), None)


def in_question(saga: SagaState) -> bool:
    """Whether an undecided saga has a write that is not confirmed, or that a failed commit may yet undo."""
    tracked = saga.isolation.reads.values()
    conditional = saga.checks or saga.joins or any(read.rests_on for reads in tracked for read in reads)
    conditional = conditional or write_skew.is_possible(saga)
    if saga.missing.blocking or any(of_turn([saga])):
        return True
    writes = answer_gate.writes(saga)
    return any(conditional or op.is_hold or answer_gate.standing(saga, op) != "confirmed" for op in writes)


def _fell_short(saga: SagaState, op: Op) -> bool:
    if op.read_only or op.withdrawn:
        return False
    if op.discarded and not (op.admitted or saga.backing_out):  # it was dropped, and may have been asked for again
        return not any(map(MissingWrite.of(op, 0).is_made_by, saga.ops[op.n + 1 :]))
    return op.void or answer_gate.is_lapsed_hold(saga, op)


def _writes_since(sagas: Sequence[SagaState], at: int, since: int) -> Iterator[tuple[SagaState, Op]]:
    for i, saga in enumerate(sagas[at:], at):
        yield from ((saga, op) for op in saga.ops[since if i == at else 0 :] if op.admitted and not op.read_only)


def _is_back_in_place(sagas: Sequence[SagaState], at: int, op: Op, write: MissingWrite) -> bool:
    """Whether a call that only went with its aborted plan, and left no trace, has since been made again."""
    left_no_trace = op.discarded or (op.state == "compensated" and not (op.open_world or op.do.exceeds_undo))
    again = ((saga, it) for saga, it in _writes_since(sagas, at + 1, 0) if write.is_made_by(it))
    return left_no_trace and any(answer_gate.is_done(saga, it) for saga, it in again)


def _was_made(sagas: Sequence[SagaState], at: int, write: MissingWrite) -> bool:
    """What became of that operation speaks for the refused call. A valid one may have been a repeat."""
    if any(write.is_made_by(op) for _, op in _writes_since(sagas, at, write.since)):
        return True
    earlier = (op for _, op in _writes_since(sagas, 0, 0) if not op.void)
    return bool(write.request or write.excused == "maybe a repeat") and any(map(write.is_made_by, earlier))


def _of_failed(sagas: Sequence[SagaState], at: int, write: MissingWrite) -> Why:
    """A call that was taken for a rewording is made up for only by one about the same thing, before or after it."""
    saga, maybe_a_repeat = sagas[at], write.excused == "maybe a repeat"
    for other, op in _writes_since(sagas, 0, 0) if maybe_a_repeat else _writes_since(sagas, at, write.since):
        if op.state != "confirmed" or answer_gate.is_lapsed_hold(other, op) or not write.is_for(op):
            continue
        if write.is_corrected_by(op) or (not maybe_a_repeat and _is_an_alternative(op, other, write, saga)):
            return "retried"
    return "failed"


def _is_an_alternative(op: Op, other: SagaState, write: MissingWrite, saga: SagaState) -> bool:
    """Whether the model chose the call knowing of the failure. Writes that stand alone replace none."""
    if saga.alone:
        return False
    if other is saga:
        return write.excused is not None or missing_writes.may_replace(op, write)
    return not any(MissingWrite.of(planned, 0).is_made_by(op) for planned in answer_gate.writes(saga))


def _of_withdrawn(sagas: Sequence[SagaState], at: int, write: MissingWrite) -> Why | None:
    """A change of mind needs no statement. With nothing else done, "done" would be false."""
    kept = [op for _, op in _writes_since(sagas, 0, 0) if not op.void]
    later = (op for _, op in _writes_since(sagas, at, write.since) if not op.void)
    if any(map(write.is_corrected_by, kept)) or any(map(write.is_for, later)):
        return None
    return "withdrawn" if kept else "failed"
