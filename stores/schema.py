"""The tables, for both databases. Times are seconds since the epoch on the database's clock."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    exists,
    false,
    or_,
    text,
)

VERSION = "0002"
VERSION_TABLE = "saga_version"
MARKER = "saga_journal_was_here"  # a view that outlives the tables
SETTLED = ("committed", "aborted")  # the states in which a saga has ended

metadata = MetaData()
version = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))  # Alembic's own, so not in `metadata`
_Name = Text().with_variant(Text(collation="C"), "postgresql")

# One row a saga: who owns it, and when it next needs work. The due rows are the outbox.
sagas = Table(
    "saga_sagas",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("uid", _Name, nullable=False),  # ordered by time, unique across databases, and the start of each key
    Column("state", Text, nullable=False),
    Column("needs_attention", Boolean, nullable=False),
    Column("epoch", Integer, nullable=False),  # the fencing token: each new owner raises it
    Column("write_no", Integer, nullable=False),  # of that owner's latest write; each claim picks where to start
    Column("held", Boolean, nullable=False),
    Column("due", Double),  # while held, the end of the lease; otherwise when a worker is next needed
    Column("lease_expired", Double),  # when the last owner's lease ran out, unless it was released
    Column("needs", Text),  # the name that a worker must have registered to go on
    Column("mail", Integer, nullable=False),  # how many rows it has in the inbox
    Column("updated", Double, nullable=False),
    Column("pruned", Boolean, nullable=False, server_default=false()),  # only its id and business keys are left
    sqlite_with_rowid=False,
)
Index("saga_sagas_uid", sagas.c.uid, unique=True)
Index("saga_sagas_due", sagas.c.due, postgresql_where=sagas.c.due.is_not(None), sqlite_where=sagas.c.due.is_not(None))
Index(
    "saga_sagas_attention",
    sagas.c.uid,
    postgresql_where=sagas.c.needs_attention,
    sqlite_where=sagas.c.needs_attention == 1,
)
# A post to its inbox makes a saga due, so one that is at rest has taken in everything that was ever said about it.
AT_REST = sagas.c.state.in_(SETTLED) & ~sagas.c.needs_attention & ~sagas.c.held & sagas.c.due.is_(None)


def _log(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("uid", _Name, primary_key=True),
        Column("seq", Integer, primary_key=True, autoincrement=False),
        Column("events", Text, nullable=False),  # a JSON array
        sqlite_with_rowid=False,
    )


history = _log("saga_history")  # written by the saga's owner alone, who replaces only a row that it wrote ahead
inbox = _log("saga_inbox")  # append-only, and unfenced: late replies, reports and verdicts, for the owner to take in

# Which operation a business key belongs to. `deliveries.py` keeps its marks here too.
keys = Table(
    "saga_keys",
    metadata,
    Column("digest", _Name, primary_key=True),  # of the scope and the key
    Column("uid", _Name, nullable=False),
    Column("operation", Text, nullable=False),
    sqlite_with_rowid=False,
)
Index("saga_keys_uid", keys.c.uid)

# Which sagas have joined an operation by its business key. A row stays for as long as its saga's id.
joins = Table(
    "saga_joins",
    metadata,
    Column("operation", _Name, primary_key=True),  # the owner's key
    Column("uid", _Name, primary_key=True),
    sqlite_with_rowid=False,
)
Index("saga_joins_uid", joins.c.uid)
# In place of an owner's key, for the sagas of release 0.1.0, which wrote no such rows.
UNINDEXED = "unindexed"  # this saga and all before it have yet to be read
UNREADABLE = "unreadable"  # this one could not be read

# The labels that a chat's model met in sagas that have been removed. They stay, since the chat can go on at any time.
chat_labels = Table(
    "saga_labels",
    metadata,
    Column("chat", _Name, primary_key=True),  # a digest of the start of its sagas' ids
    Column("label", _Name, primary_key=True),
    sqlite_with_rowid=False,
)

# The locks that unsettled sagas hold or wait for, in a queue for each resource. A saga removes its own.
lock_rows = Table(
    "saga_places",
    metadata,
    Column("queue", _Name, primary_key=True),  # a digest of the scope and the resource
    Column("uid", _Name, primary_key=True),
    Column("mode", _Name, primary_key=True),
    Column("ticket", BigInteger, nullable=False),  # the order within the queue. A reader has 0
    Column("waiting", Boolean, nullable=False),  # a call is waiting for it, unless it has been granted
    sqlite_with_rowid=False,
)
Index("saga_places_uid", lock_rows.c.uid)
Index("saga_places_order", lock_rows.c.queue, lock_rows.c.ticket)

TABLES = (version, *metadata.tables.values())
ADDED = {joins.name, chat_labels.name}  # the tables that version 0001 lacks
RENAMED = {"write_no", "lease_expired", "needs_attention"}  # the columns that had other names in it

# Always true, and no row is read for it. But a statement that has it fails once any of the tables has been dropped.
NONE_DROPPED = or_(text("1 = 1"), *(exists().select_from(it).correlate(None) for it in metadata.tables.values()))

# A view on PostgreSQL, for people's own queries, so its columns must stay. The subquery makes it read-only.
STATUS_VIEW = "saga_status"
STATUS = """
SELECT * FROM (
    SELECT id, uid, state, needs_attention, pruned, to_timestamp(updated) AS updated_at FROM {sagas}
) AS sagas
"""
