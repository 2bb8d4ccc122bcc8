"""Alembic runs this, on the connection and inside the transaction that `migrate` opened."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
