from alembic import context
from models import DATABASE_URL, Base
from sqlalchemy import NullPool, create_engine

from saga.alembic import include_object

with create_engine(DATABASE_URL, poolclass=NullPool).connect() as connection:
    # Without the filter, autogenerate takes the journal's tables for leftovers, and writes a migration that drops them.
    context.configure(connection=connection, target_metadata=Base.metadata, include_object=include_object)
    with context.begin_transaction():
        context.run_migrations()
