"""Passes what the engine tells on to the spans and the metrics."""

from __future__ import annotations

from opentelemetry import metrics, trace

from .._engine.logs import leg_of
from .._engine.ownership import Run
from .._engine.steps import Procedure
from .._engine.telemetry import T, Telemetry
from .._rules import fold
from .._rules.state import Event
from ._contained import contained
from ._counters import Counters
from ._gauges import watched
from ._spans import Spans


class OpenTelemetry(Telemetry):
    """Uses the global providers unless it is given others.

    With `gauges=False` this process does not query the journal when metrics are collected.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        gauges: bool = True,
    ) -> None:
        meter = metrics.get_meter("saga", meter_provider=meter_provider)
        self._spans = Spans(trace.get_tracer("saga", tracer_provider=tracer_provider))
        self._counters = Counters(meter)
        self._hosts = watched(meter, meter_provider) if gauges else set()

    def _apply(self, run: Run, event: Event) -> None:
        saga = run.saga
        leg = leg_of(saga, event) if event["e"] in ("outcome", "disputed") else None
        was, disputed = (leg.state, leg in saga.disputes) if leg else ("", False)
        with contained:
            self._spans.before(run, event)
        fold.apply(saga, event)
        with contained:
            if leg:
                self._counters.learned(saga, leg, event, was, disputed)
            elif event["e"] == "moved":
                self._counters.moved(saga)

    def _traced(self, run: Run, procedure: Procedure[T]) -> Procedure[T]:
        return self._spans.traced(run, procedure)

    def _ended(self, run: Run) -> None:
        with contained:
            self._spans.ended(run)

    def _answered(self, interception: str | None, claims: list[tuple[str, str]]) -> None:
        with contained:
            self._counters.answered(interception, claims)
