"""What both databases do alike. A subclass adds its clock, its locks and its batched write."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    Engine,
    QueuePool,
    Table,
    bindparam,
    case,
    create_engine,
    exc,
    select,
    update,
)

from ..effects.outcomes import describe
from . import forks, migrate, tokens
from .claims import Claims
from .clock import Clock
from .codec import Event as Event
from .codec import Rows
from .codec import dumps as dumps
from .errors import LaterEvent, StoreError
from .fenced_write import InboxRow, Write
from .heads import Head, Heads
from .schema import AT_REST, NONE_DROPPED, VERSION, inbox, keys, sagas, version
from .stored import AMONG, HEAD, fill, why_torn
from .stored import Stored as Stored
from .wakeups import Wakeups


def uid_at(time: float) -> str:
    """How the uids of the sagas that began then start."""
    return f"{int(time * 256_000):014x}"


_BY = {name: select(*HEAD).where(sagas.c[name] == bindparam("name")) for name in ("id", "uid")}
STORED_VERSION = select(version).where(NONE_DROPPED)
_INBOX = (
    select(inbox.c.events)
    .where(inbox.c.uid == bindparam("uid"), inbox.c.seq > bindparam("after"))
    .order_by(inbox.c.seq)
)
_POST = inbox.insert()


class Store(ABC):
    driver_error: type[Exception]
    clock: Clock
    encoding = "UTF8"  # in which names are stored. It is known once the store has connected
    app_engine: Engine | None = None  # the application's, if the store was opened from one

    def __init__(self, engine: Engine, *, schema: str | None = None, migrate: bool = True) -> None:
        self.engine = engine.execution_options(schema_translate_map={None: schema}) if schema else engine
        self.schema = schema
        self.name = engine.url.set(query={}).render_as_string(hide_password=True)
        self._may_migrate = migrate
        self.ready = False
        self.rows = Rows()
        self.wakeups = Wakeups(self)
        self.first_unknown: Callable[[list[Event]], str | None] = lambda events: None  # set by whoever knows the events
        self.owners_named: Callable[[list[Event]], Collection[str]] = lambda events: ()  # likewise
        self.ends_early: Callable[[str, list[Event]], bool] = lambda state, events: False  # likewise
        self._compiled: dict[Any, tuple[str, dict[str, Any]]] = {}
        self._preparing = threading.Lock()
        self.engines = [engine]  # each has a pool to close, and to replace in a forked child
        forks.in_child[self] = type(self)._after_fork

    def _after_fork(self) -> None:
        self._preparing = threading.Lock()
        for attribute in vars(Store).values():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = threading.RLock()  # it has one until Python 3.12
        for engine in self.engines:
            forks.inherited.append(engine.pool)
            engine.pool = engine.pool.recreate()

    @abstractmethod
    def now(self) -> float:
        """The database's clock, without a round trip."""

    @abstractmethod
    def write(self, writes: Sequence[Write]) -> dict[str, int]:
        """Commit a batch, of one write a saga. Maps each uid whose fencing token held to the size of its inbox."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def purge(self, *, changed: bool = True) -> None:
        """Clear the bytes of deleted and replaced rows from the database's files, where a client can."""

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """The dialect's INSERT, which has ON CONFLICT."""

    @abstractmethod
    def _read_clock(self) -> None:
        """Correct `now`, if that was not done lately."""

    @abstractmethod
    def _exact_now(self) -> ColumnElement[float]: ...

    @abstractmethod
    def _connect(self) -> Connection:
        """A connection on which each statement commits by itself."""

    @abstractmethod
    def _begin(self, connection: Connection, idle: float = 10.0) -> None:
        """Open a transaction for writing. Where it can, the database ends one that is `idle` for so many seconds."""

    @abstractmethod
    def serialize(self, connection: Connection, stripes: list[int]) -> None:
        """Until this transaction ends, hold up others that name any of these numbers, which are in order."""

    def atomically(self, stripes: list[int], statements: Iterable[tuple[Any, dict[str, Any]]]) -> list[Any]:
        """Run statements in one transaction, after `serialize`, and return all their rows.

        Each sees what was committed before it began. They must be constants, whose parameters are plain values.
        """
        with self.transaction() as connection:
            self.serialize(connection, stripes)
            results = (connection.execute(*statement) for statement in statements)
            return [row for result in results if result.returns_rows for row in result]

    @abstractmethod
    def _lock_schema(self, connection: Connection) -> None: ...

    @abstractmethod
    def _is_transient(self, error: BaseException) -> bool: ...

    @abstractmethod
    def _after_error(self, error: BaseException) -> None:
        """Give the next try a chance, after an error of the driver's."""

    def translate(self, error: Exception) -> StoreError:
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        self._after_error(cause)
        text = describe(" ".join(str(cause).split()) or type(cause).__name__)
        if password := self.engine.url.password:
            text = text.replace(f'"{password}"', "***")
        transient = isinstance(error, exc.TimeoutError) or self._is_transient(cause)
        if not transient and (changed := self._schema_change()):
            return changed
        return StoreError(f"the journal at {self.name} cannot be used: {text}", transient)

    def explain(self, error: Exception) -> StoreError | None:
        """The error to raise in place of one from the application's own connection, if our tables are its cause."""
        # Each driver and framework has a class of its own with this name. An outage must not wait for another look.
        missing = any(kind.__name__ == "ProgrammingError" for kind in type(error).__mro__)
        return self._schema_change() if missing or "no such table" in str(error) else None

    def _schema_change(self) -> StoreError | None:
        """After a statement has failed: the error to raise, if a migration has removed what it may have named."""
        if self.ready:
            try:
                with suppress(exc.SQLAlchemyError, self.driver_error), self._connect() as connection:
                    migrate.require_current(migrate.stored_version(connection, self.schema, seen_before=True))
            except StoreError as changed:
                return changed
        return None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (exc.SQLAlchemyError, self.driver_error) as error:
            raise self.translate(error) from None

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        self.prepare()
        with self._translated(), self._connect() as connection:
            yield connection

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._transaction_on_any_schema() as connection:
            if self.ready:
                self.check_version(connection)
            yield connection

    @contextmanager
    def _transaction_on_any_schema(self) -> Iterator[Connection]:
        with self._translated(), self.engine.begin() as connection:
            self._begin(connection)
            yield connection

    def version(self) -> str | None:
        """The stored schema's version, or None if there never was one. Refuses a later one, or one with tables lost."""
        with self._translated(), self._connect() as connection:
            return migrate.stored_version(connection, self.schema, seen_before=self.ready)

    def check_version(self, connection: Connection) -> None:
        """Raise if the schema has changed since `prepare`. Writes and loads make this check in their own statements."""
        migrate.require_current(connection.scalar(STORED_VERSION))

    def version_if_any(self) -> str | None:
        """As `version`, but looking creates nothing, not even SQLite's file."""
        url = self.engine.url
        return None if url.get_backend_name() == "sqlite" and not Path(str(url.database)).exists() else self.version()

    @cached_property
    def user_engine(self) -> Engine:
        """For the application's SQL. Its pool is apart, so long transactions hold up no journal. Slots bound it."""

        def connect() -> Any:
            pooled = self.engine.raw_connection()
            connection = pooled.dbapi_connection
            pooled.detach()
            self._lend(connection)
            return connection

        options = {"poolclass": self._user_pool(), "pool_size": 16, "max_overflow": -1, "pool_use_lifo": True}
        self.engines.append(engine := create_engine(self.engine.url, creator=connect, **options))
        return engine

    @abstractmethod
    def _user_pool(self) -> type[QueuePool]: ...

    @abstractmethod
    def _lend(self, connection: Any) -> None:
        """Make one of the journal's connections fit for the application's SQL."""

    def prepare_beside(self, connection: Connection) -> None:
        """`prepare`, for a caller whose own transaction may hold SQLite's one write lock."""
        if self.ready:
            return
        locking = getattr(connection.connection.driver_connection, "in_transaction", False) is True
        if not (locking and self._may_migrate):
            self.prepare()
        elif migrate.stored_version(connection, None) != VERSION:
            migrate.upgrade(connection, None)

    def prepare(self) -> None:
        """On first use, check the schema, and create or upgrade it. Any number of processes may do so at once."""
        if self.ready:
            return
        found = self.version()
        if found != VERSION:
            if not self._may_migrate:
                raise StoreError(
                    f"the journal at {self.name} has {f'schema version {found}' if found else 'no schema'}, and this"
                    f" release needs version {VERSION}. This process does not migrate it: run `saga migrate`"
                )
            with self.migrating() as connection:
                if migrate.stored_version(connection, self.schema) != VERSION:
                    migrate.upgrade(connection, self.schema)
        else:
            with self._translated(), self._connect() as connection:
                migrate.warn_of_missing_indexes(connection, self.schema)
        self._read_clock()
        self.ready = True

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        """A transaction that holds the migration lock."""
        with self._preparing, self._transaction_on_any_schema() as connection:
            self._lock_schema(connection)
            yield connection

    def load(self, name: str, by: str = "id", *, even_torn: bool = False) -> Stored | None:
        with self.connection() as connection:
            return self.load_on(connection, name, by, even_torn=even_torn)

    def load_on(self, connection: Connection, name: str, by: str = "id", *, even_torn: bool = False) -> Stored | None:
        """Raises for a saga that cannot be read here, and unless `even_torn` for one that has lost rows."""
        found = fill(self, connection, connection.execute(_BY[by], {"name": name}).all())
        if found and found[0].torn and (found[0].unreadable or not even_torn):
            raise why_torn(self, found[0])
        return found[0] if found else None

    def load_many(self, uids: Collection[str]) -> list[Stored]:
        """Some may be torn."""
        with self.connection() as connection:
            return fill(self, connection, connection.execute(AMONG, {"uids": list(uids)}).all())

    def starting_with(self, prefix: str, limit: int) -> list[Stored]:
        """Sagas by the start of their ids, which ends in `/` or `-`: all that are not at rest, and `limit` more."""
        beyond = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        among, latest = (sagas.c.id >= prefix, sagas.c.id < beyond), sagas.c.updated.desc()
        recent = select(sagas.c.id).where(*among, AT_REST).order_by(latest).limit(limit).correlate(None)
        chosen = select(*HEAD).where(*among, ~AT_REST | sagas.c.id.in_(recent)).order_by(AT_REST, latest)
        with self.connection() as connection:
            return fill(self, connection, connection.execute(chosen).all())

    @cached_property
    def heads(self) -> Heads:
        return Heads(self)

    def load_heads(self, heads: Sequence[Head]) -> list[Stored]:
        """For reading only: what they say of leases is left out."""
        rows = [(it.id, it.uid, it.state, it.epoch, False, None, None, it.write_no, it.mail) for it in heads]
        with self.connection() as connection:
            return fill(self, connection, rows)

    def claim(self, id: str, lease: float, instead_of: Stored | None = None) -> Stored | None:
        """Become a saga's owner, unless it has a live one. `instead_of` ousts one that has written nothing since."""
        return self._claims.named(id, lease, instead_of)

    def claim_due(self, by: float, lease: float, limit: int, names: Collection[str], token: str = "") -> list[Stored]:
        """Become the owner of sagas that were due `by` then, and whose `needs` this process meets."""
        return self._claims.due(by, lease, limit, names, token)

    @cached_property
    def _claims(self) -> Claims:
        return Claims(self)

    def _among(self, chosen: Any) -> ColumnElement[bool]:
        return sagas.c.id.in_(chosen.correlate(None))

    def unpack(self, row: str) -> list[Event]:
        """The events in a row of the history or the inbox. Raises `Unreadable` sooner than let them be misread."""
        events = self.rows.unpack(row)
        if unknown := self.first_unknown(events):
            raise LaterEvent(
                f"it has {unknown}, which a later release of staged-saga wrote. Upgrade staged-saga here, or leave it"
                " to a process that has been upgraded"
            )
        return events

    def post(self, uid: str, events: list[Event]) -> bool:
        """Append to a saga's inbox without fencing, and make the saga due. False if it was pruned.

        It goes on working after a later migration, so that the reply to a call in flight is not lost.
        """
        self.prepare()
        with self._transaction_on_any_schema() as connection:
            posted = self.post_on(connection, uid, events) is not None
        self.wakeups.send()
        return posted

    def post_on(
        self, connection: Connection, uid: str, events: list[Event], epoch: int | None = None, write_no: int = 0
    ) -> int | None:
        """Post in the caller's transaction, and return the row's number.

        With `epoch`, only under that fencing token, and only if the owner's write `write_no` has not been lost.
        """
        count = self._count_post if epoch is None else self._count_post.where(*tokens.fence(epoch, write_no))
        ours = migrate.within(self.schema)  # the caller may have set a map of its own
        seq: int | None = connection.scalar(count, {"saga": uid, "now": self.now()}, execution_options=ours)
        if seq is not None:
            text = events.text if isinstance(events, InboxRow) else self.rows.pack(events)
            row = {"uid": uid, "seq": seq, "events": text}
            connection.execute(_POST, row, execution_options=ours)
        return seq

    def compile(self, statement: Any) -> tuple[str, dict[str, Any]]:
        """For the driver itself: the text and constants of a statement that is built once."""
        if statement not in self._compiled:
            where = {"schema_translate_map": {None: self.schema}, "render_schema_translate": True}
            compiled = statement.compile(dialect=self.engine.dialect, **(where if self.schema else {}))
            self._compiled[statement] = compiled.string, compiled.params
        return self._compiled[statement]

    def starts_with(self, column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
        """A condition that reads one range of the column's index."""
        return (column >= prefix) & (column < prefix + chr(0x10FFFF))

    def verbatim(self, parameter: BindParameter[Any]) -> ColumnElement[str]:
        """Stands for a name that `encode` has prepared, in a statement for a connection of the application's."""
        return parameter

    def encode(self, name: str) -> str | bytes:
        return name

    def at_once(self, now: Any) -> Any:
        """The `due` of work that any process must find due from here on, given this one's reading of the clock."""
        return now

    @cached_property
    def _count_post(self) -> Any:
        due = case((sagas.c.held, sagas.c.due), else_=self.at_once(bindparam("now", type_=sagas.c.due.type)))
        count = update(sagas).where(sagas.c.uid == bindparam("saga"), ~sagas.c.pruned)
        return count.values(mail=sagas.c.mail + 1, needs=None, due=due).returning(sagas.c.mail)

    def read_inbox(self, uid: str, after: int) -> list[list[Event]]:
        with self.connection() as connection:
            texts = connection.scalars(_INBOX, {"uid": uid, "after": after})
            return [InboxRow(self.unpack(text), text) for text in texts]

    def take_key(self, digest: str, uid: str, operation: str, instead_of: str | None = None) -> str:
        """Give a business key to an operation, if it is free or belongs to `instead_of`. Returns its holder."""
        with self.connection() as connection:
            row = {"digest": digest, "uid": uid, "operation": operation, "former": instead_of}
            return str(connection.scalar(self._take_key, row))

    def has_key(self, digest: str) -> bool:
        with self.connection() as connection:
            return connection.scalar(select(keys.c.uid).where(keys.c.digest == digest)) is not None

    @cached_property
    def _take_key(self) -> Any:
        insert = self.insert(keys)
        free = keys.c.operation == bindparam("former")
        changes = {name: case((free, insert.excluded[name]), else_=keys.c[name]) for name in ("uid", "operation")}
        return insert.on_conflict_do_update(index_elements=[keys.c.digest], set_=changes).returning(keys.c.operation)
