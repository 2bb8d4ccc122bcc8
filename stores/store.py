"""What both databases do alike. A subclass adds its clock, its locks and its batched write."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    QueuePool,
    Table,
    Text,
    bindparam,
    case,
    cast,
    create_engine,
    exc,
    literal,
    null,
    select,
    union_all,
    update,
)

from ..effects.outcomes import describe
from . import forks, migrate
from .codec import Event as Event
from .codec import Rows
from .codec import dumps as dumps
from .errors import LaterEvent, StoreError, Unreadable
from .fenced_write import Write
from .schema import AT_REST, VERSION, history, inbox, keys, sagas, version

log = logging.getLogger("saga")

_PASS_OVER = 30.0  # seconds for which a process leaves alone a saga that it cannot read
_PASS_OVER_MOST = 1000


def uid_at(time: float) -> str:
    """How the uids of the sagas that began then start."""
    return f"{int(time * 256_000):014x}"


@dataclass(slots=True)
class Stored:
    """A saga as the database has it."""

    id: str
    uid: str
    state: str
    epoch: int
    held: bool
    due: float | None
    lease_expired: float | None
    write_no: int = 0
    seq: int = 0
    events: list[Event] = field(default_factory=list)
    inbox: list[list[Event]] = field(default_factory=list)
    torn: bool = False  # rows of its history are missing or unreadable, so the rest would be misread
    unreadable: Unreadable | None = None  # why, if the rows are there
    owners: list[Stored] = field(default_factory=list)  # the sagas whose operations it joined, unless it was claimed


_HEAD = [sagas.c[name] for name in ("id", "uid", "state", "epoch", "held", "due", "lease_expired", "write_no")]
_BY = {name: select(*_HEAD).where(sagas.c[name] == bindparam("name")) for name in ("id", "uid")}
_AMONG = select(*_HEAD).where(sagas.c.uid.in_(bindparam("uids", expanding=True)))
_VERSION = select(version)
# Some sagas' rows, and the version of the schema that they were read under, in one round trip.
_LOGS = union_all(
    select(history, literal("history")).where(history.c.uid.in_(bindparam("uids", expanding=True))),
    select(inbox, literal("inbox")).where(inbox.c.uid.in_(bindparam("uids", expanding=True))),
    select(null(), literal(0), cast(version.c.version_num, Text), literal("version")),
)
_INBOX = (
    select(inbox.c.events)
    .where(inbox.c.uid == bindparam("uid"), inbox.c.seq > bindparam("after"))
    .order_by(inbox.c.seq)
)
_SET_ASIDE = {"needs_attention": True, "held": False, "due": None}
_POST = inbox.insert()


class Store(ABC):
    driver_error: type[Exception]
    app_engine: Engine | None = None  # the application's, if the store was opened from one

    def __init__(self, engine: Engine, *, schema: str | None = None, migrate: bool = True) -> None:
        self.engine = engine.execution_options(schema_translate_map={None: schema}) if schema else engine
        self.schema = schema
        self.name = engine.url.set(query={}).render_as_string(hide_password=True)
        self._may_migrate = migrate
        self.ready = False
        self.rows = Rows()
        self.first_unknown: Callable[[list[Event]], str | None] = lambda events: None  # set by whoever knows the events
        self.owners_named: Callable[[list[Event]], Collection[str]] = lambda events: ()  # likewise
        self._compiled: dict[Any, tuple[str, dict[str, Any]]] = {}
        self._passed_over: dict[str, float] = {}  # by uid: until when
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

    def translate(self, error: Exception) -> StoreError:
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        text = describe(" ".join(str(cause).split()) or type(cause).__name__)
        if password := self.engine.url.password:
            text = text.replace(f'"{password}"', "***")
        transient = isinstance(error, exc.TimeoutError) or self._is_transient(cause)
        if self.ready and not transient:  # a later migration may have removed what the statement names
            try:
                with suppress(exc.SQLAlchemyError, self.driver_error), self._connect() as connection:
                    self.check_version(connection)
            except StoreError as migrated:
                return migrated
        return StoreError(f"the journal at {self.name} cannot be used: {text}", transient)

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
        """The stored schema's version, or None if there is none. Refuses one from a later release."""
        with self._translated(), self._connect() as connection:
            return migrate.stored_version(connection, self.schema)

    def check_version(self, connection: Connection) -> None:
        """Raise if the schema has changed since `prepare`. Writes and loads make this check in their own statements."""
        migrate.require_current(connection.scalar(_VERSION))

    def version_if_any(self) -> str | None:
        """As `version`, but looking creates nothing, not even SQLite's file."""
        url = self.engine.url
        return None if url.get_backend_name() == "sqlite" and not Path(str(url.database)).exists() else self.version()

    @cached_property
    def user_engine(self) -> Engine:
        """For the application's SQL. Its pool has no limit, and is apart, so long transactions hold up no journal."""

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
            with self._preparing, self._transaction_on_any_schema() as connection:
                self._lock_schema(connection)
                if migrate.stored_version(connection, self.schema) != VERSION:
                    migrate.upgrade(connection, self.schema)
        self._read_clock()
        self.ready = True

    def load(self, name: str, by: str = "id") -> Stored | None:
        with self.connection() as connection:
            return self.load_on(connection, name, by)

    def load_on(self, connection: Connection, name: str, by: str = "id") -> Stored | None:
        found = self._fill(connection, connection.execute(_BY[by], {"name": name}).all())
        if found and found[0].torn:
            raise self._torn(found[0])
        return found[0] if found else None

    def load_many(self, uids: Collection[str]) -> list[Stored]:
        """Some may be torn."""
        with self.connection() as connection:
            return self._fill(connection, connection.execute(_AMONG, {"uids": list(uids)}).all())

    def starting_with(self, prefix: str, limit: int) -> list[Stored]:
        """Sagas by the start of their ids, which must end in `/`: all that are not at rest, and `limit` more."""
        among, latest = (sagas.c.id >= prefix, sagas.c.id < f"{prefix[:-1]}0"), sagas.c.updated.desc()
        recent = select(sagas.c.id).where(*among, AT_REST).order_by(latest).limit(limit).correlate(None)
        chosen = select(*_HEAD).where(*among, ~AT_REST | sagas.c.id.in_(recent)).order_by(AT_REST, latest)
        with self.connection() as connection:
            return self._fill(connection, connection.execute(chosen).all())

    def claim(self, id: str, lease: float, instead_of: Stored | None = None) -> Stored | None:
        """Become a saga's owner, unless it has a live one. `instead_of` ousts one that has written nothing since."""
        seen = (instead_of.epoch, instead_of.write_no) if instead_of else (-1, -1)
        claimed = self._claim(self._claims[0], name=id, lease=lease, seen_epoch=seen[0], seen_write=seen[1])
        return claimed[0] if claimed else None

    def claim_due(self, by: float, lease: float, limit: int, names: Collection[str]) -> list[Stored]:
        """Become the owner of sagas that were due `by` then, but not of those that need a name outside `names`."""
        while True:
            before, now = self._passed_over, self.now()
            skip = [uid for uid, until in before.items() if until > now]
            claimed = self._claim(self._claims[1], by=by, lease=lease, most=limit, names=list(names), skip=skip)
            if claimed or self._passed_over is before:
                return claimed

    def _claim(self, statement: Any, **parameters: Any) -> list[Stored]:
        self._read_clock()
        with self.connection() as connection:
            self.check_version(connection)  # even an idle worker must notice
            claimed = self._with_logs(connection, connection.execute(statement, parameters).all())
            for saga in (saga for saga in claimed if saga.torn):
                log.error("%s", self._torn(saga))
                ours = update(sagas).where(sagas.c.uid == saga.uid, sagas.c.epoch == saga.epoch)
                if saga.unreadable:  # the lease ends at once, for a process that can read it
                    connection.execute(ours.values(due=max(self.now(), parameters.get("by", 0.0)) + 0.001))
                    recent = list(self._passed_over.items())[-_PASS_OVER_MOST:]
                    self._passed_over = dict([*recent, (saga.uid, self.now() + _PASS_OVER)])
                else:
                    connection.execute(ours.values(_SET_ASIDE))
        return [saga for saga in claimed if not saga.torn]

    def _torn(self, saga: Stored) -> StoreError:
        if saga.unreadable:
            return type(saga.unreadable)(f"saga {saga.id!r} is left as it is: {saga.unreadable}")
        return StoreError(
            f"the journal at {self.name} has lost part of the history of saga {saga.id!r}, as a failover or a restore"
            f" can. Nothing more is sent for it. Settle it at its services, where its keys start with {saga.uid}"
        )

    @cached_property
    def _claims(self) -> list[Any]:
        now = self._exact_now()
        rows, free = select(sagas.c.id).where(~sagas.c.pruned), ~sagas.c.held | (sagas.c.due <= now)
        rows = rows.with_for_update(skip_locked=True)
        ousted = (sagas.c.epoch == bindparam("seen_epoch")) & (sagas.c.write_no == bindparam("seen_write"))
        named = rows.where(free | ousted, sagas.c.id == bindparam("name"))
        known = sagas.c.needs.is_(None) | sagas.c.needs.in_(bindparam("names", expanding=True))
        known &= sagas.c.uid.not_in(bindparam("skip", expanding=True))
        due = rows.where(free, sagas.c.due <= bindparam("by"), known).order_by(sagas.c.due).limit(bindparam("most"))
        take = update(sagas).values(write_no=0).returning(*_HEAD)
        take = take.values(
            epoch=sagas.c.epoch + 1,
            held=True,
            due=now + bindparam("lease"),
            lease_expired=case((sagas.c.held & free, sagas.c.due)),
        )
        return [take.where(self._among(chosen)) for chosen in (named, due)]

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

    def _fill(self, connection: Connection, rows: Sequence[Any]) -> list[Stored]:
        found = self._with_logs(connection, rows)
        for saga in found:
            if uids := self.owners_named(saga.events):
                saga.owners = self._with_logs(connection, connection.execute(_AMONG, {"uids": list(uids)}).all())
        return found

    def _with_logs(self, connection: Connection, rows: Sequence[Any]) -> list[Stored]:
        found = {row.uid: Stored(*row) for row in rows}
        logs = connection.execute(_LOGS, {"uids": list(found)}).all() if found else []
        for uid, seq, text, source in sorted(logs, key=lambda row: row[1]):
            if source == "version":
                migrate.require_current(text)
                continue
            saga = found[uid]
            try:
                events = self.unpack(text)
            except Unreadable as error:
                saga.torn, saga.unreadable = True, error.with_traceback(None)
                continue
            if source == "inbox":
                saga.inbox.append(events)
            else:
                saga.torn |= seq != saga.seq + 1
                saga.seq = seq
                saga.events += events
        return list(found.values())

    def post(self, uid: str, events: list[Event]) -> bool:
        """Append to a saga's inbox without fencing, and make the saga due. False if it was pruned.

        It goes on working after a later migration, so that the reply to a call in flight is not lost.
        """
        self.prepare()
        with self._transaction_on_any_schema() as connection:
            return self.post_on(connection, uid, events) is not None

    def post_on(self, connection: Connection, uid: str, events: list[Event], epoch: int | None = None) -> int | None:
        """Post in the caller's transaction, and return the row's number; with `epoch`, only under that token."""
        count = self._count_post if epoch is None else self._count_post.where(sagas.c.epoch == epoch, sagas.c.held)
        ours = {"schema_translate_map": {None: self.schema}}  # the caller may have set a map of its own
        seq: int | None = connection.scalar(count, {"saga": uid, "now": self.now()}, execution_options=ours)
        if seq is not None:
            row = {"uid": uid, "seq": seq, "events": self.rows.pack(events)}
            connection.execute(_POST, row, execution_options=ours)
        return seq

    def compile(self, statement: Any) -> tuple[str, dict[str, Any]]:
        """For the driver itself: the text and constants of a statement that is built once."""
        if statement not in self._compiled:
            where = {"schema_translate_map": {None: self.schema}, "render_schema_translate": True}
            compiled = statement.compile(dialect=self.engine.dialect, **(where if self.schema else {}))
            self._compiled[statement] = compiled.string, compiled.params
        return self._compiled[statement]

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
            return [self.unpack(text) for text in connection.scalars(_INBOX, {"uid": uid, "after": after})]

    def take_key(self, digest: str, uid: str, operation: str, instead_of: str | None = None) -> str:
        """Give a business key to an operation, if it is free or belongs to `instead_of`. Returns its holder."""
        with self.connection() as connection:
            row = {"digest": digest, "uid": uid, "operation": operation, "former": instead_of}
            return str(connection.scalar(self._take_key, row))

    @cached_property
    def _take_key(self) -> Any:
        insert = self.insert(keys)
        free = keys.c.operation == bindparam("former")
        changes = {name: case((free, insert.excluded[name]), else_=keys.c[name]) for name in ("uid", "operation")}
        return insert.on_conflict_do_update(index_elements=[keys.c.digest], set_=changes).returning(keys.c.operation)
