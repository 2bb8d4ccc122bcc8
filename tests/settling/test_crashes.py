"""Real SIGKILL and SIGSTOP, on both stores, judged by a ledger that outlives the process."""

import os
import signal
import sqlite3
from contextlib import closing, suppress

import pytest
from sqlalchemy import make_url

from saga import Aborted, Coordinator, Pending, Rejected, Unsettled

from .children import exit_code
from .world import Dropped, raises, recovered, states, until

LEASE = 1
MEANS = {"key": {"idempotent": True}, "probe": {"probe": True}, "neither": {}}
COMMITTED = ["charge", "hotel", "wire", "confirm hotel", "mail"]
ABORTED = ["charge", "hotel", "undo hotel", "undo charge"]
SIDES = ("before", "after")


def trip(world, means):
    terms = MEANS[means]
    return [
        world.tool("charge", undo=terms or True, **terms),
        world.tool("hotel", undo=terms or True, confirm=terms or True, **terms),
        world.tool("wire", **terms),
        world.tool("mail", open_world=True, **terms),
    ]


def die(call):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_at(url, world, means, side, request, resume_within=0):
    getattr(world, side)[request] = die
    tools = trip(world, means)
    with Coordinator(url, tools, lease=LEASE, background=False).saga(f"{side} {request}", resume_within=resume_within):
        for tool in tools:
            tool()
        if request.startswith("undo"):
            raise Dropped


def kill_everywhere(children, url, world, means):
    points = [(side, request) for request in dict.fromkeys(COMMITTED + ABORTED) for side in SIDES]
    for point in points:
        assert children.run(killed_at, url, world, means, *point) == -signal.SIGKILL
    return points


@pytest.mark.parametrize("means", ["key", "probe"])
def test_killed_at_every_request_a_saga_ends_all_or_nothing(make, url, world, children, means):
    points = kill_everywhere(children, url, world, means)
    coordinator = make(trip(world, means))
    for side, request in points:
        id, commits = f"{side} {request}", request in COMMITTED[2:]
        receipt = recovered(coordinator, id, "committed" if commits else "aborted")
        # With a key alone, the only way to learn an outcome is to send the request again.
        landed = side == "after" or means == "key"
        expected = {
            "charge": ["charge", "undo charge"] if landed else [],
            "hotel": ABORTED if landed else ["charge", "undo charge"],
        }.get(request, COMMITTED if commits else ABORTED)
        assert (id, world.of(id)) == (id, expected)
        assert (receipt.needs_attention, receipt.residue) == (False, [])


def test_without_a_key_or_a_probe_a_killed_request_is_flagged_and_nothing_more_is_sent(make, url, world, children):
    points = kill_everywhere(children, url, world, "neither")
    sent = world.requests
    coordinator = make(trip(world, "neither"))
    for side, request in points:
        receipt = recovered(coordinator, f"{side} {request}", "flagged")
        assert receipt.state == ("committing" if request in COMMITTED[2:] else "aborting")
    assert world.requests == sent


@pytest.mark.parametrize("means", ["key", "probe"])
def test_run_from_the_top_after_a_kill_the_charge_lands_once(make, url, world, children, means):
    points = [("after", "charge"), ("before", "hotel"), ("after", "wire")]
    for point in points:
        assert children.run(killed_at, url, world, means, *point, 600) == -signal.SIGKILL
    tools = trip(world, means)
    coordinator = make(tools)
    for id in map(" ".join, points):
        with coordinator.saga(id):
            for tool in tools:
                tool()
        assert world.of(id) == COMMITTED


def recovering(url, world, request):
    world.after[request] = die
    coordinator = Coordinator(url, trip(world, "probe"), lease=LEASE, background=False)
    recovered(coordinator, "after hotel", "aborted")


def test_a_worker_that_is_killed_in_its_turn_repeats_no_undo(make, url, world, children):
    assert children.run(killed_at, url, world, "probe", "after", "hotel") == -signal.SIGKILL
    assert children.run(recovering, url, world, "undo hotel") == -signal.SIGKILL
    coordinator = make(trip(world, "probe"), background=True, lease=LEASE)
    until(lambda: coordinator.receipt("after hotel").state == "aborted")
    assert world.requests == ABORTED


def queued(url, world):
    job = world.tool("job", undo=True, probe=True)
    world.before = {"job": lambda call: Pending("ticket"), "probe job": die}
    coordinator = Coordinator(url, [job], lease=LEASE, background=False)
    with coordinator.saga("s", resume_within=600):
        job()


def test_a_queued_job_that_is_dropped_during_a_restart_is_never_sent_again(make, url, world, children):
    assert children.run(queued, url, world) == -signal.SIGKILL
    world.tool("job", undo=True, probe=True)
    coordinator = make(world.effects)
    assert states(coordinator.receipt("s")) == {"job": "pending"}
    assert states(recovered(coordinator, "s", "flagged")) == {"job": "unknown"}

    world.before["probe job"] = lambda call: raises(Rejected(f"{call.handle} was dropped"))(call)
    (entry,) = until(lambda: (receipt := coordinator.abort("s")).state == "aborted" and receipt).operations
    assert (entry.state, entry.reason, world.requests) == ("failed", "ticket was dropped", ["job"])


def stale_owner(url, world, means, side, request, drops):
    def wait_here(call=None):
        world.note("waiting", request)
        until(lambda: world.rows("go on"))

    getattr(world, side)[request] = wait_here
    tools = trip(world, means)
    with Coordinator(url, tools, lease=LEASE, background=False) as coordinator:
        try:
            with coordinator.saga("s", resume_within=0):
                for tool in tools:
                    tool()
                    if request == f"between calls, past {tool.name}":
                        wait_here()
                if drops:
                    raise Dropped
        except (Aborted, Unsettled, Dropped) as error:
            world.note("told", type(error).__name__)
        else:
            world.note("told", "committed")


def freeze(process, url, world):
    """Stop the process where it waits. On SQLite, not in mid-heartbeat, where it would keep the file's write lock."""
    until(lambda: world.rows("waiting"))

    def stopped():
        os.kill(process.pid, signal.SIGSTOP)
        if not url.startswith("sqlite"):
            return True
        with closing(sqlite3.connect(make_url(url).database, timeout=0.1)) as file, suppress(sqlite3.OperationalError):
            return bool(file.execute("BEGIN IMMEDIATE"))
        os.kill(process.pid, signal.SIGCONT)

    until(stopped)


def thaw(process, world):
    world.note("go on", "")
    os.kill(process.pid, signal.SIGCONT)
    assert exit_code(process) == 0
    return world.of(None, "told")


@pytest.mark.parametrize(
    ("request_", "drops", "state", "told", "requests"),
    [
        ("between calls, past charge", False, "aborted", "Aborted", ["charge", "undo charge"]),
        ("between calls, past mail", False, "aborted", "Aborted", ABORTED),
        ("undo hotel", True, "aborted", "Dropped", ABORTED),
        ("wire", False, "committed", "committed", COMMITTED),
    ],
    ids=["calls", "commits", "aborts-too", "releases"],
)
def test_an_owner_that_wakes_after_a_takeover_sends_nothing(
    make, url, world, children, request_, drops, state, told, requests
):
    owner = children.start(stale_owner, url, world, "probe", "after", request_, drops)
    freeze(owner, url, world)
    coordinator = make(trip(world, "probe"))
    recovered(coordinator, "s", state)
    assert thaw(owner, world) == [told]
    assert not recovered(coordinator, "s", state).needs_attention
    assert world.requests == requests


def test_a_stale_owners_late_success_is_kept_and_undone(make, url, world, children):
    owner = children.start(stale_owner, url, world, "probe", "before", "charge", False)
    freeze(owner, url, world)
    coordinator = make(trip(world, "probe"))
    assert states(recovered(coordinator, "s", "aborted")) == {"charge": "failed"}
    assert thaw(owner, world) != ["committed"]
    assert states(recovered(coordinator, "s", "aborted")) == {"charge": "compensated"}
    assert world.requests == world.ledger == ["charge", "undo charge"]
