"""What every store must do, on SQLite and on PostgreSQL."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect, select, text

from saga import Coordinator, StoreError
from saga.stores.connect import open_store
from saga.stores.fenced_write import Write
from saga.stores.guards import drop_views
from saga.stores.journal import Journal
from saga.stores.migrate import GUARD, repair
from saga.stores.schema import STATUS_VIEW, VERSION, VERSION_TABLE, metadata
from saga.stores.writer import Writer, retry_transient, write_all
from tests.settling.children import CONTEXT, Children, exit_code


@pytest.fixture
def connect(url):
    with ExitStack() as stack:

        def factory(**options):
            store = open_store(url, **options)
            stack.callback(store.close)
            return store

        yield factory


@pytest.fixture
def store(connect):
    store = connect()
    store.prepare()
    return store


def write(store, id="a", *, seq=1, events=({"e": "one"},), due_in=600, **fields):
    now = store.now()
    row = Write(id, f"uid-{id}", 1, "open", False, True, None, None, 0, now, 1, seq, events and json.dumps(events))
    return row._replace(due=None if due_in is None else now + due_in, **fields)


def at_once(work, stores):
    start = threading.Barrier(len(stores), timeout=30)

    def run(store):
        store.prepare()
        start.wait()
        return retry_transient(lambda: work(store))

    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(run, stores))


def due(store, names=(), limit=100):
    return [stored.id for stored in store.claim_due(store.now(), 600, limit, names)]


def test_history_comes_back_in_order_and_a_repeated_write_adds_nothing(store, connect):
    awkward = {"text": "nul \x00, lone \ud800, '\"\\ %s $1 ☃", "big": 2**70, "small": 5e-324}
    events = [{"n": n, **awkward} for n in range(12)]
    for seq, event in enumerate(events, 1):
        row = write(store, "it's; %s ☃", seq=seq, events=[event], uid="u")
        assert store.write([row]) == store.write([row]) == {"u": 0}
    stored = connect().load("it's; %s ☃")
    assert (stored.events, stored.seq) == (events, 12)
    assert store.load("u", by="uid") == stored
    assert store.load("IT'S; %s ☃") is None


def test_an_id_has_one_saga_and_the_loser_does_not_fail_its_batch(store):
    store.write([write(store)])
    assert store.write([write(store, uid="rival", events=[{"e": "rival"}]), write(store, "b")]) == {"uid-b": 0}
    assert store.load("a").events == [{"e": "one"}]
    assert store.load("rival", by="uid") is None


def test_a_lease_excludes_others_until_it_lapses_and_then_fences_its_owner(store):
    store.write([write(store)])
    assert (store.claim("a", 600), due(store)) == (None, [])
    lapsing = write(store, events=None, due_in=-5)
    store.write([lapsing])
    claimed = store.claim("a", 600)
    assert (claimed.epoch, claimed.held, claimed.lease_expired, claimed.events) == (
        2,
        True,
        lapsing.due,
        [{"e": "one"}],
    )
    assert claimed.due == pytest.approx(store.now() + 600, abs=60)

    for stale in (write(store, seq=2, state="committed"), write(store, events=None), write(store, held=False)):
        assert store.write([stale]) == {}
    assert store.load("a") == claimed
    assert store.write([write(store, seq=2, epoch=2, write_no=claimed.write_no + 1)]) == {"uid-a": 0}


def test_a_released_saga_is_free_and_a_delayed_heartbeat_does_not_take_it_back(store):
    release = write(store, seq=2, held=False, due_in=None)
    store.write([write(store)])
    assert store.write([release]) == store.write([release]) == {"uid-a": 0}
    assert store.write([write(store, events=None)]) == {}
    assert due(store) == []
    assert store.claim("a", 600).lease_expired is None


def test_a_write_that_arrives_after_later_ones_changes_nothing(store):
    journal, sent = Journal("a", "u", lease=600), []
    for age, state in ((3000, "open"), (2000, "committing"), (1000, None), (0, None)):  # the last two only renew
        if state:
            journal.state = state
            journal.append({"e": state})
        sent.append(journal.seal(store.now() - age))
        journal.acknowledge(store.write(sent[-1:])["u"])
    latest = store.load("a")
    for late in sent[:-1]:
        store.write([late])
        assert store.load("a") == latest
    assert (latest.state, store.claim("a", 600), store.write(sent[-1:])) == ("committing", None, {"u": 0})

    journal.release_lease(None, None)
    write_all(store, [journal])
    claimed = store.claim("a", 600)
    successor = Journal("a", "u", 600, claimed.epoch, claimed.seq, claimed.due)
    successor.write_no = claimed.write_no
    successor.append({"e": "claimed"})
    write_all(store, [successor])
    assert (successor.fenced, successor.durable) == (False, 1)


def test_due_sagas_go_oldest_first_and_only_to_those_who_have_their_effects(store):
    waits = {"later": 600, "second": -10, "first": -20}
    store.write([write(store, id, held=False, due_in=wait) for id, wait in waits.items()])
    store.write([write(store, "parked", held=False, due_in=-30, needs="refund")])
    assert due(store, limit=1) == ["first"]
    assert due(store, ["charge"]) == ["second"]
    assert due(store, ["refund"]) == ["parked"]
    assert due(store, ["refund"]) == []


def test_racing_claims_give_each_saga_one_owner(store, connect):
    ids, stores = [f"s{n:02}" for n in range(40)], [connect() for _ in range(4)]
    store.write([write(store, id, held=False, due_in=-5) for id in ids] + [write(store, held=False, due_in=None)])
    taken = at_once(lambda it: [id for _ in ids for id in due(it, limit=3)], stores)
    assert sorted(id for some in taken for id in some) == ids
    assert sum(claimed is not None for claimed in at_once(lambda it: it.claim("a", 600), stores)) == 1


def test_mail_needs_no_lease_leaves_the_lease_alone_and_is_not_missed_by_a_release(store):
    store.write([write(store)])
    store.post("uid-a", [{"e": "late"}])
    assert due(store) == []
    assert store.write([write(store, seq=2, held=False, due_in=None)]) == {"uid-a": 1}
    (claimed,) = store.claim_due(store.now() + 1, 600, 10, ())
    assert claimed.inbox == [[{"e": "late"}]]

    store.write([write(store, seq=3, epoch=2, write_no=claimed.write_no + 1, held=False, due_in=None, mail=1)])
    assert due(store) == []
    store.post("uid-a", [{"e": "later"}])
    assert len(store.claim_due(store.now() + 1, 600, 10, ())) == 1
    assert store.read_inbox("uid-a", 1) == [[{"e": "later"}]]


def test_racing_mail_is_all_kept(store, connect):
    store.write([write(store)])
    at_once(lambda it: [it.post("uid-a", [{"n": n}]) for n in range(5)], [connect() for _ in range(4)])
    assert sorted(events[0]["n"] for events in store.read_inbox("uid-a", 0)) == sorted([*range(5)] * 4)


def test_a_business_key_has_one_holder_and_passes_only_from_the_one_named(store, connect):
    stores = [connect() for _ in range(4)]
    (first,) = set(at_once(lambda it: it.take_key("k", "u", f"first {id(it)}"), stores))
    assert store.take_key("k", "u", "other", instead_of="not the holder") == first
    (second,) = set(at_once(lambda it: it.take_key("k", "u", f"second {id(it)}", instead_of=first), stores))
    assert second.startswith("second")
    assert store.take_key("another key", "u", "other") == "other"


def test_a_write_whose_reply_was_lost_is_recorded_once(store, monkeypatch):
    journal, real = Journal("a", "uid-a", 600), store.write

    def lose_the_reply(writes):
        real(writes)
        raise StoreError("the connection dropped", transient=True)

    journal.append({"n": 1})
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(store, "write", lose_the_reply)
        write_all(store, [journal])
    journal.append({"n": 2})
    write_all(store, [journal])
    assert (store.load("a").events, journal.durable) == ([{"n": 1}, {"n": 2}], 2)


def test_one_bad_row_does_not_fail_its_batch(store, monkeypatch):
    writer, real, queued, sizes = Writer(store), store.write, threading.Event(), []
    journals = [Journal(id, f"uid-{id}", 600) for id in "abcde"]
    journals[2].state = None

    def held_up(writes):
        queued.wait(30)
        sizes.append(len(writes))
        return real(writes)

    async def main():
        futures = [asyncio.get_running_loop().create_future() for _ in journals]
        for journal, future in zip(journals, futures, strict=True):
            journal.append({"e": "one"})
            writer.submit(journal, future)
        queued.set()
        return await asyncio.gather(*futures, return_exceptions=True)

    monkeypatch.setattr(store, "write", held_up)
    assert [isinstance(answer, StoreError) for answer in asyncio.run(main())] == [False, False, True, False, False]
    assert [id for id in "abcde" if store.load(id)] == list("abde")
    assert max(sizes) > 1


def definitions(connection):
    """The database's own account of its tables, with the predicates and collations that Alembic does not compare."""
    if connection.dialect.name == "sqlite":
        queries = ["SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"]
    else:
        queries = [
            "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
            "SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default, collation_name)"
            " FROM information_schema.columns WHERE table_schema = 'public'",
        ]
    return sorted(row for query in queries for row in connection.scalars(text(query)) if VERSION_TABLE not in row)


def test_the_migration_equals_the_schema(store):
    with store.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (VERSION, [])
        migrated = definitions(connection)
        drop_views(connection, None, GUARD.blocker, STATUS_VIEW)
        metadata.drop_all(connection)
        metadata.create_all(connection)
        repair(connection, None)
        assert migrated == definitions(connection) != []


def first_use(url, start, id):
    with Coordinator(url, background=False) as coordinator:
        start.wait(60)
        with coordinator.saga(id):
            pass


def test_many_processes_create_the_schema_at_once(url, make):
    ids = [f"s{n}" for n in range(8)]
    start = CONTEXT.Barrier(len(ids))
    with Children() as children:
        processes = [children.start(first_use, url, start, id) for id in ids]
        assert [exit_code(process) for process in processes] == [0] * len(ids)
    coordinator = make()
    assert {coordinator.receipt(id).state for id in ids} == {"committed"}


def test_a_users_own_tables_and_alembic_version_are_left_alone(connect):
    store = connect()
    with store.transaction() as connection:
        connection.execute(text("CREATE TABLE alembic_version (version_num text)"))
        connection.execute(text("INSERT INTO alembic_version VALUES ('theirs')"))
    store.write([write(store)])
    with store.connection() as connection:
        assert connection.scalars(text("SELECT * FROM alembic_version")).all() == ["theirs"]


def test_a_schema_from_a_later_release_is_refused_and_not_changed(store, connect):
    with store.transaction() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    newer = connect()
    with pytest.raises(StoreError, match="9999"):
        newer.write([write(newer)])
    with store.connection() as connection:
        assert connection.execute(select(metadata.tables["saga_sagas"])).all() == []


def test_without_leave_to_migrate_nothing_is_created(connect):
    store = connect(migrate=False)
    with pytest.raises(StoreError, match="no schema"):
        store.load("a")
    assert inspect(store.engine).get_table_names() == []
