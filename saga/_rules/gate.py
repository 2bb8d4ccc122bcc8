"""The answer gate: what a model has not been told, and whether its answer can stand. It reads no prose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from .state import Event, Op, SagaState
from .transitions import OPEN, SETTLED

TURN = "turn:"  # how the ids of a chat's sagas start


def heard(saga: SagaState, event: Event) -> None:
    for n, said in event["ops"]:
        if n < len(saga.ops):
            saga.ops[n].heard = said


def coarsely(state: str) -> str:
    return "open" if state in OPEN else "void" if state in ("failed", "discarded", "compensated") else state


def standing(saga: SagaState, op: Op) -> str:
    """An operation's state, as far as it matters to a conversation. It is `left` if it outlives an abort."""
    if saga.doubted and any(leg in saga.doubted for leg in op.legs):
        return "open"
    if op.state == "confirmed" and saga.backing_out:
        return "left" if saga.state == "aborted" or not op.undoable else "open"
    if op.state == "confirmed" and op.is_hold and saga.decided and saga.state not in SETTLED:
        return "confirmed" if op.confirm and op.confirm.state == "confirmed" else "open"
    return coarsely(op.state)


def writes(saga: SagaState) -> Iterator[Op]:
    return (op for op in saga.ops if not (op.read_only or op.withdrawn))


def unheard(saga: SagaState, given: Mapping[str, str]) -> list[Op]:
    """The writes that do not stand as the model last heard. `given` is newer than the journal, by key."""
    last = ((op, given.get(op.key) or op.heard or "void") for op in writes(saga))
    return [op for op, said in last if said != standing(saga, op)]


def is_unfinished(saga: SagaState) -> bool:
    """Something in it may or may not happen yet, or is only partly there."""
    if saga.state not in SETTLED or saga.needs_attention:
        return any(writes(saga))
    return any(standing(saga, op) in ("open", "partial") for op in writes(saga))


def in_question(saga: SagaState) -> bool:
    """An undecided saga has a write that is not simply done, or one that its commit may yet take back."""
    conditional = saga.checks or saga.joins or any(it.rests_on for reads in saga.reads.values() for it in reads)
    if saga.blocking or saga.excused:
        return True
    return any(conditional or op.is_hold or standing(saga, op) != "confirmed" for op in writes(saga))


def shortfalls(saga: SagaState) -> Iterator[tuple[str, int]]:
    """Each effect that was asked for and is not in place, with the number from which a later call makes up for it."""
    for op in writes(saga):
        never_an_attempt = op.discarded and not op.admitted  # it is among `blocking` or `excused`, if it matters
        if op.void and (saga.backing_out or not never_an_attempt):
            yield op.effect, op.n
    yield from ((effect, block.since) for effect, block in saga.blocking.items())
    yield from saga.excused.items()


def objection(rounds: Sequence[SagaState]) -> str | None:
    """Why an answer over these sagas of one turn needs the receipt's statement.

    `open` and `failed` contradict an answer that says "done". `retried` is a failure that a later call made up for.
    """
    if any(map(is_unfinished, rounds)):
        return "open"
    latest = {op.effect: (i, op.n) for i, saga in enumerate(rounds) for op in writes(saga) if op.state == "confirmed"}
    made_up = [latest.get(name, (-1, 0)) >= (i, n) for i, saga in enumerate(rounds) for name, n in shortfalls(saga)]
    return None if not made_up else "retried" if all(made_up) else "failed"


def unsupported(claims: Iterable[str], sagas: Iterable[SagaState]) -> list[str]:
    """The claims, each an effect's name or an operation's key, that no confirmed call of a settled saga bears out."""
    settled = (saga for saga in sagas if saga.state in SETTLED)
    done = [op for saga in settled for op in saga.ops if standing(saga, op) in ("confirmed", "left")]
    true = {name for op in done for name in (op.effect, op.key)}
    return [claim for claim in claims if claim not in true]
