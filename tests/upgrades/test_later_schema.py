"""A process that is running when a later release migrates the journal stops, and says why."""

import asyncio
import subprocess
import sys
import time

import pytest

from saga import StoreError
from tests.settling.world import recovered, until

REFUSAL = r"schema is version 9999, and this release .* Upgrade staged-saga"


@pytest.mark.parametrize("change", [None, "ALTER TABLE saga_sagas RENAME COLUMN epoch TO token"])
def test_it_sends_nothing_and_changes_nothing(shop, later, change):
    coordinator, key = shop.coordinator, shop.unapproved("waiting")
    shop.committed("old")
    later.migrate()
    if change:
        later.sql(change)
    before, sent = later.rows(), shop.world.requests

    def begin():
        with coordinator.saga():
            shop.charge()

    async def abegin():
        async with coordinator.saga("named"):
            shop.charge()

    for action in (
        begin,
        lambda: asyncio.run(abegin()),
        coordinator.recover,
        coordinator.approvals,
        lambda: coordinator.receipt("old"),
        lambda: coordinator.abort("waiting"),
        lambda: coordinator.approve(key, by="operator"),
        lambda: coordinator.prune(0),
        lambda: coordinator.erase("old", by="operator"),
    ):
        with pytest.raises(StoreError, match=REFUSAL) as caught:
            action()
        assert not caught.value.transient
    assert (later.rows(), shop.world.requests) == (before, sent)


def test_it_enqueues_nothing(shop, later):
    shop.committed()
    later.migrate()
    before = later.rows()
    with later.engine.begin() as db, pytest.raises(StoreError, match=REFUSAL):
        shop.coordinator.enqueue(db, shop.email)
    assert later.rows() == before


def test_the_reply_to_a_call_in_flight_is_kept(make, world, later):
    tools = wire, _ = world.tool("wire", undo=True), world.tool("charge", undo=True)
    world.after["wire"] = lambda call: later.migrate()
    coordinator = make(tools, lease=0.5)
    with pytest.raises(StoreError, match=REFUSAL), coordinator.saga("s", resume_within=0.01):
        wire()
        tools[1]()
    coordinator.close()
    later.sql("UPDATE saga_version SET version_num = '0002'")
    assert not recovered(make(tools), "s", "aborted").needs_attention
    assert world.requests == ["wire", "undo wire"]


def test_a_schema_that_went_back_is_not_written_to(shop, later):
    shop.committed()
    later.sql("UPDATE saga_version SET version_num = '0001'")
    with pytest.raises(StoreError, match=r"gone back .* Run `saga migrate`"):
        shop.committed("next")
    assert shop.sent("next") == []


def test_the_console_says_why_it_shows_nothing(shop, console, later):
    shop.committed("order-1")
    assert "order-1" in console.get("/sagas").text
    later.migrate()
    assert "Upgrade staged-saga" in console.get("/sagas").text


def test_an_idle_background_worker_stops_and_logs_it_once(shop, make, later, caplog):
    shop.committed()
    make(background=True, lease=0.1)
    later.migrate()
    until(lambda: "the worker has stopped" in caplog.text)
    time.sleep(0.2)
    assert caplog.text.count("version 9999") == 1


def test_the_worker_command_exits(shop, later, url, tmp_path):
    shop.committed()
    (tmp_path / "app.py").write_text(f"import saga\nit = saga.Coordinator({url!r})\n")
    line = [sys.executable, "-m", "saga", "worker", "app:it"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as worker:
        try:
            assert "is ready" in worker.stderr.readline()
            later.migrate()
            assert worker.wait(30) == 1
        finally:
            worker.kill()
        assert "Upgrade staged-saga" in worker.stderr.read()
