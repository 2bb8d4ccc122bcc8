"""Adds two tables, and renames three columns of `saga_sagas`, which also stops processes of release 0.1.0.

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
