"""Workflows that a release began must replay on today's code, or a worker that is upgraded cannot go on with them."""

import asyncio
import gzip
import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from saga.temporal import SagaPlugin

from . import DATA, RELEASE, shop
from .flows import Order


@pytest.mark.parametrize(("journal", "count"), [("plain", 9), ("encrypted", 3)])
def test_the_pinned_histories_replay(journal, count):
    paths = sorted((DATA / RELEASE / "temporal").glob(f"{journal}-*.json.gz"))
    assert len(paths) == count

    async def histories():
        for path in paths:
            pinned = json.loads(gzip.decompress(path.read_bytes()))
            yield WorkflowHistory.from_json(pinned["id"], pinned["history"])

    async def replay():
        plugin = SagaPlugin(codec=shop.CODEC if journal == "encrypted" else None)
        replayer = Replayer(workflows=[Order], plugins=[plugin], debug_mode=True)
        return await replayer.replay_workflows(histories(), raise_on_replay_failure=False)

    assert asyncio.run(replay()).replay_failures == {}
