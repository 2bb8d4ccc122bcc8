"""A span for each owner's tenure of a saga, and in it one for each outside call. All are in the saga's first trace."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._engine.ownership import Run
from .._engine.steps import Invoke, Procedure
from .._engine.telemetry import T
from .._rules.state import Event, Leg, SagaState
from ._contained import contained

_W3C = TraceContextTextMapPropagator()


@dataclass(slots=True)
class _Call:
    span: Span
    leg: Leg
    is_attempt: bool
    ended: int | None = None
    error: str | None = None


class Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        self._tenures: dict[Run, Span] = {}

    def before(self, run: Run, event: Event) -> None:
        """A beginning is given its trace, to be journaled with it."""
        if event["e"] == "claimed":
            self._tenures[run] = self._start("saga", _origin(run.saga), {"saga.id": run.saga.id})
        elif event["e"] == "begun":
            span, carrier = self._start("saga", None, {"saga.id": run.saga.id}), dict[str, str]()
            _W3C.inject(carrier, trace.set_span_in_context(span))
            if carrier:
                event["trace"] = carrier["traceparent"]
            if event.get("enqueued"):  # it has no owner until a worker claims it
                span.end()
            else:
                self._tenures[run] = span

    def ended(self, run: Run) -> None:
        if span := self._tenures.pop(run, None):
            if not run.lost:  # or the state in memory may not be the journal's
                span.set_attributes({"saga.state": run.saga.state, "saga.needs_attention": run.saga.needs_attention})
            if run.failure or (not run.lost and run.saga.needs_attention):
                span.set_status(StatusCode.ERROR)
            span.end()

    def _start(self, name: str, parent: Span | None, attributes: dict[str, Any]) -> Span:
        """The caller's own span is the parent if there is no other, and is linked if there is."""
        if parent is None:
            return self._tracer.start_span(name, attributes=attributes)
        caller = trace.get_current_span().get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        return self._tracer.start_span(name, trace.set_span_in_context(parent), attributes=attributes, links=links)

    def traced(self, run: Run, procedure: Procedure[T]) -> Procedure[T]:
        """Spans are closed when the procedure ends, since only then is it known what came of each call."""
        calls: list[_Call] = []
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        try:
            while True:
                try:
                    step = resume(answer)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                try:
                    outside = isinstance(step, Invoke) and step.leg
                    resume, answer = (
                        procedure.send,
                        (yield from self._call(run, step, calls)) if outside else (yield step),
                    )
                except GeneratorExit:
                    procedure.close()
                    raise
                except BaseException as error:
                    resume, answer = procedure.throw, error
        finally:
            for call in calls:
                with contained:
                    _end(call)

    def _call(self, run: Run, step: Invoke, calls: list[_Call]) -> Procedure[Any]:
        """The span is current while the tool runs, so the spans of its own clients are children."""
        leg, call = step.leg, None
        assert leg
        name = " ".join(filter(None, (step.role, "" if leg.kind == "do" else leg.kind, leg.op.effect)))
        about = {"saga.id": run.saga.id, "saga.effect": leg.op.effect, "saga.call": leg.kind, "saga.key": leg.key}
        with contained:
            span = self._start(name, self._tenures.get(run), {**about, "saga.attempt": len(leg.attempts)})
            calls.append(call := _Call(span, leg, not step.role))
        if call is None:
            return (yield step)
        token, collected = context.attach(trace.set_span_in_context(call.span)), False
        try:
            return (yield step)
        except BaseException as error:
            call.error, collected = type(error).__name__, isinstance(error, GeneratorExit)
            raise
        finally:
            call.ended = time.time_ns()
            if not collected:  # which happens in another context
                context.detach(token)


def _origin(saga: SagaState) -> Span | None:
    return trace.get_current_span(_W3C.extract({"traceparent": saga.trace})) if saga.trace else None


def _end(call: _Call) -> None:
    call.span.set_attribute("saga.call.state", call.leg.state)
    if call.error:
        call.span.set_attribute("error.type", call.error)
    if call.error or (call.is_attempt and call.leg.state in ("unknown", "failed", "partial")):
        call.span.set_status(StatusCode.ERROR)
    call.span.end(call.ended)
