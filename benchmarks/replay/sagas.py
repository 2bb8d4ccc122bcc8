"""The recorded tools as effects, and a turn as one saga of `invoke` calls."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from benchmarks.service import Answer, Client, Unavailable
from saga import (
    Aborted,
    Absent,
    Call,
    Coordinator,
    Effect,
    NotSent,
    Pending,
    Receipt,
    Rejected,
    Retry,
    Unsettled,
    effect,
)

from .scenario import ATTEMPTS, BACKOFF, SETTLES_WITHIN, WAIT, Report, Scenario
from .trajectories import Recorded, Turn, is_error


class Player:
    """Plays turns, from any number of threads. The model's arguments and call ids reach `invoke` unchanged."""

    def __init__(self, scenario: Scenario, service: Client, database: str, turns: list[Turn], *, staged: bool) -> None:
        self._scenario, self._service = scenario, service
        self._invoking: dict[str, Recorded] = {}  # by saga
        self._origins: dict[str, Recorded] = {}  # by key: the call that made each operation
        tools = {call.tool: call.is_write for turn in turns for call in turn.calls}
        self.effects = [self._write(name, staged) if writes else self._read(name) for name, writes in tools.items()]
        self.coordinator = Coordinator(database, effects=self.effects, background=False)

    def play(self, turn: Turn) -> Report:
        told: list[tuple[str, str]] = []
        with suppress(Aborted, Unsettled), self.coordinator.saga(turn.name) as s:
            for call in turn.calls:
                self._invoking[turn.name] = call
                result = s.invoke(call.tool, call.args, call.call_id)
                if result.operation:
                    origin = self._origins.setdefault(result.operation.key, call)
                else:  # refused, though the receipt may list it as discarded
                    origin = call
                    for op in s.receipt.operations:
                        self._origins.setdefault(op.key, call)
                if call.is_write:
                    told.append((origin.intention, result.state))
                    if result.state == "failed" and is_error(call.reply):
                        s.proceed_without(call.tool)  # the recorded model saw this refusal, and went on
        receipt = self.coordinator.receipt(turn.name)
        told += [(self._origins[op.key].intention, op.state) for op in receipt.operations if not op.read_only]
        report = Report(
            turn,
            done={intention for intention, state in told if state == "confirmed"},
            not_done={intention for intention, state in told if state in ("failed", "discarded")},
        )
        if receipt.needs_attention or receipt.state not in ("committed", "aborted"):
            report.ending, report.reason, report.avoidable = "left", *self._explain(receipt)
        elif receipt.state == "aborted":
            report.ending = "aborted"
        return report

    def _explain(self, receipt: Receipt) -> tuple[str, bool]:
        """The receipt's reason for an unsettled saga, and whether it should have been avoided."""
        stuck = [op for op in receipt.operations if op.needs_attention]
        stuck = stuck or [op for op in receipt.operations if op.is_open]
        unavoidable = {
            "failed": receipt.state == "committing",  # past the point of no return
            "pending": not self._scenario.probes,  # only a webhook could tell
            "unknown": self._scenario.offers == "neither",
        }
        reason = "; ".join(f"{op.effect} is {op.state}: {op.reason}" for op in stuck) or f"it is {receipt.state}"
        return reason, not (stuck and all(unavoidable.get(op.state) for op in stuck))

    def _origin(self, call: Call) -> Recorded:
        return self._origins.setdefault(call.key, self._invoking[call.saga_id])

    def _read(self, name: str) -> Effect[..., Any]:
        def read(_call: Call, **args: Any) -> str:
            return str(self._service.read(self._origin(_call).intention))

        return effect(read, name=name, read_only=True, wait=WAIT)

    def _write(self, name: str, staged: bool) -> Effect[..., Any]:
        scenario, service = self._scenario, self._service

        def write(_call: Call, **args: Any) -> str | Pending:
            try:
                return _outcome(scenario.send(service, self._origin(_call), args, _call.key))
            except Unavailable as error:
                raise NotSent(error) from None

        def find(call: Call) -> str | Pending | Absent:
            answer = service.find(call.key)
            return Absent() if answer.status == "absent" else _outcome(answer)

        declared = effect(
            write,
            name=name,
            stageable=staged,
            idempotent=scenario.offers == "keys",
            verify=scenario.probes,
            classify=lambda reply: Rejected(reply) if is_error(reply) else None,
            retry=Retry(ATTEMPTS, BACKOFF),
            wait=WAIT,
        )
        if scenario.probes:
            declared.probe(settles_within=SETTLES_WITHIN)(find)
        return declared


def _outcome(answer: Answer) -> str | Pending:
    if answer.status == "failed":
        raise Rejected(answer.reply)
    return Pending() if answer.status == "queued" else str(answer.reply)
