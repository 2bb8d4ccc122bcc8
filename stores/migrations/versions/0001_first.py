"""The first schema."""

import sqlalchemy as sa
from alembic import context, op

revision = "0001"
down_revision = None


def upgrade() -> None:
    schema = context.config.attributes["version_table_schema"]
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

    def table(title: str, *columns: sa.Column) -> None:  # type: ignore[type-arg]
        op.create_table(title, *columns, schema=schema, sqlite_with_rowid=False)

    def partial_index(title: str, column: str, postgresql: str, sqlite: str) -> None:
        op.create_index(
            title,
            "saga_sagas",
            [column],
            schema=schema,
            postgresql_where=sa.text(postgresql),
            sqlite_where=sa.text(sqlite),
        )

    table(
        "saga_sagas",
        sa.Column("id", name, primary_key=True),
        sa.Column("uid", name, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("attention", sa.Boolean, nullable=False),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("turn", sa.Integer, nullable=False),
        sa.Column("held", sa.Boolean, nullable=False),
        sa.Column("due", sa.Double),
        sa.Column("lapsed", sa.Double),
        sa.Column("needs", sa.Text),
        sa.Column("mail", sa.Integer, nullable=False),
        sa.Column("updated", sa.Double, nullable=False),
        sa.Column("pruned", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.create_index("saga_sagas_uid", "saga_sagas", ["uid"], unique=True, schema=schema)
    partial_index("saga_sagas_due", "due", "due IS NOT NULL", "due IS NOT NULL")
    partial_index("saga_sagas_attention", "uid", "attention", "attention = 1")
    for title in ("saga_history", "saga_inbox"):
        table(
            title,
            sa.Column("uid", name, primary_key=True),
            sa.Column("seq", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("events", sa.Text, nullable=False),
        )
    table(
        "saga_keys",
        sa.Column("digest", name, primary_key=True),
        sa.Column("uid", name, nullable=False),
        sa.Column("operation", sa.Text, nullable=False),
    )
    op.create_index("saga_keys_uid", "saga_keys", ["uid"], schema=schema)
    table(
        "saga_places",
        sa.Column("queue", name, primary_key=True),
        sa.Column("uid", name, primary_key=True),
        sa.Column("mode", name, primary_key=True),
        sa.Column("ticket", sa.BigInteger, nullable=False),
        sa.Column("waiting", sa.Boolean, nullable=False),
    )
    op.create_index("saga_places_uid", "saga_places", ["uid"], schema=schema)
