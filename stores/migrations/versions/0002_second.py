"""Renames three columns of `saga_sagas`, which also stops processes of release 0.1.0.

That release checks the schema's version only when it starts, and would misread what later ones write. But its writes
name `turn`, its claims and loads name `lapsed`, and its lists and its pruning name `attention`, so each now fails.
It can still post to a saga's inbox, so the reply to a call that it had in flight is kept.
"""

from alembic import context, op
from sqlalchemy import quoted_name

revision = "0002"
down_revision = "0001"

_RENAMED = {"turn": "write_no", "lapsed": "lease_expired", "attention": "needs_attention"}


def upgrade() -> None:
    schema = context.config.attributes["version_table_schema"]
    schema = schema and quoted_name(schema, True)  # or Alembic would split it at each dot
    for old, new in _RENAMED.items():
        op.alter_column("saga_sagas", old, new_column_name=new, schema=schema)
