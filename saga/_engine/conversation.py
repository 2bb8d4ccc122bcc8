"""The sagas of a conversation, found by their ids, and the words about them for a model and for its user."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from urllib.parse import quote

from .._rules import gate, planner
from .._rules.state import Op, SagaState
from ..effects.outcomes import SagaError, printable
from . import model
from .handles import Handle
from .host import Host
from .ownership import Run
from .steps import Procedure, Query

REMEMBERED = 32  # sagas of a conversation that are looked at: the unsettled ones, then those that changed last

Changed = list[tuple[Run, list[Op]]]


def part(name: str) -> str:
    """A name as one step of a saga's id."""
    text = quote(name, safe="", errors="surrogatepass")
    return text if len(text) <= 72 else f"{text[:39]}+{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def load(host: Host, prefix: str, needed: str) -> Procedure[list[Run]]:
    """Onlookers of the sagas whose ids start so, oldest first. Those that start with `needed` must be readable."""
    found = yield Query(partial(host.store.starting_with, prefix, REMEMBERED))
    for stored in found:
        if stored.torn and stored.id.startswith(needed):
            yield Query(partial(host.store.load, stored.id))  # raises
    whole = (stored for stored in found if stored.events and not stored.torn)
    return [Run.onlooker(host, stored) for stored in sorted(whole, key=lambda stored: stored.uid)]


def news(changed: Changed) -> str:
    """For a model: how these writes stand."""
    lines = ["These are the real outcomes of earlier calls. They replace what you were told about them."]
    for run, ops in changed:
        entries = run.receipt().operations
        if run.saga.backing_out:
            lines.append(f"That plan was aborted: {run.saga.reason}.")
        for op in ops:
            entry = entries[op.n]
            line = f"- {op.effect}({model.show(entry.args, 500)}): {entry.text}."
            if gate.standing(run.saga, op) in ("open", "staged"):
                line += " Do not repeat it, and do not say that it is done."
            elif op.state == "confirmed":
                line += f" Result: {model.show(_result(run, op))}"
            lines.append(line)
    return "\n".join(lines)


def _result(run: Run, op: Op) -> object:
    try:
        return Handle(run, op).value
    except SagaError:
        return None


def statement(earlier: Sequence[Run], ours: Sequence[Run], unsupported: Iterable[str]) -> str:
    """For a user: each receipt's own text, and when what is open will be checked again."""
    paragraphs = [_about(run) for run in ours]
    paragraphs += [f"About an earlier request. {text}" for run in earlier if (text := _about(run))]
    stated = {name for run in (*earlier, *ours) for op in gate.writes(run.saga) for name in (op.effect, op.key)}
    unstated = dict.fromkeys(printable(claim[:200]) for claim in unsupported if claim not in stated)
    paragraphs.append("\n".join(f"There is no record that this was done: {claim}" for claim in unstated))
    return "\n\n".join(filter(None, paragraphs))


def _about(run: Run) -> str:
    saga = run.saga
    failed = {op.effect for op in gate.writes(saga) if op.state == "failed"}
    unsent = [f"- {printable(name)}: not sent" for name in saga.blocking | saga.excused if name not in failed]
    lines = [str(run.receipt()), *unsent] if unsent or any(gate.writes(saga)) else []
    if lines and (seconds := _next_check(run.host, saga)) is not None:
        lines.append(f"This will be checked again {_in(seconds)}.")
    return "\n".join(lines)


def _next_check(host: Host, saga: SagaState) -> float | None:
    now = host.store.now()
    if not saga.open:
        return None
    plan = planner.plan(saga, host.contracts, now, (), host.check_names)
    times = [advice.move.at for _, _, advice in plan.open if advice.move]
    if times or any(leg.in_flight for leg in saga.open):
        return min(times, default=now) - now
    return None  # only a webhook or a person can settle it


def _in(seconds: float) -> str:
    unit, size = ("second", 1) if seconds < 90 else ("minute", 60) if seconds < 5400 else ("hour", 3600)
    count = max(math.ceil(seconds / size), 1)
    return f"in about {count} {unit}{'s' * (count != 1)}"
