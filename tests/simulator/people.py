"""The people at the desk: an operator who can read the ledger, and a manager who is asked for approvals."""

from contextlib import suppress

from saga import InvalidCall, Rejected
from saga._admin import approvals, verdicts
from saga._rules.transitions import OPEN

_LONG = 1e6


def give_verdicts(world, sagas):
    desk, checks = world.desk, world.checks
    for leg in [leg for saga in sagas for leg in saga.flags]:
        record, outcome = world.service.ledger.get(leg.key), None
        if leg.state in OPEN:
            verdict, outcome = "resolve", record.outcome if record else Rejected("the service never got it")
            if record:
                record.heard = True
        elif record.fate if record else leg.op.uses:
            verdict = "waive"
            checks.waived |= {leg.op.key, leg.op.args["tag"]}
        else:
            verdict = "retry"
            checks.failed.pop(leg.key, None)
        world.tally[verdict] += 1
        world.stir("verdict on %s: %s", leg.key, verdict)
        if verdict == "retry" and leg.kind == "do" and leg.op.approval.needed and leg.failure == "denied":
            yield from _answer(world, leg.key, _LONG)
        else:
            yield from desk.drive(verdicts.judge(desk, leg.key, verdict, "operator", "", outcome))


def answer_approvals(world):
    for approval in (yield from world.desk.drive(approvals.wanted(world.desk))):
        again = approval.key in world.isolation.approved
        world.isolation.shown[approval.key] = {"needs": None, **approval.args}
        with suppress(InvalidCall):  # its saga has moved on
            yield from _answer(
                world, approval.key, _LONG if again else world.rng.choice((None, 0.1, 2.0, *[_LONG] * 4))
            )


def _answer(world, key, life):
    world.tally["approval" if life else "denial"] += 1
    world.stir("manager: %s is %s", key, f"approved for {life:g} s" if life else "denied")
    if life:
        world.isolation.approved[key] = world.clock.now + life
    return world.desk.drive(approvals.answer(world.desk, key, "manager", "", life))
