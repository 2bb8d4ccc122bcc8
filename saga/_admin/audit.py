"""Challenging a recorded outcome: a person's dispute, or an audit that probes a sample of confirmed calls.

Either only flags the call. Nothing is sent again or undone, and a verdict closes the flag.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, Literal

from .._engine.core import loading
from .._engine.core.access import JournalAccess
from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure, Query
from .._engine.dispatch import call_inputs, outcomes
from .._rules import erasure, masking
from .._rules.events import JournalEvent
from .._rules.fold import leg_event
from .._rules.state import Leg, Op, SagaState
from .._rules.transitions import LANDED, SETTLED
from ..effects.contract import Action
from ..effects.outcomes import InvalidCall, describe
from ..effects.values import comparable, without_notes
from ..stores import statistics
from . import verdicts

SAMPLE = 100
MAX_SAMPLE = 100_000
_SAGAS_PER_CALL = 50  # how many are read, at most, to find one with something to probe
_BATCH = 100
_TIMEOUT = 30.0  # for a probe whose effect sets none

_MISMATCHES = {
    "absent": "the system of record does not have it",
    "rejected": "the system of record says that it had no effect",
    "partial": "the system of record has only part of it",
}


@dataclass(frozen=True)
class Finding:
    saga_id: str
    key: str
    effect: str
    outcome: Literal["held", "mismatch", "inconclusive"]
    reason: str | None = None


@dataclass(frozen=True)
class Audit:
    """What `coordinator.audit()` found."""

    findings: list[Finding]
    """One for each call that was probed."""
    sagas: int
    """How many were read."""
    unreadable: int = 0
    """How many of those could not be opened."""

    @property
    def mismatches(self) -> list[Finding]:
        return [it for it in self.findings if it.outcome == "mismatch"]

    @property
    def inconclusive(self) -> list[Finding]:
        return [it for it in self.findings if it.outcome == "inconclusive"]


def dispute(access: JournalAccess, key: str, by: str, why: str) -> Procedure[None]:
    signed = verdicts.signature(access, by, why)
    if not signed["why"].strip():
        raise InvalidCall("a dispute is recorded with what is disputed: give why. Nothing was recorded")
    saga, leg = yield from loading.find(access, key)
    if leg.op.joined:
        raise verdicts.refusal(saga, leg, f"it shares the result of {leg.op.joined}, so dispute that")
    if leg.state not in (*LANDED, "failed") or leg.op.discarded:
        raise verdicts.refusal(saga, leg, "only a call that has an outcome can be disputed", leg.op.state)
    yield from _flag(access, saga, leg_event(leg, {"e": "disputed", "via": "person"}, signed))


def _flag(access: JournalAccess, saga: SagaState, event: JournalEvent) -> Procedure[None]:
    yield from verdicts.post(access, saga, event)
    yield Query(partial(statistics.call_attention, access.store, saga.uid))


def audit(runtime: BaseRuntime, sample: int, since: float | None, settles_within: float | None) -> Procedure[Audit]:
    """Sagas are drawn uniformly, and then their calls round-robin, so that a large saga does not fill the sample."""
    if type(sample) is not int or not 0 < sample <= MAX_SAMPLE:
        raise InvalidCall(f"an audit's sample must be a whole number from 1 to {MAX_SAMPLE:,}, not {sample!r:.40}")
    uids = yield Query(partial(statistics.sample, runtime.store, sample * _SAGAS_PER_CALL, since))
    drawn: list[list[tuple[Execution, Leg, Action]]] = []
    read = unreadable = 0
    while read < len(uids) and len(drawn) < sample:
        batch = uids[read : read + min(_BATCH, sample)]
        read += len(batch)
        for stored in (yield Query(partial(runtime.store.load_many, batch))):
            if stored.torn:
                unreadable += 1
            elif calls := list(_auditable(Execution.read_only(runtime, stored), settles_within)):
                drawn.append(random.sample(calls, len(calls)))
    findings = []
    for execution, leg, action in islice(filter(None, chain.from_iterable(zip_longest(*drawn))), sample):
        probing = _probe(execution, leg, action, settles_within)
        findings.append((yield from runtime.telemetry._traced(execution, probing) if runtime.telemetry else probing))
    return Audit(findings, read, unreadable)


def _bound(leg: Leg, action: Action, otherwise: float | None) -> float | None:
    """The longer of the bound that a call was sent under and today's."""
    assert action.probe
    return max((it for it in (leg.settles_within, action.probe.settles_within) if it is not None), default=otherwise)


def _auditable(execution: Execution, settles_within: float | None) -> Iterator[tuple[Execution, Leg, Action]]:
    """Each operation's last leg only: an undo or a confirm may rightly have removed what an earlier leg did."""
    saga, runtime = execution.saga, execution.runtime
    if saga.state not in SETTLED:
        return
    for op in saga.ops:
        leg = next((it for it in reversed(op.legs) if it.attempts), None)
        if leg is None or leg.state != "confirmed" or leg.dismissed or op.read_only or op.joined:
            continue
        if erasure.is_erased(saga, op):
            continue
        contract = runtime.contracts.get(op.effect) if runtime.serves(op.effect) else None
        action = contract.action(leg.kind) if contract else None
        if action is None or action.probe is None or (action.probe.needs_handle and leg.handle is None):
            continue
        expires = leg.kind == "do" and op.is_hold
        if not expires and execution.now() >= leg.changed + (_bound(leg, action, settles_within) or 0.0):
            yield execution, leg, action


def _changed(op: Op, found: Any) -> list[str]:
    """The arguments that the recorded result repeats, and that what the probe found gives differently."""
    args = {name: without_notes(value) for name, value in (op.filled or op.args).items()}
    recorded, found = without_notes(op.do.value), without_notes(found)
    if not all(isinstance(it, dict) and "$" not in it for it in (recorded, found)):  # a bare value
        differs = found is not None and type(found) is type(recorded) and comparable(found) != comparable(recorded)
        return [name for name, value in args.items() if differs and comparable(value) == comparable(recorded)]
    both = (name for name in args if name in recorded and name in found)
    return [name for name in both if comparable(found[name]) != comparable(recorded[name])]


def _probe(execution: Execution, leg: Leg, action: Action, settles_within: float | None) -> Procedure[Finding]:
    assert action.probe
    saga, value, error = execution.saga, None, None
    finding = partial(Finding, saga.id, leg.key, verdicts.subject(leg))
    try:
        call = yield from call_inputs.make_call(execution, execution.runtime.contracts[leg.op.effect], leg)
    except Exception as raised:
        return finding("inconclusive", masking.text(saga, f"its probe could not be prepared: {describe(raised)}"))
    try:
        value = yield call_inputs.ask(
            action.probe.function, call, timeout=action.timeout or _TIMEOUT, leg=leg, role="probe"
        )
    except Exception as raised:
        error = raised
    outcome, _ = outcomes.of_probe(action, leg.kind, value, error, call)
    said, detail = outcome["is"], masking.text(saga, outcome.get("reason", ""))
    if said == "done" and leg.kind == "do" and (changed := _changed(leg.op, outcome.get("value"))):
        return finding("inconclusive", f"it was found with another value for {', '.join(changed)} than was recorded")
    if said == "done":
        return finding("held")
    if said == "absent" and _bound(leg, action, settles_within) is None:
        return finding("inconclusive", "it was not found, which proves nothing, as its probe has no settles_within")
    if said not in _MISMATCHES:
        return finding("inconclusive", detail or "its probe says that it is still pending")
    reason = _MISMATCHES[said] + (f" ({detail})" if detail else "")
    if leg not in saga.doubted:
        event = leg_event(leg, {"e": "disputed", "via": "audit", "reason": reason, "t": execution.now()})
        yield from _flag(execution.runtime, saga, event)
    return finding("mismatch", reason)
