"""The database acknowledges a commit and then loses it, as a standby can. No receipt may rest on that commit."""

import psycopg
import pytest
from cryptography.fernet import Fernet
from sqlalchemy import event, text

from saga import Coordinator, SagaError, StoreError, effect
from saga.stores import once
from tests.stores.servers import on_postgres

from .shop import Shop, once_committed, run

TABLES = ("saga_sagas", "saga_history", "saga_inbox", "entries")


class Standby:
    """It has the tables as they were at `catch_up`, and `promote` puts those in their place."""

    def __init__(self, shop):
        self.shop = shop

    def catch_up(self, *_):
        self.shop.sql(";".join(f"CREATE TABLE standby_{name} AS TABLE {name}" for name in TABLES))

    def promote(self, *_):
        self.shop.sql(";".join(f"DELETE FROM {name}; INSERT INTO {name} TABLE standby_{name}" for name in TABLES))

    def lose_the_commit_of(self, name, then=lambda: None):
        def hook(connection):
            del self.shop.after[name]
            self.catch_up()
            once_committed(lambda: (self.promote(), then()))(connection)

        self.shop.after[name] = hook


@pytest.fixture
def standby(shop):
    return Standby(shop)


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    """The tests say which writes the standby has."""
    monkeypatch.setattr("saga._runtime.Runtime.ensure_heartbeat", lambda self: None)


@on_postgres
@pytest.mark.parametrize("replaced", [False, True], ids=["gone", "number taken"])
@pytest.mark.parametrize("stageable", [False, True], ids=["at once", "staged"])
@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_a_lost_call_is_run_again(make, shop, standby, replaced, stageable, encrypted):
    add = shop.tool(stageable=stageable)
    coordinator = make(shop.effects, codec=Fernet(Fernet.generate_key()) if encrypted else None)
    store = coordinator._runtime.store
    standby.lose_the_commit_of("a", lambda: replaced and store.post(store.load("s").uid, []))
    with pytest.raises(SagaError):
        run(coordinator.saga("s"), [(add, "a")])
    assert (coordinator.receipt("s").state in ("open", "committing"), shop.entries) == (True, [])
    shop.end_leases()
    receipt = run(coordinator.saga("s"), [(add, "a")])
    assert (receipt.state, receipt.needs_attention, shop.runs, shop.entries) == ("committed", False, ["a", "a"], ["a"])


@on_postgres
@pytest.mark.parametrize("replaced", [False, True], ids=["gone", "number taken"])
def test_a_lost_physical_commit_aborts_and_releases_nothing(make, shop, standby, replaced):
    sent, add = [], shop.tool()
    mail = effect(lambda: sent.append("mail"), name="mail", open_world=True)
    coordinator = make([add, mail])
    store = coordinator._runtime.store

    def lose_it(connection):
        event.listen(connection, "commit", lambda _: standby.catch_up())
        once_committed(lambda: (standby.promote(), replaced and store.post(store.load("s").uid, [])))(connection)

    shop.after["a"] = lose_it
    with pytest.raises(SagaError):
        run(coordinator.saga("s", backout="physical"), [(add, "a"), (mail,)])
    shop.end_leases()
    coordinator.recover()
    assert (coordinator.receipt("s").state, shop.entries, sent) == ("aborted", [], [])


@on_postgres
def test_a_token_that_is_encrypted_anew_is_not_taken_for_lost(make, shop):
    add = shop.tool(undo=True)
    coordinator = make(shop.effects, codec=Fernet(Fernet.generate_key()))
    with coordinator.saga("s"):
        add("a")
        before = shop.sql("SELECT events FROM saga_inbox")
        coordinator.reencrypt()
        assert before != shop.sql("SELECT events FROM saga_inbox")
    assert (coordinator.receipt("s").state, shop.entries) == ("committed", ["a"])


@on_postgres
@pytest.mark.parametrize("lost", ["rows", "the whole saga"])
def test_an_owner_whose_history_was_lost_sends_nothing_more_and_leaves_it_for_a_person(make, shop, standby, lost):
    sent = []

    @effect(stageable=False)
    def charge(name: str) -> None:
        sent.append(name)

    coordinator = make([charge])
    coordinator.recover()
    if lost == "the whole saga":
        standby.catch_up()
    with pytest.raises(SagaError), coordinator.saga("s"):
        if lost == "rows":
            standby.catch_up()
        charge("a")
        standby.promote()
        charge("b")
    coordinator.recover()
    assert sent == ["a"]
    assert shop.sql("SELECT state FROM saga_sagas WHERE needs_attention") == ["open"]
    with pytest.raises(StoreError, match="lost part"):
        run(coordinator.saga("s"), [(charge, "a")])


@on_postgres
def test_a_token_does_not_commit_if_its_intent_was_lost(make, shop, standby):
    add = shop.tool(undo=True)
    shop.after["a"] = standby.promote
    with pytest.raises(SagaError), make(shop.effects).saga("s"):
        standby.catch_up()
        add("a")
    assert (shop.runs, shop.entries, shop.sql("SELECT seq FROM saga_inbox")) == (["a"], [], [])


NOTE_EACH_COMMIT = """
CREATE TABLE seen (change text, setting text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO seen VALUES (TG_OP || ' ' || TG_TABLE_NAME, current_setting('synchronous_commit')); RETURN NULL;
END $$;
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE tablename ~ '^(saga|once)_' LOOP
        EXECUTE format('CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE OR DELETE ON %I'
            ' INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()', name);
    END LOOP;
END $$
"""


@pytest.mark.parametrize(("default", "wanted"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_every_commit_of_ours_waits_for_the_disk_whatever_the_default(postgres_url, default, wanted):
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(f"ALTER DATABASE {db.info.dbname} SET synchronous_commit = {default}")

    @effect(key="{name}", writes="thing:{name}")
    def charge(name: str) -> None: ...

    @effect(approval=True)
    def wire() -> None: ...

    with Shop(postgres_url).created() as shop:
        add = shop.tool()
        with Coordinator(postgres_url, [charge, wire, add], background=False) as coordinator:
            coordinator.recover()
            with shop.engine.begin() as connection:
                once.create_table(connection)
            with psycopg.connect(postgres_url) as db:
                db.execute(NOTE_EACH_COMMIT)

            shop.after["careless"] = lambda it: default == "off" and it.execute(text("SET synchronous_commit = off"))
            run(coordinator.saga(), [(charge, "a"), (add, "careless")])
            run(coordinator.saga(), [(charge, "a")])
            run(coordinator.saga(backout="physical"), [(add, "physical")])
            with coordinator.saga("approved") as saga:
                key = wire().key
                saga.commit_later(600)
            coordinator.approve(key, by="ada")
            coordinator.recover()
            assert coordinator.receipt("approved").state == "committed"
            with shop.engine.begin() as connection:
                once.run(connection, "token", {}, lambda _: None)
        assert shop.sql("SELECT DISTINCT setting FROM seen") == [wanted]
        tables = ("saga_sagas", "saga_history", "saga_inbox", "saga_keys", "saga_joins", "saga_places", "once_tokens")
        changes = {"UPDATE saga_sagas", "DELETE saga_places", *(f"INSERT {name}" for name in tables)}
        assert changes <= set(shop.sql("SELECT change FROM seen"))
