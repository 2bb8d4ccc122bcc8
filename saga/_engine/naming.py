"""A resource that is named from a ref has its real name only at release, so its turn is taken then."""

from __future__ import annotations

from .._rules import sharing
from .._rules.fold import about
from .._rules.state import Leg
from ..effects import names
from ..effects.outcomes import Denied
from . import inputs
from .ownership import Run
from .steps import Procedure


def take_late_turn(run: Run, leg: Leg) -> Procedure[None]:
    """Raises `Busy` rather than wait: the release keeps its place, and is tried again like any that was not sent."""
    op, saga = leg.op, run.saga
    if leg.kind != "do" or not (op.uses and op.writes) or op.filled is not None:
        return
    if any(saga.ops[n].state != "confirmed" for n in op.uses):
        return  # it shares a transaction with that one, or cannot be sent
    contract = run.host.contracts[op.effect]
    filled = yield from inputs.fill(run, contract, op.args, op.uses)
    written = names.render(contract.writes_known, contract.parameters.load(filled))
    if not set(written) <= set(op.writes):
        run.record(about(leg, "named", writes=written))
    yield from run.locks.acquire(op, 0.0)
    with run.lock:
        if reason := sharing.lost_update(saga, op):
            raise Denied(reason)
