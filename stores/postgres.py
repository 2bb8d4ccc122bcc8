"""The store on PostgreSQL. It keeps no session state, so it works behind a transaction pooler."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import psycopg
from pydantic_core import to_json
from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    Double,
    Engine,
    LargeBinary,
    QueuePool,
    Table,
    any_,
    cast,
    event,
    func,
    inspect,
    literal_column,
    select,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.schema import CreateSchema

from . import batch, encodings, migrate, patches, search_path, sockets, sqlstates
from .clock import ServerClock
from .durability import DURABLE, cover_lone_statements, limit_idling
from .errors import StoreError
from .fenced_write import HELD_UP, Write
from .notifications import Notifications, is_pooled
from .pipeline import Pipeline
from .schema import metadata, sagas
from .store import STORED_VERSION, Store

_NOW = cast(func.extract("epoch", func.clock_timestamp()), Double)
_MIGRATION_LOCK = 0x5A6A_0001
_OLDEST = 12  # the first with MATERIALIZED
_SENT = Write._fields[:-1]
_ID = itemgetter("id")


def require_recent_postgres(major: int) -> None:
    if major < _OLDEST:
        raise StoreError(f"the server is PostgreSQL {major}, and {_OLDEST} or later is needed. Upgrade it")


class PostgresStore(Store):
    driver_error = psycopg.Error
    clock: ServerClock
    _codec = "utf-8"  # Python's name for `encoding`

    def __init__(self, engine: Engine, *, schema: str | None = None, migrate: bool = True) -> None:
        event.listen(engine, "connect", self._adopt, insert=True)
        cover_lone_statements(engine)
        super().__init__(engine, schema=schema, migrate=migrate)
        self._autocommit = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self.engine = self.engine.execution_options(isolation_level="READ COMMITTED")
        self._pool = engine
        self._line: Pipeline | None = None
        self.clock = ServerClock()
        self.wakeups = Notifications(self)
        names = {
            t.name[5:]: psycopg.sql.Identifier(*filter(None, (schema, t.name))).as_string()
            for t in metadata.tables.values()
        }
        names["version"] = self.compile(STORED_VERSION)[0].replace("%%", "%")  # libpq takes % as it is
        self._statement = cache(lambda name: batch.statement(name).format(**names))

    def _adopt(self, connection: psycopg.Connection[Any], _: object) -> None:
        sockets.adopt(connection)
        try:
            require_recent_postgres(connection.info.server_version // 10000)
            encodings.adopt(connection, self.schema)
        except StoreError as error:
            connection.close()
            raise StoreError(f"the journal at {self.name} cannot be used: {error}") from None
        self.encoding, self._codec = encodings.setting(connection, "client_encoding"), connection.info.encoding

    def now(self) -> float:
        return self.clock.now()

    def _read_clock(self) -> None:
        self.clock.refresh(self._ask_the_time)

    def _ask_the_time(self) -> float:
        with self._translated(), self._connect() as connection:
            return float(connection.execute(select(_NOW)).scalar_one())

    def write(self, writes: Sequence[Write]) -> dict[str, int]:
        """One round trip, unless another transaction holds up a write. Halving the batch then finds which."""
        try:
            return self._write(writes)
        except psycopg.errors.LockNotAvailable:
            if any(write.if_free for write in writes):  # a queue that is locked must not hold up a lease
                return self.write([write.hindered() for write in writes])
            if len(writes) == 1:
                return {writes[0].uid: HELD_UP}
        half = len(writes) // 2
        return self.write(writes[:half]) | self.write(writes[half:])

    def _write(self, writes: Sequence[Write]) -> dict[str, int]:
        try:
            line = self._line or self._open()
            asked = time.monotonic()
            rows = self._send(line, writes)
            if not rows:  # each saga has another owner, or the schema has changed
                found = line.run(("version",))[0][0]
                migrate.require_current(found and found.decode())
        except psycopg.errors.LockNotAvailable:
            raise
        except BaseException as error:
            self._drop()
            if isinstance(error, psycopg.Error):
                raise self.translate(error) from None
            raise
        if rows:
            self.clock.set(float(rows[0][3]), asked)
        done = {row[0].decode() for row in rows if row[2] == b"t"}
        for write in writes:
            if write.if_free:
                write.if_free.done = write.uid in done
        return {row[0].decode(): int(row[1]) for row in rows}

    def _send(self, line: Pipeline, writes: Sequence[Write]) -> list[list[Any]]:
        """Sagas' rows are locked in order of id, and after the stripes."""
        first = writes[0]
        if len(writes) == 1 and not (first.begins or first.applied or first.replaces or first.if_free):
            values = list(self._row(first).values())[: batch.FIELDS]
            return line.run(("one", *[None if it is None else str(it).encode(self._codec) for it in values]))
        rows = [self._row(write) for write in writes]
        checks = " checks" * any(write.applied or write.replaces for write in writes)
        if not any(write.if_free for write in writes):
            return line.run(("many" + checks, self._json(sorted(rows, key=_ID))))
        name, given, stripes = batch.with_locks(writes, rows, self._escape)
        rows.sort(key=_ID)
        calls = ("lock", self._json(given), stripes.encode()), (name + checks,)
        if line.prepares:  # its session is our own, and reads committed rows
            return line.run(*calls, rows_of=1)
        try:
            return line.run(("begin",), *calls, ("commit",), rows_of=2)
        except psycopg.errors.LockNotAvailable:
            line.run(("rollback",))
            raise

    def _row(self, write: Write) -> dict[str, Any]:
        """Its names are escaped here, since an escape that is added to JSON would not be valid there."""
        row = dict(zip(_SENT, write, strict=False))
        row["id"], row["needs"] = self._escape(write.id), write.needs and self._escape(write.needs)
        return row

    def _escape(self, name: str) -> str:
        return encodings.escape(name, self._codec)

    def _json(self, value: object) -> bytes:
        return to_json(value).decode().encode(self._codec)

    def _open(self) -> Pipeline:
        """The writer's own connection, outside the pool, so that a full pool cannot hold up a lease."""
        self.prepare()
        with self._translated():
            self._pooled = self._pool.raw_connection()
        connection: Any = self._pooled.driver_connection
        self._pooled.detach()
        connection.autocommit = True
        self._line = line = Pipeline(connection, self._statement)
        if not is_pooled(connection):  # the plans can be kept
            connection.execute("SET enable_seqscan = off; SET jit = off")  # they must stay right as the tables grow
            connection.execute(
                "SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan"
            )
            line.prepares = True
        return line

    def _drop(self) -> None:
        line, self._line = self._line, None
        if line:
            line.connection.close()
            self._pooled.invalidate()

    def close(self) -> None:
        self.wakeups.flush()
        self._drop()
        for engine in self.engines:
            engine.dispose()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._line = None
        self.clock.after_fork()

    def translate(self, error: Exception) -> StoreError:
        found = super().translate(error)
        if "password authentication failed" in str(error):
            return StoreError(f"{found}. Check the password; in a URL, write its % as %25")
        return found

    def _user_pool(self) -> type[QueuePool]:
        return QueuePool  # a fork need not wait for these transactions, and they may be long

    def _lend(self, connection: Any) -> None:
        # The application's SQL may be slow, or wait for a lock, for as long as the server answers others.
        sockets.adopt(connection, self._answers)
        encodings.restore(connection)

    def _answers(self) -> bool:
        try:
            with self._translated(), self._connect() as connection:
                return connection.scalar(select(_NOW)) is not None
        except StoreError:
            return False

    def purge(self, *, changed: bool = True) -> None:
        """Dead rows and the WAL are the server's, and only its administrator can clear them."""

    def insert(self, table: Table) -> Any:
        return insert(table)

    def _among(self, chosen: Any) -> ColumnElement[bool]:
        # As an array, the locking subquery runs exactly once, whatever the planner thinks of the table.
        return sagas.c.id == any_(func.array(chosen.correlate(None).scalar_subquery()))

    def starts_with(self, column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
        return column.startswith(prefix, autoescape=True)  # which character sorts last depends on the encoding

    def verbatim(self, parameter: BindParameter[Any]) -> ColumnElement[str]:
        """Bytes are not converted, so the connection's own `client_encoding` makes no difference."""
        return func.convert_from(type_coerce(parameter, LargeBinary), literal_column(f"'{self.encoding}'"))

    def encode(self, name: str) -> bytes:
        return encodings.escape(name, self._codec).encode(self._codec)

    def at_once(self, now: Any) -> Any:
        return func.least(now, _NOW)  # `now()` errs ahead, by more after one round trip than after the next

    def _exact_now(self) -> ColumnElement[float]:
        return _NOW

    def _connect(self) -> Connection:
        return self._autocommit.connect()

    def _begin(self, connection: Connection, idle: float = 10.0) -> None:
        connection.exec_driver_sql(f"{limit_idling(idle)}; SELECT {DURABLE}")

    def serialize(self, connection: Connection, stripes: list[int]) -> None:
        connection.exec_driver_sql(batch.lock(stripes))

    def atomically(self, stripes: list[int], statements: Iterable[tuple[Any, dict[str, Any]]]) -> list[Any]:
        """In one round trip: statements that are sent as one text are one transaction."""
        with self.connection() as connection:
            driver: Any = connection.connection.driver_connection
            cursor, script = psycopg.ClientCursor(driver), []
            for statement, parameters in statements:
                text, constants = self.compile(statement)
                script.append(cursor.mogrify(text, constants | parameters))
            try:
                cursor.execute(
                    ";".join(["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", batch.lock(stripes), *script])
                )
            except BaseException:
                connection.invalidate()
                raise
            cursor.nextset()
            rows = []
            while cursor.nextset():
                rows += cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
            return rows

    def _lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if not self.schema:
            search_path.settle(connection)
        elif not inspect(connection).has_schema(self.schema):
            connection.execute(CreateSchema(self.schema))

    def _is_transient(self, error: BaseException) -> bool:
        return sqlstates.is_transient(error)

    def _after_error(self, error: BaseException) -> None:
        if getattr(error, "sqlstate", None) == sqlstates.READ_ONLY:  # each pool may have more on that server
            for engine in self.engines:
                patches.expire_connections(engine)
