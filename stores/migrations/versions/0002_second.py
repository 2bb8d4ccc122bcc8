"""Adds two tables and an index, and renames three columns of `saga_sagas`, which stops processes of release 0.1.0.

That release checks the schema's version only when it starts, and would misread what later ones write. But its writes
name `turn`, its claims and loads name `lapsed`, and its lists and its pruning name `attention`, so each now fails.
It can still post to a saga's inbox, so the reply to a call that it had in flight is kept.
"""

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"

_RENAMED = {"turn": "write_no", "lapsed": "lease_expired", "attention": "needs_attention"}


def upgrade() -> None:
    schema = context.config.attributes["version_table_schema"]
    schema = schema and sa.quoted_name(schema, True)  # or Alembic would split it at each dot
    for old, new in _RENAMED.items():
        op.alter_column("saga_sagas", old, new_column_name=new, schema=schema)

    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

    def pairs(title: str, *columns: str) -> sa.Table:
        key = (sa.Column(column, name, primary_key=True) for column in columns)
        return op.create_table(title, *key, schema=schema, sqlite_with_rowid=False)

    pairs("saga_labels", "chat", "label")
    joins = pairs("saga_joins", "operation", "uid")
    op.create_index("saga_joins_uid", "saga_joins", ["uid"], schema=schema)
    # The histories may be encrypted, and many. So this only marks the last saga, and the first erasure reads them.
    uid = sa.table("saga_sagas", sa.column("uid"), schema=schema).c.uid
    last = sa.select(sa.literal("unindexed"), uid).order_by(uid.desc()).limit(1)
    op.execute(joins.insert().from_select(["operation", "uid"], last))
    op.create_index("saga_places_order", "saga_places", ["queue", "ticket"], schema=schema)
    places = sa.table("saga_places", sa.column("mode", sa.Text), sa.column("ticket", sa.BigInteger), schema=schema)
    op.execute(places.update().where(places.c.mode == "read").values(ticket=0))
    if op.get_bind().dialect.name == "postgresql":
        _store_names_again(schema)


def _store_names_again(schema: str | None) -> None:
    """Release 0.1.0 let the server convert names. Its EUC tables differ from Python's, which are now used alone."""
    connection, as_bytes = op.get_bind(), sa.func.convert_to
    asked_for = "SELECT getdatabaseencoding(), reset_val FROM pg_settings WHERE name = 'client_encoding'"
    server, client = connection.exec_driver_sql(asked_for).one()
    if server not in ("EUC_CN", "EUC_JIS_2004", "EUC_JP", "EUC_KR"):
        return
    for table, name in ("saga_sagas", "id"), ("saga_sagas", "needs"), ("saga_places", "mode"):
        rows = sa.table(table, column := sa.column(name, sa.Text), schema=schema)
        not_ascii = sa.func.octet_length(column) > sa.func.length(column)
        for stored in connection.scalars(sa.select(as_bytes(column, server)).where(not_ascii).distinct()).all():
            ours = stored.decode(server.replace("EUC_CN", "gb2312"), "replace")
            if client != "UTF8" and "\ufffd" not in ours:
                continue  # Python wrote it
            old = sa.func.convert_from(sa.literal(stored, sa.LargeBinary), server)
            if (meant := connection.execute(sa.select(as_bytes(old, "UTF8"))).scalar_one().decode()) != ours:
                connection.execute(rows.update().where(column == old).values({name: meant}))
