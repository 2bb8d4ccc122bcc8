"""A transaction that holds one saga's row, or its id, holds up no other saga."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import StoreError
from saga.stores import writer
from saga.stores.fenced_write import HELD_UP
from saga.stores.journal import Journal
from tests.settling.world import until
from tests.stores.servers import on_postgres

from .shop import run


def held_up(coordinator):
    return sorted(journal.id for journal in list(coordinator._runtime.writer._held_up))


@on_postgres
@pytest.mark.parametrize("async_caller", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_an_open_enqueue_holds_up_its_id_and_nothing_else(make, shop, end, async_caller):
    add = shop.tool()
    coordinator = make(shop.effects)
    with ThreadPoolExecutor(3) as pool, shop.engine.connect() as connection:
        for id in "xy":
            coordinator.saga(id).enqueue(connection, add, id)
        jobs = [pool.submit(run, coordinator.saga(id), [(add, id)], async_caller) for id in "xy"]
        until(lambda: held_up(coordinator) == ["x", "y"])
        assert pool.submit(run, coordinator.saga("other"), [(add, "other")]).result(30).state == "committed"
        assert (shop.entries, [job.done() for job in jobs]) == (["other"], [False, False])
        getattr(connection, end)()
        for job in jobs:
            assert job.exception(30) is None or end == "commit"
    coordinator.recover()
    assert (shop.entries, held_up(coordinator)) == (["other", "x", "y"], [])


@on_postgres
def test_a_token_that_is_being_committed_holds_up_no_other_saga(make, shop):
    add = shop.tool(undo=True)
    coordinator = make(shop.effects)
    coordinator.recover()
    shop.sql(
        "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " PERFORM pg_advisory_xact_lock(7) FROM saga_sagas WHERE uid = NEW.uid AND id = 'slow'; RETURN NULL; END $$",
        "CREATE TRIGGER wait AFTER INSERT ON saga_inbox FOR EACH ROW EXECUTE FUNCTION wait()",
    )
    with ThreadPoolExecutor(2) as pool:
        with shop.engine.begin() as holder:
            holder.exec_driver_sql("SELECT pg_advisory_xact_lock(7)")
            slow = pool.submit(run, coordinator.saga("slow"), [(add, "slow")])
            until(lambda: shop.sessions("wait_event = 'advisory'"))
            (execution,) = coordinator._runtime.live.values()
            execution.record({"e": "doubted"})  # for the heartbeat to write, as it would a renewal
            until(lambda: held_up(coordinator) == ["slow"])
            assert pool.submit(run, coordinator.saga("other"), [(add, "other")]).result(30).state == "committed"
        assert slow.result().state == "committed"
    assert shop.entries == ["other", "slow"]


@on_postgres
def test_a_batch_is_one_statement_and_loses_only_the_write_that_is_held_up(make, shop, monkeypatch):
    add = shop.tool()
    coordinator = make(shop.effects)
    store, sizes = coordinator._runtime.store, []
    real = store._write
    monkeypatch.setattr(store, "_write", lambda writes: sizes.append(len(writes)) or real(writes))

    def first_writes(ids):
        return store.write([Journal(id, f"uid-{id}", 600).seal(store.now()) for id in ids])

    with shop.engine.connect() as connection:
        coordinator.saga("c").enqueue(connection, add, "c")
        assert (first_writes("vwxyz"), sizes) == ({f"uid-{id}": 0 for id in "vwxyz"}, [5])
        assert first_writes("abcde") == {f"uid-{id}": HELD_UP if id == "c" else 0 for id in "abcde"}


@on_postgres
def test_the_wait_for_an_id_ends_with_an_error_that_says_why(make, shop, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE", 0.2)
    add = shop.tool()
    coordinator = make(shop.effects, lease=0.3)
    with shop.engine.connect() as connection:
        coordinator.saga("x").enqueue(connection, add, "enqueued")
        with pytest.raises(StoreError, match="enqueued the id"):
            run(coordinator.saga("x"), [(add, "direct")])
    assert shop.runs == []


def test_the_journal_is_written_when_no_thread_can_be_started(make, monkeypatch):
    store = make()._runtime.store
    store.prepare()
    journal = Journal("a", "uid-a", 600)
    journal.append({"e": "begun"})

    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            writer.Writer(store).submit(journal, written := asyncio.get_running_loop().create_future())
            await asyncio.wait_for(written, 30)

    asyncio.run(main())
    assert journal.durable == 1
