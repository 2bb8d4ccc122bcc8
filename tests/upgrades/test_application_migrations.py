"""An application's own migrations cannot take the journal away unnoticed, so no order is charged twice."""

import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from saga import Coordinator, SagaError, StoreError
from saga.alembic import include_object
from saga.mcp import _journal
from saga.stores import once
from saga.stores.schema import TABLES
from saga.stores.urls import parse
from tests.journals import restore

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
in_any_schema = pytest.mark.parametrize(
    ("url", "schema"), [("sqlite", None), ("postgres", None), ("postgres", 'Our 5% :of "it"')], indirect=["url"]
)

BLOCKED = r"view .*_see_saga_alembic_include_object depends on table"
LOST = r"journal has lost .* migration of the application's.* Restore .* `saga migrate --start-over`.* env\.py"
ENV = """
from alembic import context

options = dict(context.config.attributes)
with options.pop("engine").connect() as connection:
    context.configure(connection=connection, **options)
    with context.begin_transaction():
        context.run_migrations()
"""


class Application:
    """It charges for orders, and keeps a table of its own under Alembic, beside the journal."""

    def __init__(self, url, schema, world, folder, stack):
        self.url, self.schema, self._stack = url, schema, stack
        self.charge = world.tool("charge", undo=True)
        self.engine = sa.create_engine(parse(url), poolclass=sa.NullPool)
        self.metadata = sa.MetaData()
        sa.Table("orders", self.metadata, sa.Column("id", sa.Integer, primary_key=True))
        self.where = ["--database", url, *(["--schema", schema] if schema else [])]
        command.init(Config(folder / "alembic.ini"), str(folder / "migrations"))
        self.config = Config(folder / "alembic.ini", attributes={"engine": self.engine})
        (folder / "migrations" / "env.py").write_text(ENV)

    def coordinator(self, **options):
        made = Coordinator(self.url, schema=self.schema, effects=[self.charge], background=False, **options)
        return self._stack.enter_context(made)

    def order(self, coordinator=None):
        with (coordinator or self.coordinator()).saga("order-7"):
            self.charge()

    def autogenerate(self, **options):
        """Returns the text of the revision's `upgrade`."""
        self.config.attributes |= {"target_metadata": self.metadata, "include_schemas": bool(self.schema), **options}
        return Path(command.revision(self.config, autogenerate=True).path).read_text().split("def downgrade")[0]

    def upgrade(self):
        command.upgrade(self.config, "head")

    def sql(self, statement):
        with self.engine.begin() as db:
            result = db.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def drop(self, *tables):
        prefix = f"{self.engine.dialect.identifier_preparer.quote_identifier(self.schema)}." if self.schema else ""
        for table in tables:
            self.sql(f"DROP TABLE {prefix}{table} {'' if self.url.startswith('sqlite') else 'CASCADE'}")

    def tables(self):
        return set(sa.inspect(self.engine).get_table_names(self.schema))

    def indexes(self):
        found = sa.inspect(self.engine).get_multi_indexes(self.schema)
        return {index["name"] for indexes in found.values() for index in indexes}


@pytest.fixture
def schema():
    return None


@pytest.fixture
def app(url, schema, world, tmp_path):
    with ExitStack() as stack:
        yield Application(url, schema, world, tmp_path, stack)


@in_any_schema
def test_the_filter_keeps_our_tables_out_of_a_revision(app, world):
    app.order()
    with app.engine.begin() as db:
        once.create_table(db)
    script = app.autogenerate(include_object=include_object)
    assert ("create_table('orders'" in script, "drop_" in script) == (True, False)
    app.upgrade()
    app.order()
    assert world.ledger == ["charge"]


@on_postgres
def test_the_filter_leaves_the_applications_tables_to_it(app):
    app.order()
    app.sql("CREATE SCHEMA books; CREATE TABLE books.saga_history (title text); CREATE TABLE saga_notes (note text)")
    app.sql("CREATE TABLE by_name (n int); CREATE TABLE by_object (n int)")
    sa.Table("saga_keys", app.metadata, sa.Column("digest", sa.Text), schema="books")
    app.autogenerate(
        target_metadata=[app.metadata, once.metadata],
        include_schemas=True,
        include_name=lambda name, *_: name != "by_name",
        include_object=lambda *it: include_object(*it) and it[1] != "by_object",
    )
    app.upgrade()
    theirs = {"alembic_version", "orders", "once_tokens", "by_name", "by_object"}
    assert app.tables() == theirs | {table.name for table in TABLES}
    assert sa.inspect(app.engine).get_table_names("books") == ["saga_keys"]


@on_postgres
@pytest.mark.parametrize("schema", [None, "sagas"])
def test_postgres_stops_a_stock_revision(app, world):
    app.order()
    indexes = app.indexes()
    assert "drop_table('saga_sagas'" in app.autogenerate()
    with pytest.raises(sa.exc.DBAPIError, match=BLOCKED):
        app.upgrade()
    app.order()
    assert (world.ledger, app.indexes()) == (["charge"], indexes)


@on_postgres
def test_postgres_stops_the_drop_of_each_table(app):
    app.order()
    with app.engine.begin() as db:
        once.create_table(db)
    reflected = sa.MetaData()
    reflected.reflect(app.engine)
    assert len(reflected.tables) == 9
    for drop in (reflected.drop_all, *(table.drop for table in reflected.tables.values())):
        with pytest.raises(sa.exc.DBAPIError, match=BLOCKED):
            drop(app.engine)


@in_any_schema
def test_migrate_puts_back_indexes_that_were_dropped_before_their_tables(app, world, saga_command, caplog):
    app.order()
    indexes, reflected = app.indexes(), sa.MetaData()
    reflected.reflect(app.engine, app.schema)
    for index in (index for table in reflected.tables.values() for index in table.indexes):
        index.drop(app.engine)
    app.order()
    assert all(name in caplog.text for name in (*indexes, "saga migrate"))
    assert f"Put back {', '.join(sorted(indexes))}." in saga_command("migrate", *app.where).stdout
    assert (world.ledger, app.indexes()) == (["charge"], indexes)


@on_sqlite
def test_a_stock_revision_is_noticed_on_sqlite_and_its_downgrade_is_no_cure(app, world):
    app.order(running := app.coordinator())
    app.autogenerate()
    for step in (app.upgrade, lambda: command.downgrade(app.config, "base")):
        step()
        for coordinator in (running, app.coordinator()):
            with pytest.raises(StoreError, match=LOST):
                app.order(coordinator)
    assert world.ledger == ["charge"]


@on_sqlite
def test_the_marker_does_not_hinder_the_applications_later_migrations(app):
    app.order()
    app.drop("saga_sagas")
    app.sql("CREATE TABLE draft (n int)")
    app.sql("ALTER TABLE draft RENAME TO final")  # SQLite refuses this while any view names a missing table
    assert "final" in app.tables()


@pytest.mark.parametrize("tables", [[it.name for it in TABLES], ["saga_version"], ["saga_sagas"], ["saga_labels"]])
def test_old_and_new_processes_refuse_after_a_drop(app, world, tables):
    app.order(running := app.coordinator())
    app.drop(*tables)
    left = app.tables()
    for coordinator in (running, app.coordinator(), app.coordinator(migrate=False)):
        with pytest.raises(StoreError, match=LOST) as caught, coordinator.saga("order-8"):
            app.charge()
        assert ("all its tables" if len(tables) > 1 else tables[0]) in str(caught.value)
        with pytest.raises(StoreError, match=LOST) as caught:
            coordinator.recover()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    for coordinator in (running, app.coordinator()):
        with pytest.raises(StoreError, match=LOST), app.engine.begin() as db:
            db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (id int)")
            db.exec_driver_sql("INSERT INTO orders VALUES (8)")
            coordinator.enqueue(db, app.charge)
    assert (world.requests, app.tables() - {"orders"}) == (["charge"], left)


@in_any_schema
def test_commands_refuse_until_someone_starts_over(app, world, saga_command, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process is pytest's
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    (tmp_path / "lost_shop.py").write_text(f"import saga\nit = saga.Coordinator({app.url!r}, schema={app.schema!r})\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lost_shop", raising=False)
    app.order(running := app.coordinator())
    done = saga_command("migrate", "--start-over", *app.where)
    assert (done.exit_code, "has lost none" in done.stderr) == (1, True)
    app.order()
    assert world.ledger == ["charge"]

    app.drop("saga_keys")
    for words in (["migrate", *app.where], ["list", *app.where], ["worker", "lost_shop:it"]):
        done = saga_command(*words)
        assert (done.exit_code, "has lost saga_keys" in done.stderr) == (1, True)
    assert "Started an empty journal" in saga_command("migrate", "--start-over", *app.where).stdout
    app.order(running)
    assert world.ledger == ["charge", "charge"]
    app.drop(*app.tables())
    with pytest.raises(StoreError, match=LOST):
        app.order()


@on_sqlite
def test_starting_over_spares_a_table_of_the_applications_that_has_one_of_our_names(app, saga_command):
    app.order()
    app.drop("saga_history")
    app.sql("CREATE TABLE saga_history AS SELECT 'Njal' AS title")
    app.drop("saga_keys")
    done = saga_command("migrate", "--start-over", *app.where)
    assert (done.exit_code, "saga_history already exists" in done.stderr) == (1, True)
    assert app.sql("SELECT * FROM saga_history") == [("Njal",)]


@on_sqlite
def test_the_gateway_does_not_take_a_dropped_journal_for_another_programs_file(app, tmp_path):
    app.order()
    app.drop(*app.tables())
    assert _journal._default(tmp_path / "saga.toml") == tmp_path / "saga.db"


def test_a_released_journal_is_filtered_at_once_and_guarded_from_its_first_use(app, url):
    restore(url)
    assert "saga_" not in app.autogenerate(include_object=include_object)
    app.upgrade()
    app.order()
    if not url.startswith("sqlite"):
        with pytest.raises(sa.exc.DBAPIError, match=BLOCKED):
            app.sql("DROP TABLE saga_history")
    app.drop(*(table.name for table in TABLES))
    with pytest.raises(StoreError, match=LOST):
        app.order()


@pytest.mark.parametrize("table", ["saga_version", "saga_keys"])
def test_a_released_journal_that_has_lost_a_table_is_not_upgraded(app, url, table):
    restore(url)
    app.drop(table)
    with pytest.raises(StoreError, match=f"has lost .*{table}"):
        app.order()
    assert "saga_joins" not in app.tables()


@on_postgres
def test_a_test_suite_can_drop_its_own_tables_or_the_whole_schema(app, world):
    app.order()
    app.metadata.create_all(app.engine)
    app.metadata.drop_all(app.engine)
    app.order()
    assert world.ledger == ["charge"]
    app.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    app.order()
    assert world.ledger == ["charge", "charge"]


@on_postgres
def test_the_status_view_is_for_reading(app):
    app.order()
    query = "SELECT id, state, needs_attention, pruned, updated_at > now() - interval '1 hour' FROM saga_status"
    assert app.sql(query) == [("order-7", "committed", False, False, True)]
    with pytest.raises(sa.exc.DBAPIError, match="cannot delete from view"):
        app.sql("DELETE FROM saga_status")
    app.coordinator().prune(0)
    assert app.sql("SELECT id, pruned FROM saga_status") == [("order-7", True)]


@on_postgres
def test_a_role_needs_no_right_to_the_views(app, world, caplog):
    app.order()
    with app.engine.begin() as db:
        once.create_table(db)
    app.sql("DROP VIEW once_tokens_was_here")
    role, tables = f"{app.engine.url.database}_user", ", ".join(table.name for table in TABLES)
    app.sql(f"REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE ROLE {role}")
    app.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables}, once_tokens TO {role}")
    limited = sa.create_engine(parse(app.url), poolclass=sa.NullPool, connect_args={"options": f"-c role={role}"})
    try:
        with Coordinator(limited, effects=[app.charge], background=False, migrate=False) as coordinator:
            with coordinator.saga("order-8"):
                app.charge()
            assert coordinator.prune(0).histories == 2
        with limited.begin() as db:
            once.create_table(db)
            assert once.run(db, "t", {}, lambda db: "done") == "done"
        assert "as its owner" in caplog.text
    finally:
        app.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


@on_postgres
def test_a_backup_brings_back_the_journal_and_its_guard(app, world, postgres_binaries, tmp_path):
    app.order(running := app.coordinator())
    dump = tmp_path / "dump"
    subprocess.run([postgres_binaries / "pg_dump", "-Fc", "-t", "saga_*", "-f", dump, app.url], check=True)
    app.drop(*app.tables())
    subprocess.run([postgres_binaries / "pg_restore", "-1", "--clean", "--if-exists", "-d", app.url, dump], check=True)
    for coordinator in (running, app.coordinator()):
        app.order(coordinator)
    assert world.ledger == ["charge"]
    with pytest.raises(sa.exc.DBAPIError, match=BLOCKED):
        app.sql("DROP TABLE saga_keys")


@pytest.mark.parametrize("older", [False, True])
def test_once_does_not_replace_a_dropped_table(app, older):
    with app.engine.begin() as db:
        if older:
            db.execute(sa.schema.CreateTable(once.metadata.tables["once_tokens"]))
        once.create_table(db)
    app.drop("once_tokens")
    with (
        app.engine.begin() as db,
        pytest.raises(SagaError, match=r"has been dropped.* `DROP VIEW once_tokens_was_here`"),
    ):
        once.create_table(db)
    app.sql("DROP VIEW once_tokens_was_here")
    for _ in range(2):
        with app.engine.begin() as db:
            once.create_table(db)
            assert once.lookup(db, "t") is None
        once.metadata.drop_all(app.engine)
