"""Passes what the engine tells on to the spans and the metrics."""

from __future__ import annotations

from opentelemetry import metrics, trace

from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure
from .._engine.core.telemetry import T, Telemetry
from .._rules import fold
from .._rules.events import JournalEvent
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
        self._runtimes = watched(meter, meter_provider) if gauges else set()

    def _apply(self, execution: Execution, event: JournalEvent) -> None:
        saga = execution.saga
        evidence = event if event["e"] == "outcome" or event["e"] == "disputed" else None
        leg = saga.leg_of(evidence) if evidence else None
        was, disputed = (leg.state, leg in saga.disputes) if leg else ("", False)
        with contained:
            self._spans.before(execution, event)
        fold.apply(saga, event)
        with contained:
            if evidence and leg:
                self._counters.learned(saga, leg, evidence, was, disputed)
            elif event["e"] == "moved":
                self._counters.moved(saga)

    def _traced(self, execution: Execution, procedure: Procedure[T]) -> Procedure[T]:
        return self._spans.traced(execution, procedure)

    def _ended(self, execution: Execution) -> None:
        with contained:
            self._spans.ended(execution)

    def _answered(self, interception: str | None, claims: list[tuple[str, str]]) -> None:
        with contained:
            self._counters.answered(interception, claims)
