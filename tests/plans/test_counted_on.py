"""A saga does not commit without a write that its caller was given reason to count on."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest

from saga import Aborted, Busy, Coordinator, Diverged, SagaError, Unresolved
from saga._engine.core.execution import Execution
from saga._engine.core.locks import Locks
from saga.checks import confine
from tests.settling.world import on_sqlite, until

from .bank import beside

pytestmark = on_sqlite


def flight_of(world):
    return world.tool("flight", undo=True)


def fly(s, flight):
    with s.branch("air") as air:
        flight()
    return air


def killed_in_a_replay(url, world, inside):
    flight = flight_of(world)
    with Coordinator(url, [flight], lease=1, background=False).saga("trip") as s:
        with s.branch("air"):
            flight()
            if inside:
                os.kill(os.getpid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(params=["suspended", "killed in the branch", "killed after it"])
def retraced(request, make, url, world, children):
    """A saga whose second run went through a branch that its first had discarded, and stopped there."""
    flight = flight_of(world)
    coordinator = make([flight])
    with coordinator.saga("trip", resume_within=600) as s:
        fly(s, flight).discard()
        s.suspend(600)
    if request.param == "suspended":
        with coordinator.saga("trip") as s:
            fly(s, flight)
            s.suspend(600)
    else:
        assert children.run(killed_in_a_replay, url, world, request.param.endswith("branch")) == -signal.SIGKILL
    return coordinator


def test_a_resume_does_not_commit_without_a_loser_that_was_replayed(retraced, world):
    with pytest.raises(Diverged, match="discarding the branch 'air' again"), retraced.resume("trip"):
        pass
    assert (retraced.receipt("trip").state, world.ledger) == ("open", ["flight", "undo flight"])
    with retraced.resume("trip") as s:  # its caller has been told
        pass
    assert s.receipt.state == "committed"


def test_nor_does_a_commit_by_id(retraced):
    receipt = retraced.commit("trip")
    assert receipt.state == "aborted" and "without discarding it again" in receipt.reason


def test_a_resume_that_discards_it_again_commits(retraced, world):
    with retraced.resume("trip") as s:
        s.branch("air").discard()
    assert (s.receipt.state, world.ledger) == ("committed", ["flight", "undo flight"])


def test_a_branch_that_is_cancelled_as_it_is_kept_is_backed_out(make, world, monkeypatch):
    flight, flush = flight_of(world), Execution.flush

    def cancelled(execution):
        monkeypatch.undo()
        yield from flush(execution)
        raise asyncio.CancelledError

    with make([flight]).saga() as s, pytest.raises(asyncio.CancelledError), s.branch("air"):
        flight()
        monkeypatch.setattr(Execution, "flush", cancelled)
    assert (s.receipt.state, world.ledger) == ("committed", ["flight", "undo flight"])


@pytest.mark.parametrize("stageable", [False, True])
@pytest.mark.parametrize("again", [False, True])
def test_a_call_that_joined_one_which_was_then_refused_stops_the_commit(make, world, monkeypatch, stageable, again):
    pay = world.tool("pay", undo=True, key="pay:{data}", writes="{data}", stageable=stageable, wait=0.05)
    coordinator, joined = make([pay]), []
    with coordinator.saga("holder", touches=["x"]) as holder:
        holder.suspend(600)
    real = Locks.acquire

    def acquire(locks, op, wait):
        """While the first call queues, a second joins it and goes on."""
        monkeypatch.undo()
        joined.append(beside(s.call, pay, "x").exception(60))
        return real(locks, op, wait)

    with suppress(Aborted), coordinator.saga("s") as s:
        monkeypatch.setattr(Locks, "acquire", acquire)
        with pytest.raises(Busy):
            pay("x")
        coordinator.abort("holder")
        pay("x" if again else "y")
    assert [type(error) for error in joined] == [type(None) if stageable else Unresolved]
    assert s.receipt.state == ("committed" if again else "aborted")
    assert [row["data"] for row in world.rows("landed") if row["name"] == "pay"] == (
        ["x"] if again else [] if stageable else ["y"]
    )


def test_a_call_that_joined_a_staged_one_is_in_the_journal_when_it_returns(make, world, monkeypatch):
    add = world.tool("add", undo=True, idempotent=True, writes="x", key="the add")
    mail = world.tool("mail", open_world=True, writes="x")
    other, coordinator = make(world.effects), make(world.effects, lease=0.5)
    with other.saga("owner") as s:
        mail()
        add()
        s.suspend(600)
    monkeypatch.setattr(Execution, "tick", lambda *_: False)  # it dies before its next heartbeat
    with suppress(SagaError), coordinator.saga("joiner") as s:
        assert add().state == "staged"
        s._session.execution.abandon()
    monkeypatch.undo()
    other.abort("owner")
    until(lambda: coordinator.recover())
    assert (coordinator.commit("joiner").state, world.ledger) == ("aborted", [])


def test_a_labelled_read_still_confines_after_a_crash(make, world, monkeypatch):
    salary = world.tool("salary", read_only=True, labels="secret")
    mail = world.tool("mail", open_world=True)
    coordinator = make(world.effects, lease=0.5, checks=[confine("secret")])
    monkeypatch.setattr(Execution, "tick", lambda *_: False)  # it dies before its next heartbeat
    with suppress(SagaError), coordinator.saga("s") as s:
        salary()
        s._session.execution.abandon()
    monkeypatch.undo()
    with pytest.raises(SagaError, match="secret"), coordinator.resume("s"):
        mail()
    assert "mail" not in world.ledger


def test_the_label_of_a_staged_call_that_joined_a_finished_one_confines_after_a_suspension(make, world):
    salary = world.tool("salary", labels="secret", key="the salary")
    mail = world.tool("mail", open_world=True)
    coordinator = make(world.effects, checks=[confine("secret")])
    with coordinator.saga("owner"):
        salary()
    with coordinator.saga("s") as s:
        assert salary().state == "confirmed"
        s.suspend(600)
    with pytest.raises(SagaError, match="secret"), coordinator.resume("s"):
        mail()
    assert world.ledger == ["salary"]
