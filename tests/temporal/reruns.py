"""Temporal's own retries and resets of workflows whose sagas have no id. These scenarios run beside the others."""

import asyncio
from collections import Counter
from datetime import timedelta

from temporalio.common import RetryPolicy
from temporalio.worker import Replayer

from benchmarks.service import Script
from saga.temporal import SagaPlugin

from . import shop
from .fleet import events, failure_of, scenarios_in
from .rerun_flows import Rerun


def is_upgraded(patch):
    """Without the patches, a workflow names its sagas as release 0.1.0 did."""
    return not (patch.workflow_info.workflow_id == "rerun-upgraded" and patch.workflow_info.attempt == 1)


async def _start(fleet, plan, subject):
    retries = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=3)
    options = {"id": f"rerun-{subject}", "task_queue": "flows", "retry_policy": retries}
    return await fleet.client.start_workflow("Rerun", args=[plan, subject], **options)


async def _retried(handle):
    while (await handle.describe()).run_id == handle.first_execution_run_id:
        await asyncio.sleep(0.3)


async def _done(fleet, subject):
    return Counter(entry.intention.removeprefix(f"{subject}/") for entry in await fleet.entries(subject))


async def _refusal(fleet, plan, subject):
    failure = await failure_of(await _start(fleet, plan, subject))
    assert failure.non_retryable
    return failure


async def a_retry_repeats_what_aborted_and_not_what_committed(fleet):
    handle = await _start(fleet, "loop", "loop")
    ids = await handle.result()
    assert await fleet.done("loop") == {"ship": 4, "recall": 1, "email": 3}
    assert [it.args["text"] for it in await fleet.entries("loop") if it.tool == "email"] == ids
    replayer = Replayer(workflows=[Rerun], plugins=[SagaPlugin(codec=shop.CODEC)], debug_mode=True)
    await replayer.replay_workflow(await handle.fetch_history())


async def blocks_find_their_sagas_in_any_order(fleet):
    await (await _start(fleet, "gathered", "order")).result()
    done = Counter(it.intention for it in await fleet.entries("order"))
    assert done == {"order/a/ship": 2, "order/a/recall": 1, "order/b/ship": 1, "order/c/ship": 1}


async def blocks_that_open_alike_are_told_apart(fleet):
    await (await _start(fleet, "alike", "alike")).result()
    done = Counter(it.intention for it in await fleet.entries("alike"))
    assert done == {"alike/a/ship": 2, "alike/a/recall": 1, "alike/b/ship": 1}


async def blocks_that_open_with_the_same_write_are_told_apart(fleet):
    assert await (await _start(fleet, "batch", "batch")).result() == [True] * 3
    assert await _done(fleet, "batch") == {"ship": 4, "recall": 1, "a/email": 1, "b/email": 1, "c/email": 1}


async def a_block_that_has_used_another_sagas_result_is_refused(fleet):
    failure = await _refusal(fleet, "batch_that_looks", "looks")
    assert failure.type == "Diverged" and "an id that names its work" in failure.message
    assert await _done(fleet, "looks") == {"ship": 2, "recall": 1, "b/email": 1}


async def a_block_that_aborted_leaves_a_saga_to_the_block_beside_it(fleet):
    await (await _start(fleet, "cut_short", "short")).result()
    assert await _done(fleet, "short") == {"ship": 3, "recall": 1, "a/email": 1, "b/email": 1}


async def a_report_of_the_failure_does_not_stop_the_retry_but_a_fallback_does(fleet):
    await (await _start(fleet, "apologises", "sorry")).result()
    assert await _done(fleet, "sorry") == {"sorry/ship": 1, "thanks/ship": 1}
    assert (await _refusal(fleet, "falls_back", "fallback")).type == "Diverged"
    assert await _done(fleet, "fallback") == {"by-sea/ship": 1}


async def retries_end_at_a_saga_id_that_has_aborted(fleet):
    failure = await _refusal(fleet, "named", "named")
    assert failure.type == "Aborted" and "use a new id" in failure.message
    assert await fleet.done("named") == {"ship": 1, "recall": 1}


async def a_retry_with_other_arguments_is_refused(fleet):
    failure = await failure_of(await _start(fleet, "random", "random"))
    assert (failure.type, failure.non_retryable) == ("Diverged", True) and "uuid4" in failure.message
    assert await fleet.done("random") == {"ship": 1}


async def a_retry_does_not_repeat_what_an_abort_left(fleet):
    failure = await failure_of(await _start(fleet, "residue", "residue"))
    assert failure.non_retryable and "could not take back: fax" in failure.message and "new id" not in failure.message
    assert await fleet.done("residue") == {"fax": 1}


async def a_retry_waits_until_the_abort_is_over(fleet):
    fleet.service.script({"doubt/fax": Script(faults=["lost_request"])})
    handle = await _start(fleet, "in_doubt", "doubt")
    await _retried(handle)
    await fleet.waiting(handle, "saga.earlier", tries=3)
    (earlier,) = fleet.coordinator._runtime.store.starting_with("rerun-doubt/", 9)
    assert not await fleet.done("doubt")
    fleet.coordinator.resolve(fleet.coordinator.receipt(earlier.id).operations[0].key, shop.Absent(), by="ada")
    await handle.result()
    assert await fleet.done("doubt") == {"fax": 1}


async def a_reset_repeats_nothing_but_continuing_and_starting_again_are_new_work(fleet):
    handle = await _start(fleet, "continues", "chain")
    await handle.result()
    assert await fleet.done("chain") == {"ship": 2}
    handle = await _start(fleet, "once", "chain")
    ids = await handle.result()
    (first, *_) = await events(handle, "workflow_task_completed")
    assert await (await fleet.reset(handle, first)).result() == ids
    assert await fleet.done("chain") == {"ship": 3}


async def a_child_that_a_retry_starts_again_reaches_its_saga(fleet):
    await (await _start(fleet, "parent", "family")).result()
    assert await fleet.done("family") == {"ship": 2}


async def a_child_reaches_the_saga_of_its_second_start(fleet):
    await (await _start(fleet, "restarts", "twice")).result()
    assert await fleet.done("twice") == {"ship": 2, "recall": 1}


async def a_child_that_continues_as_new_reaches_its_sagas(fleet):
    await (await _start(fleet, "pages", "pages")).result()
    assert await _done(fleet, "pages") == {"0/ship": 1, "1/ship": 1, "2/ship": 1}


async def children_with_no_id_are_known_by_their_arguments(fleet):
    await (await _start(fleet, "fans_out", "fan")).result()
    assert await _done(fleet, "fan") == {"a/ship": 2, "b/ship": 1, "c/ship": 1}
    assert (await _refusal(fleet, "random_child", "stray")).type == "Diverged"
    assert await fleet.done("stray") == {"ship": 1}


async def a_retry_knows_an_update_by_its_id_and_takes_a_signal_for_new_work(fleet):
    handle = await _start(fleet, "handles", "handlers")
    first = await handle.execute_update("order", "update", id="1")
    await handle.signal("parcel", "signal")
    await _retried(handle)
    assert await handle.execute_update("order", "update", id="2") != first
    assert await handle.execute_update("order", "update", id="1") == first
    await handle.signal("parcel", "signal")
    await handle.result()
    assert await fleet.done("update") == await fleet.done("signal") == {"ship": 2}


async def a_retry_reaches_a_saga_that_the_release_named(fleet):
    (id,) = await (await _start(fleet, "once", "upgraded")).result()
    assert len(id.removeprefix("rerun-upgraded/")) == 16
    assert await fleet.done("upgraded") == {"ship": 1}


CALM = scenarios_in(globals())
