"""Routes: each outside call is made only by a process that serves its effect's task queue."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..._rules.planner import Agenda
from ..._rules.resolution import Move
from ..._rules.state import SagaState
from ...effects.contract import Contract
from .base_runtime import BaseRuntime


def parse(routes: object, contracts: Mapping[str, Contract]) -> dict[str, str]:
    """From `{queue: effects}` to each effect's queue."""
    if not isinstance(routes, Mapping):
        raise TypeError('routes maps a task queue to its effects, such as routes={"payments": [charge]}')
    found: dict[str, str] = {}
    for queue, effects in routes.items():
        if not (isinstance(queue, str) and queue and queue == queue.strip() and queue.isprintable()):
            raise ValueError(f"routes: {queue!r} is not a task queue's name")
        for effect in effects if isinstance(effects, Iterable) and not isinstance(effects, str) else [effects]:
            name = effect if isinstance(effect, str) else getattr(effect, "name", repr(effect))
            if name not in contracts:
                raise ValueError(f"routes: {name} is not registered. Every worker registers all the effects")
            if contracts[name].transactional:
                raise ValueError(f"routes: {name} is transactional, and may share a transaction, so it has no route")
            if found.setdefault(name, queue) != queue:
                raise ValueError(f"routes: {name} is routed to both {found[name]!r} and {queue!r}")
    return found


def elsewhere(runtime: BaseRuntime, effect: str) -> str:
    queue = runtime.routes.get(effect)
    where = f"is routed to the task queue {queue!r}" if queue else "has no route"
    return f"{effect} {where}, and this process does not make its calls"


def _effect(move: Move | None) -> str | None:
    """Only an outside call has a route. Any owner can make the other moves."""
    return move.calls if move else None


def narrow(runtime: BaseRuntime, agenda: Agenda) -> None:
    """Leave out the moves that are another queue's to make."""

    def ours(move: Move | None) -> bool:
        effect = _effect(move)
        return effect is None or runtime.serves(effect)

    agenda.starts = [start for start in agenda.starts if ours(start)]
    agenda.open = [it for it in agenda.open if ours(it[2].move)]


def ahead(runtime: BaseRuntime, saga: SagaState, agenda: Agenda, now: float) -> list[str | None]:
    """The effect of each coming move, or None where any worker will do. Soonest first; in a tie, ours first."""
    moves = [*agenda.starts, *(advice.move for _, _, advice in agenda.open if advice.move)]
    times = [*agenda.alarms, *(advice.review_at for _, _, advice in agenda.open if advice.review_at is not None)]
    coming = [*((move.at, _effect(move)) for move in moves), *((at, None) for at in times)]
    if saga.workflow and agenda.run_at is not None:
        coming.append((agenda.run_at, saga.workflow.needs))
    coming.sort(key=lambda it: (max(it[0], now), it[1] is not None and not runtime.serves(it[1])))
    return [effect for _, effect in coming]
