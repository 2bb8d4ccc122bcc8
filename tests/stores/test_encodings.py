"""PostgreSQL databases and connections whose encoding is not UTF8, with text that it cannot hold."""

import asyncio
import json
from contextlib import closing, suppress

import psycopg
import pytest
import sqlalchemy as sa

from benchmarks.postgres import fresh_database
from saga import Call, Coordinator, NotFound, StoreError, effect
from saga.stores import listing, once, pruning
from saga.stores.connect import open_store
from tests import journals
from tests.operating.conftest import client_of, console, run, saga_command  # noqa: F401
from tests.settling.world import Dropped
from tests.transactions.shop import driven_by
from tests.transactions.test_enqueue import connected, done

from .servers import pgbouncer, through

TEXT = "Zoë ÿ€¥日本🙂"  # each encoding here lacks some of it, and Python's EUC-JP turns ¥ into a backslash


def database(*encodings):
    return pytest.mark.parametrize("url", encodings, indirect=True)


@pytest.fixture
def url(request, postgres_server):
    with fresh_database(postgres_server, request.param) as url:
        yield url


def client(url, encoding):
    return sa.make_url(url).update_query_dict({"client_encoding": encoding}).render_as_string(hide_password=False)


def sql(url, statement):
    with psycopg.connect(client(url, "UTF8")) as connection:
        cursor = connection.execute(statement)
        return cursor.description and [row[0] for row in cursor]


@pytest.mark.parametrize(
    ("url", "environment"),
    [("SQL_ASCII", None), ("LATIN1", None), ("WIN1252", "UTF8"), ("EUC_JP", "SJIS"), ("UTF8", "SQL_ASCII")],
    indirect=["url"],
)
def test_any_text_is_kept_from_first_call_to_pruning(make, url, world, run, monkeypatch, environment):  # noqa: F811
    if environment:
        monkeypatch.setenv("PGCLIENTENCODING", environment)
    charge = world.tool(f"charge {TEXT}", undo=True, key=TEXT, writes=TEXT, commutes=TEXT)
    mail = world.tool(f"mail {TEXT}", open_world=True)
    world.after[f"charge {TEXT}"] = lambda call: {"id": TEXT}
    coordinator = make(world.effects)
    with pytest.raises(Dropped), coordinator.saga(f"{TEXT} dropped"):
        charge(TEXT)
        raise Dropped(TEXT)
    with coordinator.saga(TEXT) as s:
        charge(TEXT)
        mail(TEXT)
        s.commit_later(3600)
    make([charge]).recover()  # it lacks an effect, whose name goes into the saga's row
    assert sql(url, "SELECT count(*) FROM saga_sagas WHERE needs LIKE 'mail Zo%'") == [1]

    monkeypatch.delenv("PGCLIENTENCODING", raising=False)  # another process, which must find the same sagas
    other = make(world.effects)
    other.recover()
    receipt = other.receipt(TEXT)
    assert (receipt.id, receipt.state, receipt.operations[0].result) == (TEXT, "committed", {"id": TEXT})
    assert world.of(TEXT) == [f"charge {TEXT}", f"mail {TEXT}"]
    assert world.of(f"{TEXT} dropped") == [f"charge {TEXT}", f"undo charge {TEXT}"]
    assert TEXT in run("show", TEXT).output
    with pytest.raises(NotFound):
        other.receipt("Ελένη")
    other.erase(TEXT, by=TEXT, why=TEXT)
    assert other.receipt(TEXT).operations[0].result != {"id": TEXT}
    assert other.prune(0) == (2, 0)


@database("LATIN1", "UTF8")
def test_ids_are_listed_by_prefix_and_labels_are_left_to_a_chat(make, url):
    ids = ["a_", "a_ÿÿ", "a_日", "a_日本", "ab", "A_"]
    coordinator = make()
    for id in ids:
        with coordinator.saga(id):
            pass
    with closing(open_store(url)) as store:

        def starting(prefix):
            return sorted(head.id for head in listing.page(store, listing.Filter(prefix=prefix), None, 10).heads)

        assert (starting("a_"), starting("a_日"), starting("%")) == (ids[:4], ids[2:4], [])
        with store.transaction() as connection:
            pruning.leave_labels(store, connection, [("日本/", TEXT)])
        assert pruning.left_to_chat(store, "日本/") == ([TEXT], [])


@pytest.mark.parametrize(
    ("url", "given", "stored"),
    [("LATIN1", "LATIN1", "latin-1"), ("LATIN1", "UTF8", "latin-1"), ("SQL_ASCII", "LATIN1", "latin-1")],
    indirect=["url"],
)
def test_a_name_that_the_encoding_holds_is_stored_as_it_is(url, given, stored):
    with Coordinator(client(url, given), background=False) as coordinator, coordinator.saga("Zoë"):
        pass
    assert sql(url, "SELECT convert_to(id, 'SQL_ASCII') FROM saga_sagas") == ["Zoë".encode(stored)]


@pytest.mark.parametrize(
    ("url", "given", "id"),
    [("EUC_JP", "UTF8", "注文①\uff5e"), ("EUC_JP", "EUC_JP", "注文\u301c"), ("LATIN1", "UTF8", "Zoë")],
    indirect=["url"],
)
def test_an_id_that_the_first_release_stored_is_still_found(url, given, id):
    """PostgreSQL and Python read some bytes of EUC-JP as different characters, and Python lacks others."""
    pinned = journals.restore(client(url, "UTF8"))
    old = next(name for name, it in pinned.receipts.items() if it["state"] == "committed" and not it.get("pruned"))
    with psycopg.connect(client(url, given)) as connection:
        connection.execute("UPDATE saga_sagas SET id = %s WHERE id = %s", (id, old))
    for place in client(url, given), url:
        with Coordinator(place, background=False) as coordinator:
            assert (coordinator.receipt(id).id, coordinator.receipt(id).state) == (id, "committed")


@pytest.mark.parametrize(
    ("url", "given", "as_engine"),
    [("LATIN1", "LATIN1", False), ("LATIN1", "UTF8", True), ("UTF8", "LATIN1", True)],
    indirect=["url"],
)
def test_the_applications_sql_keeps_its_encoding_and_is_never_escaped(url, given, as_engine):
    @effect(transactional=True, stageable=False)
    def note(call: Call, name: str) -> str:
        try:
            with call.connection.begin_nested():
                call.connection.execute(sa.text("INSERT INTO names VALUES (:name)"), {"name": name})
        except (UnicodeEncodeError, sa.exc.DataError):
            return f"{name} refused"
        return call.connection.exec_driver_sql("SHOW client_encoding").scalar_one()

    sql(url, "CREATE TABLE names (name text)")
    place = driven_by(client(url, given))
    coordinator = Coordinator(sa.create_engine(place) if as_engine else place, [note], background=False)
    with coordinator, coordinator.saga(TEXT):
        assert [note(name).value for name in ("Zoë", "日本", "Léa")] == [given, "日本 refused", given]
    assert sql(url, "SELECT name FROM names") == ["Zoë", "Léa"]


@pytest.mark.parametrize(
    ("url", "given", "driver", "kind"),
    [
        ("SQL_ASCII", None, "psycopg", "psycopg"),
        ("UTF8", "LATIN1", "psycopg", "Session"),
        ("LATIN1", None, "psycopg", "async psycopg"),
        ("EUC_JP", None, "asyncpg", "AsyncConnection"),
    ],
    indirect=["url"],
)
def test_enqueue_stores_an_id_as_the_journal_does_whatever_its_connection(make, world, url, given, driver, kind):
    mail = world.tool(f"mail {TEXT}")
    coordinator = make([mail])

    async def enqueue():
        async with connected(client(url, given) if given else url, driver, kind) as connection:
            await done(coordinator.saga(TEXT).enqueue(connection, mail, TEXT))
            await done(connection.commit())

    asyncio.run(enqueue())
    coordinator.recover()
    assert coordinator.receipt(TEXT).state == "committed"
    assert [(row["saga"], row["data"]) for row in world.rows("landed")] == [(TEXT, TEXT)]


@database("SQL_ASCII")
@pytest.mark.parametrize("given", ["sjis", "big5", "gb18030"])
def test_a_client_encoding_in_which_the_server_takes_only_ascii(url, world, given):
    url, mail = client(url, given), world.tool("mail")
    with Coordinator(url, [mail], background=False) as coordinator:
        with psycopg.connect(url) as connection:
            coordinator.saga("日").enqueue(connection, mail)
        coordinator.recover()
        with coordinator.saga(TEXT):
            mail()
    assert [row["saga"] for row in world.rows("landed")] == ["日", TEXT]


@database("SQL_ASCII")
def test_an_engine_that_would_give_bytes_for_text(url):
    with Coordinator(sa.create_engine(driven_by(url))) as coordinator:
        with coordinator.saga(TEXT):
            pass
        assert coordinator.receipt(TEXT).id == TEXT


@database("LATIN1")
def test_the_console_searches_for_any_text(make, console):  # noqa: F811
    with make().saga(TEXT):
        pass
    found, missing = (console.get("/sagas", params={"q": it}) for it in (TEXT[:-1], "Ελένη"))
    assert (TEXT in found.text, TEXT in missing.text, missing.status_code) == (True, False, 200)


@database("SQL_ASCII")
def test_behind_a_pooler(url, postgres_server, world):
    charge = world.tool("charge", undo=True, writes=TEXT, commutes=TEXT)
    with pgbouncer(postgres_server) as port, Coordinator(through(url, port), [charge], background=False) as coordinator:
        for n in range(4):
            with coordinator.saga(f"{TEXT} {n}"):
                charge()
            assert coordinator.receipt(f"{TEXT} {n}").id == f"{TEXT} {n}"
    assert world.ledger == ["charge"] * 4


@pytest.mark.parametrize(
    ("url", "opened", "cure"),
    [
        ("EUC_TW", Coordinator, "EUC_TW.*client_encoding=utf8"),
        ("LATIN1", lambda url: Coordinator(url, schema="日本"), "LATIN1, cannot hold the schema's name"),
    ],
    indirect=["url"],
)
def test_what_cannot_work_is_refused_with_its_encoding_and_its_cure(url, opened, cure):
    with opened(url) as coordinator, pytest.raises(StoreError, match=cure) as caught, coordinator.saga("order"):
        pass
    assert not caught.value.transient


@database("LATIN1")
@pytest.mark.parametrize("given", ["LATIN1", "UTF8"], ids=["the driver refuses", "the server refuses"])
def test_once_keeps_any_reply_and_refuses_a_token_that_it_cannot_store(url, given):
    engine, ran = sa.create_engine(driven_by(client(url, given)), poolclass=sa.NullPool), []
    with engine.begin() as db:
        once.create_table(db)
        with pytest.raises(once.BadToken, match="encoding"):
            once.run(db, "日本", [], ran.append)
        assert [once.run(db, "Zoë", TEXT, lambda _: ran.append(1) or TEXT) for _ in range(2)] == [TEXT, TEXT]
    with engine.connect() as db, pytest.raises(once.BadToken, match="encoding"):
        once.lookup(db, "Zoë", scope="日本")
    assert (ran, [json.loads(it) for it in sql(url, "SELECT reply FROM once_tokens")]) == ([1], [TEXT])


@pytest.mark.parametrize(
    ("url", "given", "held", "lacking"),
    [
        ("EUC_JP", "EUC_JP", "日\\", "日¥"),  # the driver sends both alike
        ("UTF8", "SJIS", "日~", "日\u203e"),
        ("EUC_JP", "UTF8", "\uffe4", "¦"),  # the server stores both alike
        ("EUC_KR", "EUC_KR", "한", "한\u3164"),  # the driver cannot read back what it sends
        ("SQL_ASCII", "SJIS", "a", "日"),
    ],
    indirect=["url"],
)
def test_once_takes_no_token_or_scope_for_another(url, given, held, lacking):
    engine, ran = sa.create_engine(driven_by(client(url, given)), poolclass=sa.NullPool), []
    with engine.begin() as db:
        once.create_table(db)
        for token, scope in (lacking, held), (held, lacking):
            with pytest.raises(once.BadToken, match="encoding"):
                once.run(db, token, [], ran.append, scope=scope)
            assert once.run(db, held, [], lambda _: ran.append(1) or "reply", scope=held) == "reply"
            with pytest.raises(once.BadToken, match="encoding"):
                once.undo(db, token, lambda *_: ran.append("undo"), scope=scope)
            with suppress(once.BadToken), db.begin_nested():
                assert once.lookup(db, token, scope=scope) is None
        assert once.lookup(db, held, scope=held) == once.Record("reply", undone=False)
    assert (ran, sql(url, "SELECT count(*) FROM once_tokens")) == ([1], [1])
