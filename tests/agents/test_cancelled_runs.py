"""A run of each real framework is cancelled at each step that the library awaits in it."""

import asyncio
from itertools import count

import pytest

from saga._drivers import Drivers
from tests.settling.cancelling import leases, rows
from tests.settling.world import until

from .frameworks import KINDS, call, load
from .frameworks.airline import Airline


def cancelling_at(point, steps, real):
    """`Drivers.arun`, but the loop's first task is cancelled as that step begins."""

    def counted(procedure):
        resume, answer = procedure.send, None
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                return stop.value
            if next(steps) == point:
                min(asyncio.all_tasks(), key=lambda task: int(task.get_name().partition("Task-")[2] or 2**62)).cancel()
            try:
                resume, answer = procedure.send, (yield step)
            except BaseException as error:
                resume, answer = procedure.throw, error

    return lambda drivers, procedure: real(drivers, counted(procedure))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancelled_run_is_all_or_nothing_and_keeps_no_lease(kind, tmp_path, monkeypatch):
    airline, real = Airline(load(kind)).open(tmp_path), Drivers.arun
    coordinator = airline.coordinator(lease=600)

    def settled():
        coordinator.recover()
        unsettled = rows(coordinator, "SELECT id FROM saga_sagas WHERE state NOT IN ('committed', 'aborted')")
        return not leases(coordinator) and not any(coordinator.receipt(id).operations for (id,) in unsettled)

    for point in count():
        monkeypatch.setattr(Drivers, "arun", cancelling_at(point, steps := count(), real))
        agent = airline.framework(airline.tools, coordinator, mode="async", conversation=f"chat {point}")
        before, whole = len(airline.ledger), [f"hold {point}A", f"cancel {point}"]
        try:
            agent.ask(call("hold", seat=f"{point}A"), call("cancel", booking=str(point)), "Done.")
        except asyncio.CancelledError:
            until(settled)
            assert airline.ledger[before:] in ([], [f"hold {point}A", f"release {point}A"], whole)
        else:
            assert next(steps) <= point, "the cancel was swallowed"
            break
    airline.close()
    assert point > 10
    assert airline.ledger[before:] == whole
