"""Makes one of the planner's moves."""

from __future__ import annotations

from .._rules.resolution import Move
from . import admission, checking, joining, reading, sending, transacting
from .ownership import Run
from .steps import Procedure


def perform(run: Run, move: Move) -> Procedure[None]:
    """The caller has marked the leg busy."""
    telemetry = run.host.telemetry
    return _perform(run, move) if telemetry is None else telemetry._traced(run, _perform(run, move))


def _perform(run: Run, move: Move) -> Procedure[None]:
    try:
        if not move.stands(run.saga):
            return
        if move.kind == "check":
            return (yield from checking.check(run, move))
        if move.kind == "await":
            return (yield from reading.await_others(run))
        op = move.leg.op
        contract = run.host.contracts[op.effect]
        if move.kind == "send":
            if not contract.transactional:
                yield from sending.send(run, contract, move)
            elif op.physical and run.saga.state == "open":
                yield from transacting.send_physically(run, move)
            else:
                yield from transacting.send(run, move)
        elif move.kind == "probe":
            yield from sending.probe(run, contract, move.leg)
        elif move.kind == "seal":
            yield from transacting.seal(run, move)
        elif move.kind == "admit":
            yield from admission.admit_enqueued(run, op)
        else:
            yield from joining.watch(run, op)
    finally:
        run.free(move.leg)
