"""Makes one of the planner's moves."""

from __future__ import annotations

from ..._rules.resolution import Move
from ..core.execution import Execution
from ..core.steps import Procedure
from . import admission, attempts, business_keys, checks, read_tracking, transactional


def perform(execution: Execution, move: Move) -> Procedure[None]:
    """The caller has marked the leg busy."""
    procedure = _perform(execution, move)
    if telemetry := execution.runtime.telemetry:
        procedure = telemetry._traced(execution, procedure)
    return execution.with_variables(move.leg.op, procedure)


def _perform(execution: Execution, move: Move) -> Procedure[None]:
    try:
        if not move.stands(execution.saga):
            return
        if move.kind == "check":
            return (yield from checks.check(execution, move))
        if move.kind == "await":
            return (yield from read_tracking.await_others(execution))
        op = move.leg.op
        contract = execution.runtime.contracts[op.effect]
        if move.kind == "send":
            if not contract.transactional:
                yield from attempts.send(execution, contract, move)
            elif op.physical and execution.saga.state == "open":
                yield from transactional.send_physically(execution, move)
            else:
                yield from transactional.send(execution, move)
        elif move.kind == "probe":
            yield from attempts.probe(execution, contract, move.leg)
        elif move.kind == "seal":
            yield from transactional.seal(execution, move)
        elif move.kind == "fill":
            yield from admission.fill(execution, op)
        elif move.kind == "admit":
            yield from admission.admit_enqueued(execution, op)
        else:
            yield from business_keys.watch(execution, op)
    finally:
        execution.free(move.leg)
