"""Doubting what the journal has concluded: a person's dispute, or a probe of a sample of confirmed calls.

Either only flags the call. Nothing is sent again or undone, and a verdict closes the flag.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Literal

from .._rules import masking
from .._rules.fold import about
from .._rules.state import Event, Leg, SagaState
from .._rules.transitions import LANDED, SETTLED
from ..effects.contract import Action
from ..effects.outcomes import InvalidCall, describe
from ..stores import survey
from . import inputs, replies, verdicts
from .host import Host
from .ownership import Run
from .steps import Procedure, Query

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


def dispute(host: Host, key: str, by: str, why: str) -> Procedure[None]:
    signed = verdicts.signature(host, by, why)
    if not signed["why"].strip():
        raise InvalidCall("a dispute is recorded with what is disputed: give why. Nothing was recorded")
    saga, leg = yield from verdicts.find(host, key)
    if leg.op.joined:
        raise verdicts.refusal(saga, leg, f"it shares the result of {leg.op.joined}, so dispute that")
    if leg.state not in (*LANDED, "failed") or leg.op.discarded:
        raise verdicts.refusal(saga, leg, "only a call that has an outcome can be disputed", leg.op.state)
    yield from _flag(host, saga, about(leg, "disputed", via="person", **signed))


def _flag(host: Host, saga: SagaState, event: Event) -> Procedure[None]:
    yield from verdicts.post(host, saga, event)
    yield Query(partial(survey.call_attention, host.store, saga.uid))


def audit(host: Host, sample: int, since: float | None, settles_within: float | None) -> Procedure[Audit]:
    """Sagas are drawn uniformly, and then one call from each in turn, so that a large saga does not fill the sample."""
    if type(sample) is not int or not 0 < sample <= MAX_SAMPLE:
        raise InvalidCall(f"an audit's sample must be a whole number from 1 to {MAX_SAMPLE:,}, not {sample!r:.40}")
    uids = yield Query(partial(survey.sample, host.store, sample * _SAGAS_PER_CALL, since))
    drawn: list[list[tuple[Run, Leg, Action]]] = []
    read = unreadable = 0
    while read < len(uids) and len(drawn) < sample:
        batch = uids[read : read + min(_BATCH, sample)]
        read += len(batch)
        for stored in (yield Query(partial(host.store.load_many, batch))):
            if stored.torn:
                unreadable += 1
            elif calls := list(_auditable(Run.onlooker(host, stored), settles_within)):
                drawn.append(random.sample(calls, len(calls)))
    findings = []
    for run, leg, action in islice(filter(None, chain.from_iterable(zip_longest(*drawn))), sample):
        probing = _probe(run, leg, action, settles_within)
        findings.append((yield from host.telemetry._traced(run, probing) if host.telemetry else probing))
    return Audit(findings, read, unreadable)


def _bound(leg: Leg, action: Action, otherwise: float | None) -> float | None:
    """The longer of the bound that a call was sent under and today's."""
    assert action.probe
    return max((it for it in (leg.settles_within, action.probe.settles_within) if it is not None), default=otherwise)


def _auditable(run: Run, settles_within: float | None) -> Iterator[tuple[Run, Leg, Action]]:
    """Of each operation, its last call: what an undo or a confirm has followed may rightly be gone."""
    saga, host = run.saga, run.host
    for op in saga.ops if saga.state in SETTLED and not saga.erased else ():
        leg = next((it for it in reversed(op.legs) if it.attempts), None)
        if leg is None or leg.state != "confirmed" or leg.dismissed or op.read_only or op.joined:
            continue
        contract = host.contracts.get(op.effect) if host.serves(op.effect) else None
        action = contract.action(leg.kind) if contract else None
        if action is None or action.probe is None or (action.probe.needs_handle and leg.handle is None):
            continue
        expires = leg.kind == "do" and op.is_hold
        if not expires and run.now() >= leg.changed + (_bound(leg, action, settles_within) or 0.0):
            yield run, leg, action


def _probe(run: Run, leg: Leg, action: Action, settles_within: float | None) -> Procedure[Finding]:
    assert action.probe
    saga, value, error = run.saga, None, None
    finding = partial(Finding, saga.id, leg.key, verdicts.subject(leg))
    try:
        call = yield from inputs.make_call(run, run.host.contracts[leg.op.effect], leg)
    except Exception as raised:
        return finding("inconclusive", masking.text(saga, f"its probe could not be prepared: {describe(raised)}"))
    try:
        value = yield inputs.ask(action.probe.function, call, timeout=action.timeout or _TIMEOUT, leg=leg, role="probe")
    except Exception as raised:
        error = raised
    outcome, _ = replies.of_probe(action, leg.kind, value, error)
    said, detail = outcome["is"], masking.text(saga, outcome.get("reason", ""))
    if said == "done":
        return finding("held")
    if said == "absent" and _bound(leg, action, settles_within) is None:
        return finding("inconclusive", "it was not found, which proves nothing, as its probe has no settles_within")
    if said not in _MISMATCHES:
        return finding("inconclusive", detail or "its probe says that it is still pending")
    reason = _MISMATCHES[said] + (f" ({detail})" if detail else "")
    if leg not in saga.doubted:
        yield from _flag(run.host, saga, about(leg, "disputed", via="audit", reason=reason, t=run.now()))
    return finding("mismatch", reason)
