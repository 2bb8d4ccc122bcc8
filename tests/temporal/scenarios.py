"""What must hold on a fleet. Each scenario has subjects of its own, so that they can run side by side."""

import asyncio
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import CancelledError
from temporalio.exceptions import TimeoutError as WorkflowTimeout
from temporalio.worker import Replayer, Worker

from benchmarks.service import Script
from saga import Coordinator, Rejected, SagaError
from saga.temporal import SagaPlugin, WorkflowSaga, _wire, _workflows
from saga.temporal._serving import Serving

from . import shop
from .fleet import ROOT, events, failure_of, first_events, scenarios_in, until
from .flows import Flow

ORDER = {"charge": 1, "ship": 1, "pay_out": 1, "email": 1}
UNDONE = {"charge": 1, "ship": 1, "refund": 1, "recall": 1}


async def an_order_commits_and_its_history_replays(fleet):
    handle = await fleet.start("order", "o")
    id, text = await handle.result()
    assert await fleet.done("o") == ORDER
    assert (await fleet.entries("o"))[-1].args["text"] == "ch-o"
    assert text == str(fleet.coordinator.receipt(id))
    await _replay(await handle.fetch_history())
    await (guard := await _guard(fleet, handle)).result()
    await _replay(await guard.fetch_history())


async def _replay(history):
    await Replayer(workflows=[Flow], plugins=[SagaPlugin(codec=shop.CODEC)], debug_mode=True).replay_workflow(history)


async def _guard(fleet, handle):
    (started,) = await events(handle, "child_workflow_execution_started")
    guard = started.child_workflow_execution_started_event_attributes.workflow_execution
    return fleet.client.get_workflow_handle(guard.workflow_id)


async def calls_overlap_and_identical_ones_stay_two(fleet):
    assert await fleet.run("parallel", "p") == [["a", "b"], 3]
    assert await fleet.done("p") == {"ship": 2, "charge": 1}


async def values_cross_whole_or_are_refused_by_name(fleet):
    state, result, argument, wrong, context = await fleet.run("values", "v")
    assert state == "committed" and "128 KiB" in context
    assert "too large for Temporal" in result and "1 MiB" in argument and "charge was not sent: amount" in wrong


async def values_keep_their_form_and_operations_are_not_taken_for_them(fleet):
    zone, *errors = await fleet.run("stand_ins", "si")
    assert zone == "WEST" and all(".value" in error for error in errors)
    assert await fleet.done("si") == {"email": 1}


async def a_second_run_under_one_id_gets_the_recorded_outcomes(fleet):
    fleet.service.script({"d/charge": Script("declined", declines=True)})
    first = await fleet.run("declined", "d")
    assert first == ["the card was declined", "failed", first[2], "committed"]
    fleet.service.script({"d/charge": Script()})
    assert await fleet.run("declined", "d") == first
    for plan, error in (("other_plan", "Diverged"), ("shorter_plan", "Diverged"), ("other_scope", "Conflict")):
        assert (await fleet.failure(plan, "d")).type == error
    assert await fleet.done("d") == {"ship": 1}


async def an_unknown_outcome_is_joined_and_waits_for_a_verdict(fleet):
    fleet.service.script({"u/fax": Script(faults=["lost_reply"])})
    handle = await fleet.start("unresolved", "u")
    await fleet.waiting(handle)
    (flagged,) = fleet.coordinator.receipt("u").operations
    fleet.operator("resolve", flagged.key, "done", "--result", "ok")
    assert await handle.result() == [[[flagged.key, "unknown"]] * 2, "committed"]
    assert await fleet.done("u") == {"fax": 1}


async def a_workflow_is_not_retried_over_an_unknown_outcome(fleet):
    fleet.service.script({"nr/fax": Script(faults=["lost_reply"])})
    retries = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=2)
    assert (await failure_of(await fleet.start("faxes", "nr", retry_policy=retries))).type == "Unresolved"
    assert await fleet.done("nr") == {"fax": 1}


async def a_workflow_waits_for_an_approval_and_the_history_keeps_no_secret(fleet):
    handle = await fleet.start("needs_approval", "a")
    length = (await fleet.waiting(handle)).history_length
    assert (await fleet.waiting(handle, tries=5)).history_length == length and not await fleet.done("a")
    _approve(fleet, "a")
    assert await handle.result() == ["committed", "ok"]
    assert [entry.args["card"] for entry in await fleet.entries("a")] == [shop.CARD]
    history = await handle.fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"saga.call" in stored and shop.CARD.encode() not in stored
    await _replay(history)


def _approve(fleet, id, verdict="approve"):
    fleet.operator(verdict, fleet.coordinator.receipt(id).operations[-1].key)


async def a_wait_for_an_approval_ends_with_a_denial_or_a_cancellation(fleet):
    denied, cancelled = [await fleet.start("approves", subject) for subject in ("denied", "called-off")]
    await fleet.waiting(denied)
    _approve(fleet, "denied", "deny")
    await fleet.waiting(cancelled)
    await cancelled.cancel()
    assert (await failure_of(denied)).type == "Aborted"
    assert isinstance(await failure_of(cancelled), CancelledError)
    assert await fleet.done("denied") == await fleet.done("called-off") == {"ship": 1, "recall": 1}


async def a_block_that_is_given_up_ends_with_its_saga_settled(fleet):
    fleet.service.script({"too-late/post": Script(faults=["lost_reply"])})
    early, late = [await fleet.start("gives_up", subject) for subject in ("unapproved", "too-late")]
    for handle in (early, late):
        await fleet.waiting(handle)
        await handle.signal("proceed")
    assert await early.result() == ["aborted"] and not await fleet.done("unapproved")
    await first_events(late, "activity_task_completed", 4)  # the abort, which came too late
    fleet.operator("resolve", fleet.coordinator.receipt("too-late").operations[0].key, "done", "--result", "ok")
    assert await late.result() == ["committed"] and await fleet.done("too-late") == {"post": 1}


async def a_refused_release_is_undone_on_another_queue(fleet):
    fleet.service.script({"r/pay_out": Script("declined", declines=True)})
    (text,) = await fleet.run("refused_release", "r")
    assert "ship: undone" in text and "the card was declined" in text
    assert await fleet.done("r") == {"ship": 1, "recall": 1}


async def a_failure_aborts_before_the_workflow_ends(fleet):
    assert (await fleet.failure("fails", "f")).message == "out of stock"
    assert await fleet.done("f") == UNDONE
    assert (await fleet.failure("fails", "f")).type == "Aborted"


async def _waiting(fleet, subject, **options):
    handle = await fleet.start("waits", subject, **options)
    await fleet.receipt(subject, lambda receipt: len(receipt.operations) == 3)
    return handle


async def a_cancellation_aborts(fleet):
    handle = await _waiting(fleet, "c")
    await handle.cancel()
    assert isinstance(await failure_of(handle), CancelledError)
    assert await fleet.done("c") == UNDONE


async def an_operator_aborts_under_a_waiting_workflow(fleet):
    handle = await _waiting(fleet, "op")
    assert "Suspended, with no time limit." in await fleet.console("op")
    await fleet.console("op", "abort", by="ada")
    await fleet.settled("op")
    assert await fleet.done("op") == UNDONE
    await handle.signal("proceed")
    assert (await failure_of(handle)).type == "Aborted"


async def a_cancellation_stops_a_commit_that_is_waiting(fleet):
    handle = await fleet.start("commits_slowly", "cc")
    store = fleet.coordinator._runtime.store
    await until(lambda: (it := store.load("cc")) and any(event["e"] == "commit_requested" for event in it.events))
    await handle.cancel()
    receipt = await fleet.receipt("cc", lambda receipt: receipt.state == "aborting")
    assert receipt.reason == "its workflow was cancelled"
    fleet.coordinator.report(receipt.operations[0].key, Rejected("it was never picked up"))
    assert isinstance(await failure_of(handle), CancelledError)
    assert not await fleet.done("cc")


async def a_cancellation_during_a_call_undoes_that_call(fleet):
    handle = await fleet.start("waits", subject := "stall-ship-cancelled")
    await fleet.stalled(subject)
    await handle.cancel()
    await first_events(handle, "activity_task_cancel_requested")
    fleet.let_on(subject)
    assert isinstance(await failure_of(handle), CancelledError)
    assert await fleet.done(subject) == UNDONE


async def a_termination_aborts(fleet):
    await (await _waiting(fleet, "t")).terminate()
    assert (await fleet.settled("t")).reason == "its workflow ended before the block did"
    assert await fleet.done("t") == UNDONE


async def a_timeout_aborts(fleet):
    for seconds in (3, 6, 12, 24, 48, 96):  # until one lasts long enough to leave something to undo
        handle = await fleet.start("waits", subject := f"late-{seconds}", execution_timeout=timedelta(seconds=seconds))
        assert isinstance(await failure_of(handle), WorkflowTimeout)
        if (await fleet.done(subject))["ship"]:
            break
    assert (await fleet.settled(subject)).state == "aborted"
    assert await fleet.done(subject) == UNDONE


async def _reset(fleet, subject, *, inside):
    """Reset a workflow that waits in its block. Returns its new run, and the id of the saga that it had."""
    handle = await fleet.start("unnamed", subject)
    done = await first_events(handle, "activity_task_completed", 4)
    (first, *_) = await events(handle, "activity_task_scheduled")
    sealed = first.activity_task_scheduled_event_attributes.input.payloads[0].data
    id = _wire.unpack(shop.CODEC.decrypt(sealed.removeprefix(_wire.SEALED)))["id"]
    assert fleet.coordinator._runtime.store.load(id).due > time.time() + 10 * 365 * 86400
    after = done[0].event_id if inside else 0
    point = next(it for it in await events(handle, "workflow_task_completed") if it.event_id > after)
    return await fleet.reset(handle, point), id


async def a_reset_into_the_block_repeats_nothing(fleet):
    handle, id = await _reset(fleet, "w", inside=True)
    guard = await _guard(fleet, handle)
    looks = set()
    while len(looks) < 2:  # until it has looked for the new run, and let it be
        await asyncio.sleep(0.3)
        looks |= {it.attempt for it in (await guard.describe()).raw_description.pending_activities}
    await handle.signal("proceed")
    await handle.result()
    await guard.result()
    assert await events(guard, "workflow_execution_signaled")
    assert fleet.coordinator.receipt(id).state == "committed"
    assert await fleet.done("w") == {"charge": 1, "ship": 1, "email": 1}


async def a_termination_after_a_reset_aborts(fleet):
    handle, id = await _reset(fleet, "wt", inside=True)
    await handle.terminate()
    assert (await fleet.settled(id)).state == "aborted"
    assert await fleet.done("wt") == UNDONE


async def a_reset_to_before_the_block_aborts_the_old_saga(fleet):
    handle, id = await _reset(fleet, "wb", inside=False)
    await handle.signal("proceed")
    await handle.result()
    assert (await fleet.settled(id)).state == "aborted"
    assert await fleet.done("wb") == {"charge": 2, "ship": 2, "refund": 1, "recall": 1, "email": 1}


async def queues_without_workers_lose_no_abort(fleet):
    """A termination before the guard has ever run, and a deadline that passes while a routed queue is not served."""
    handle = await fleet.start("unserved", "early")
    await first_events(handle, "activity_task_scheduled")
    await handle.terminate()
    url, routes = f"sqlite:///{fleet.folder}/other.db", {"nobody": [shop.pay_out]}
    with (
        Coordinator(url, [shop.pay_out], routes=routes, codec=shop.CODEC, background=False) as other,
        mock.patch.object(_workflows, "_QUEUE_PATIENCE", timedelta(seconds=1)),
    ):
        async with other.saga("stranded") as s:
            await s.acall(shop.pay_out, "stranded")
            s.commit_later(1)
        async with Worker(fleet.client, task_queue="idle", plugins=[SagaPlugin(other)], debug_mode=True):
            for id in ("early", "stranded"):
                await until(lambda id=id: (found := other._runtime.store.load(id)) and found.state == "aborted")
        assert "deadline" in other.receipt("stranded").reason


@workflow.defn(sandboxed=False, failure_exception_types=[Exception])
class Unplugged:
    @workflow.run
    async def run(self) -> None:
        WorkflowSaga()


async def a_missing_plugin_is_named(fleet):
    async with Worker(fleet.client, task_queue="bare", workflows=[Unplugged], debug_mode=True):
        handle = await fleet.client.start_workflow(Unplugged.run, id="bare", task_queue="bare")
        assert "SagaPlugin" in (await failure_of(handle)).message


async def a_wrong_namespace_is_named(fleet):
    serving = Serving({"target_host": fleet.server.address, "namespace": "typo"}, print)
    with pytest.raises(SagaError, match=r"namespace typo.* refused the worker.*Check --namespace"):
        await serving._connect()


async def a_plan_that_is_not_whole_aborts(fleet):
    for plan, words in (("forgets", "never awaited"), ("continues", "before continue_as_new")):
        assert words in (await fleet.failure(plan, plan)).message
        assert await fleet.done(plan) == {"ship": 1, "recall": 1}


async def changed_code_is_not_given_the_outcome_of_another_effect(fleet):
    handle = await fleet.start("faxes", "edit")
    await handle.result()
    history = await handle.fetch_history()
    plan = history.events[0].workflow_execution_started_event_attributes.input.payloads[0]
    plan.data = b'"ships"'
    with pytest.raises(workflow.NondeterminismError, match=r"fax-.*ship-"):
        await _replay(history)


async def a_call_that_was_given_up_is_joined_by_its_repeat(fleet):
    handle = await fleet.start("impatient", subject := "stall-ship-impatient")
    await fleet.stalled(subject)
    await handle.signal("proceed")
    fleet.let_on(subject)
    assert await handle.result() == ["committed"]
    assert await fleet.done(subject) == {"ship": 1}


async def settlement_probes_on_timers_and_goes_from_queue_to_queue(fleet):
    fleet.service.script({"l/ship": Script(faults=["queued"], delay=2)})
    assert await fleet.run("later", "l") in (["open"], ["committing"])
    assert (await fleet.settled("l")).state == "committed"
    assert [entry.tool for entry in await fleet.entries("l")] == ["ship", "pay_out"]


async def a_long_settlement_sleeps_on_timers_and_continues_as_new(fleet):
    id = "long"

    def suspend():
        with fleet.coordinator.saga(id) as s:
            s.call(shop.pay_out, id)
            s.suspend(3600)
        return fleet.coordinator._runtime.store.load(id).uid

    uid = await asyncio.to_thread(suspend)
    start = _wire.pack({"uid": uid, "queue": None, "lease": 3, "turns": 1})
    first = await fleet.client.start_workflow(_wire.SETTLEMENT, start, id=f"saga-settlement/{uid}", task_queue="saga")
    first = fleet.client.get_workflow_handle(first.id, run_id=first.result_run_id)
    timers = await first_events(first, "timer_started")
    assert 3000 < timers[0].timer_started_event_attributes.start_to_fire_timeout.seconds <= 3600
    await asyncio.to_thread(fleet.coordinator.commit, id)
    await first.result()
    assert await events(first, "workflow_execution_continued_as_new")
    assert await fleet.done(id) == {"pay_out": 1}


async def the_example_runs(fleet):
    example = ROOT / "examples" / "temporal_order.py"
    output = await fleet.program(example, fleet.server.address, cwd=fleet.folder)
    assert "committed. It is complete" in output and "- charge: undone" in output and "charges: [900]" in output


async def a_result_that_does_not_fit_the_workflows_code_aborts_nothing(fleet):
    handle = await fleet.client.start_workflow("Behind", id="behind", task_queue="flows")
    failures = []
    while not any("cents" in it.failure.message for it in failures):
        await asyncio.sleep(0.5)
        failures = [it.workflow_task_failed_event_attributes for it in (await handle.fetch_history()).events]
    assert (fleet.coordinator.receipt("behind").state, await fleet.done("behind")) == ("open", {"ship": 1})
    await handle.terminate()


def _enqueue(fleet, subject, **options):
    with fleet.coordinator._runtime.store.engine.begin() as connection:
        fleet.coordinator.saga(subject, **options).enqueue(connection, shop.fulfil, subject)


async def our_own_workflow_starts_on_time_and_moves_between_queues(fleet):
    began = time.monotonic()
    _enqueue(fleet, "ours", not_before=3)
    await until(lambda: any(it.intention.startswith("ours/") for it in fleet.service.ledger()))
    assert time.monotonic() - began > 2.9
    assert (await fleet.coordinator.asettled("ours", 120)).state == "committed"
    assert await fleet.done("ours") == ORDER


CALM = scenarios_in(globals())


async def kills_and_a_restart(fleet):
    """Each worker is killed between an effect and its reply, and the server with them."""
    plans = {
        "stall-ship-plain": "plain",
        "stall-ship": "steps",
        "stall-email": "steps",
        "stall-charge": "order",
        "stall-recall": "fails",
    }
    handles = {subject: await fleet.start(plan, subject) for subject, plan in plans.items()}
    kept, gone = [await fleet.start("approves", subject) for subject in ("kept", "gone")]
    ours = [f"stall-{leg}-ours" for leg in ORDER]
    for subject in ours:
        _enqueue(fleet, subject)
    for subject in (*plans, *ours):
        await fleet.stalled(subject)
    for handle in (kept, gone):
        await fleet.waiting(handle)
    fleet.kill()
    await gone.terminate()  # its guard has no worker, so the approval comes first
    for subject in ("kept", "gone"):
        _approve(fleet, subject)
    assert not any(event["e"] == "commit_requested" for event in fleet.coordinator._runtime.store.load("gone").events)
    fleet.server.kill()
    with fleet.coordinator.saga("outage") as s:  # committed to the database while there is no Temporal to tell
        s.call(shop.pay_out, "outage")
        s.commit_later(3600)
    fleet.spawn("command")
    await asyncio.to_thread(fleet.server.start)
    fleet.spawn("embedded")
    await fleet.ready()

    await handles["stall-ship-plain"].result()
    assert await fleet.done("stall-ship-plain") == {"ship": 2}
    for subject in ("stall-ship", "stall-email"):
        (id,) = await handles[subject].result()
        assert await fleet.done(subject) == {"ship": 1, "email": 1}
        assert len(fleet.coordinator.receipt(id).operations) == 2

    await kept.result()
    assert (await fleet.settled("gone")).state == "aborted"
    assert [await fleet.done("kept"), await fleet.done("gone")] == [{"ship": 1, "wire": 1}, {"ship": 1, "recall": 1}]

    # All this time a saga was due and its queue had no worker: nobody else made its call, or kept signalling it.
    assert not await fleet.done("outage")
    assert 1 <= len(await events(fleet.settlement("outage"), "workflow_execution_signaled")) <= 6
    fleet.spawn("payments")
    assert (await fleet.settled("outage")).state == "committed"
    assert await fleet.done("outage") == {"pay_out": 1}
    await handles["stall-charge"].result()
    assert await fleet.done("stall-charge") == ORDER
    assert (await failure_of(handles["stall-recall"])).message == "out of stock"
    assert await fleet.done("stall-recall") == UNDONE
    for subject in ours:
        assert ((await fleet.settled(subject)).state, await fleet.done(subject)) == ("committed", ORDER)


async def the_credential_stayed_on_its_worker(fleet):
    ledger = fleet.service.ledger()
    routed = {entry.args["pid"] for entry in ledger if entry.tool in ("charge", "refund", "pay_out")}
    others = {entry.args["pid"] for entry in ledger if entry.tool in ("ship", "recall", "email", "fax")}
    assert routed == fleet.payers and len(others) > 1 and others.isdisjoint(routed)


async def a_worker_that_is_stopped_finishes_its_call(fleet):
    subject, (process, log) = "stall-pay_out", fleet.workers["payments"]
    with fleet.coordinator.saga(subject) as s:
        s.call(shop.pay_out, subject)
        s.commit_later(3600)
    await fleet.stalled(subject)
    process.send_signal(signal.SIGTERM)
    await until(lambda: "draining" in log.read_text())
    fleet.let_on(subject)
    assert await asyncio.to_thread(process.wait) == 0, log.read_text()
    assert fleet.coordinator.receipt(subject).state == "committed"


IN_TURN = [kills_and_a_restart, the_credential_stayed_on_its_worker, a_worker_that_is_stopped_finishes_its_call]
