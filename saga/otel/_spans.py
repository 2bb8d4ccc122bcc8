"""A span for each owner's tenure of a saga, and in it one for each outside call. All are in the saga's first trace."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._engine.core.execution import Execution
from .._engine.core.steps import Invoke, Procedure
from .._engine.core.telemetry import T
from .._rules.events import JournalEvent
from .._rules.state import Leg, SagaState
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
        self._tenures: dict[Execution, Span] = {}

    def before(self, execution: Execution, event: JournalEvent) -> None:
        """A beginning is given its trace, to be journaled with it."""
        if event["e"] == "claimed" or (event["e"] == "attended" and execution not in self._tenures):
            self._tenures[execution] = self._start("saga", _origin(execution.saga), {"saga.id": execution.saga.id})
        elif event["e"] == "begun":
            span, carrier = self._start("saga", None, {"saga.id": execution.saga.id}), dict[str, str]()
            _W3C.inject(carrier, trace.set_span_in_context(span))
            if carrier:
                event["trace"] = carrier["traceparent"]
            if event.get("enqueued"):  # it has no owner until a worker claims it
                span.end()
            else:
                self._tenures[execution] = span

    def ended(self, execution: Execution) -> None:
        if span := self._tenures.pop(execution, None):
            if not execution.lease_lost:  # or the state in memory may not be the journal's
                span.set_attributes(
                    {"saga.state": execution.saga.state, "saga.needs_attention": execution.saga.needs_attention}
                )
            if execution.failure or (not execution.lease_lost and execution.saga.needs_attention):
                span.set_status(StatusCode.ERROR)
            span.end()

    def _start(self, name: str, parent: Span | None, attributes: dict[str, Any]) -> Span:
        """The caller's own span is the parent if there is no other, and is linked if there is."""
        if parent is None:
            return self._tracer.start_span(name, attributes=attributes)
        caller = trace.get_current_span().get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        return self._tracer.start_span(name, trace.set_span_in_context(parent), attributes=attributes, links=links)

    def traced(self, execution: Execution, procedure: Procedure[T]) -> Procedure[T]:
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
                        (yield from self._call(execution, step, calls)) if outside else (yield step),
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

    def _call(self, execution: Execution, step: Invoke, calls: list[_Call]) -> Procedure[Any]:
        """The span is current while the tool runs, so the spans of its own clients are children."""
        leg, call = step.leg, None
        assert leg
        name = " ".join(filter(None, (step.role, "" if leg.kind == "do" else leg.kind, leg.op.effect)))
        about = {"saga.id": execution.saga.id, "saga.effect": leg.op.effect, "saga.call": leg.kind, "saga.key": leg.key}
        with contained:
            span = self._start(name, self._tenures.get(execution), {**about, "saga.attempt": len(leg.attempts)})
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
