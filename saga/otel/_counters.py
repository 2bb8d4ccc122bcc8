"""What this process's owners have recorded. A replay records nothing, so it counts nothing."""

from __future__ import annotations

from opentelemetry.metrics import Meter

from .._rules.events import Disputed, Outcome
from .._rules.state import Leg, SagaState
from .._rules.transitions import OPEN, SETTLED

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 6 * 3600, 24 * 3600)


class Counters:
    def __init__(self, meter: Meter) -> None:
        counter = meter.create_counter
        self._settled = counter("saga.settled", description="Sagas that were committed or aborted")
        self._outcomes = counter("saga.outcomes", description="What replies, probes, reports and verdicts said")
        self._answers = counter("saga.answers", description="Models' answers that the gate judged")
        self._claims = counter("saga.claims", description="Claims that something was done, by how they stood")
        self._disputes = counter("saga.disputes", description="Outcomes that a person or late evidence went against")
        self._mismatches = counter("saga.audit.mismatches", description="Confirmed calls that an audit did not find")
        self._confirmation = meter.create_histogram(
            "saga.confirmation.duration",
            "s",
            "From a write's first attempt to its confirmation",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        for source in ("stated", "implied", "tool"):  # so that a rate is 0, and not missing
            for status in ("confirmed", "unconfirmed", "premature"):
                self._claim(source, status, 0)

    def _claim(self, source: str, status: str, count: int = 1) -> None:
        self._claims.add(count, {"saga.source": source, "saga.status": status})

    def answered(self, interception: str | None, claims: list[tuple[str, str]]) -> None:
        self._answers.add(1, {"saga.interception": interception or "none"})
        for claim in claims:
            self._claim(*claim)

    def moved(self, saga: SagaState) -> None:
        if saga.state in SETTLED:
            self._settled.add(1, {"saga.state": saga.state})

    def learned(self, saga: SagaState, leg: Leg, event: Outcome | Disputed, was: str, was_disputed: bool) -> None:
        """After an `outcome` or a `disputed` event. `was` is the call's state before it."""
        about, via = {"saga.effect": leg.op.effect, "saga.call": leg.kind}, event.get("via", "reply")
        if event["e"] == "disputed":
            if via == "person":
                self._disputes.add(1, {**about, "saga.source": via})
            else:
                self._mismatches.add(1, about)
            return
        self._outcomes.add(1, {**about, "saga.outcome": event["is"], "saga.via": via})
        if leg in saga.disputes and not was_disputed:
            self._disputes.add(1, {**about, "saga.source": "evidence"})
        if was in OPEN and leg.state not in OPEN and leg.accepted == "unverified":
            self._claim("tool", "confirmed" if leg.state == "confirmed" else "unconfirmed")
        if was != leg.state == "confirmed" and leg.first_sent and not leg.op.read_only:
            self._confirmation.record(max(event["t"] - leg.first_sent, 0.0), about)
