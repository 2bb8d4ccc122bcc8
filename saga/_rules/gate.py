"""The answer gate: what a model has not been told, and whether its answer can stand. It reads no prose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from .state import Event, Op, SagaState
from .transitions import OPEN, SETTLED


def heard(saga: SagaState, event: Event) -> None:
    for n, said in event["ops"]:
        if n < len(saga.ops):
            saga.ops[n].heard = said


def standing(saga: SagaState, op: Op) -> str:
    """An operation's state, as coarsely as it matters to a conversation."""
    if op.state in OPEN or (saga.doubted and any(leg in saga.doubted for leg in op.legs)):
        return "open"
    return "void" if op.void else op.state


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


def shortfalls(saga: SagaState) -> Iterator[tuple[str, int]]:
    """Each effect that was asked for and is not in place, with the number from which a later call makes up for it."""
    for op in writes(saga):
        never_an_attempt = op.discarded and not op.admitted  # it is among `blocking` or `excused`, if it matters
        if op.void and not never_an_attempt:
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
    """The claims, each an effect's name or an operation's key, that no confirmed write of a settled saga bears out."""
    done = [op for saga in sagas if saga.state in SETTLED for op in writes(saga) if standing(saga, op) == "confirmed"]
    true = {name for op in done for name in (op.effect, op.key)}
    return [claim for claim in claims if claim not in true]
