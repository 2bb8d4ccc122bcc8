"""Our stand-in for a database server on which many transactions are open at once.

SQLite has one writer, so a real transaction cannot stay open while virtual time passes. A `Connection` keeps a list of
its writes instead. For each statement it repeats them in a real transaction, runs the statement, and rolls back. To
commit, it repeats them and commits. That gives READ COMMITTED, to which it adds PostgreSQL's locks on the sagas' rows.
"""

import sqlite3
from typing import NamedTuple

from sqlalchemy import NullPool, create_engine

from saga._engine.core.steps import Pause, Signal
from saga.stores import sessions

from ..process import LEASE

WEIGHTS = {
    "lost connection": 0.04,
    "deadlock in the database": 0.05,
    "failed commit": 0.15,
    "commit without a reply": 0.2,
    "commit that arrives late": 0.2,
    "server with no connection to spare": 0.05,
    "function that fails": 0.25,
    "freeze inside a transaction": 0.12,
}
_LOST = "Cannot operate on a closed database."  # the words by which SQLAlchemy knows a lost connection
_SETUP = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS app_rows (id INTEGER PRIMARY KEY, key TEXT NOT NULL, attempt INTEGER);
CREATE TEMP TRIGGER lock_new AFTER INSERT ON saga_sagas BEGIN SELECT lock_row(new.id); END;
CREATE TEMP TRIGGER lock_changed AFTER UPDATE ON saga_sagas BEGIN SELECT lock_row(new.id); END;
"""


class Statement(NamedTuple):
    sql: str
    parameters: tuple
    rows: list
    locks: list  # the ids of the sagas whose rows it wrote


def _transient(kind, text):
    error = kind(text)
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error


class Server:
    """What outlives a schedule: the real connection, and an engine that keeps its compiled statements."""

    database = None

    def __init__(self, url):
        self.locked = []
        self.real = sqlite3.connect(url.database, isolation_level=None)
        self.real.create_function("lock_row", 1, self.locked.append)
        self.real.executescript(_SETUP)
        self.engine = create_engine(url, creator=lambda: Connection(self.database), poolclass=NullPool)


class Database:
    def __init__(self, world, server):
        self.world, self.server, self.real, self.engine = world, server, server.real, server.engine
        self.real.execute("DELETE FROM app_rows")
        server.database = self
        self.client = None  # the process whose code is running
        self.open = []  # connections that are in a transaction
        self.ended = Signal()
        self._level = world.rng.choice((0.0, 0.3, 1.0, 1.0, 2.5))
        self._left = {name: world.rng.choice((0, 1, 2, 4)) for name in WEIGHTS}

    def strikes(self, name):
        world = self.world
        if world.faults.stopped or not self._left[name] or world.rng.random() >= self._level * WEIGHTS[name]:
            return False
        self._left[name] -= 1
        world.tally[name] += 1
        world.stir("fault: %s", name)
        return True

    def query(self, sql, *parameters):
        """Read what is committed."""
        return self.real.execute(sql, parameters).fetchall()

    def holder(self, id, besides=None):
        """The open transaction that has locked a saga's row. A commit that is on its way is waited for."""
        for connection in self.open.copy():
            if connection is not besides and any(id in write.locks for write in connection.writes):
                if not connection.committing:
                    return connection
                self.world.tally["wait for a commit on its way"] += 1
                connection.arrive()
        return None

    def until_one_ends(self):
        return Pause(None, self.ended, self.ended.count)

    def finish_commits(self):
        for connection in self.open.copy():
            connection.arrive()

    def disconnect(self, process):
        for connection in self.open.copy():
            if connection.process is process:
                connection.lose()

    def begin_with(self, writes):
        self.real.execute("BEGIN")
        for write in writes:
            rows = self.real.execute(write.sql, write.parameters).fetchall()
            assert rows == write.rows, f"the stand-in let someone past a lock: {write.sql} now gives {rows}"
        self.server.locked.clear()


class Connection(sqlite3.Connection):
    """Only its type is SQLite's."""

    isolation_level = None
    in_transaction = False

    def __init__(self, database):
        self.database, self.world, self.process = database, database.world, database.client
        if database.strikes("server with no connection to spare"):
            raise _transient(sqlite3.OperationalError, "sorry, too many clients already")
        self.writes, self._savepoints = [], []
        self.lost = self.committing = False

    def cursor(self):
        return Cursor(self)

    def create_function(self, *args, **kwargs):
        """SQLAlchemy adds some that nothing here calls."""

    def set_trace_callback(self, callback):
        """It guards against a COMMIT among the application's SQL, and there is none."""

    def run(self, sql, parameters):
        """Returns the statement's rows, the description of their columns, and how many rows it changed."""
        self._require_connected()
        verb, *words = sql.split()
        if verb == "BEGIN":
            self._begin()
        elif verb == "SAVEPOINT":
            self._savepoints.append(len(self.writes))
        elif verb == "RELEASE":
            self._savepoints.pop()
        elif verb == "ROLLBACK":
            assert words[0] == "TO", sql
            self.world.tally["rollback to a savepoint"] += 1
            del self.writes[self._savepoints[-1] :]
        else:
            return self._execute(sql, parameters)
        return [], None, -1

    def _begin(self):
        self.in_transaction, self.number = True, next(self.world.serial)
        self.database.open.append(self)
        self.world.log("%s begins transaction %s", self.process.name, self.number)
        if self.world.rng.random() < 0.4:  # otherwise it outlives its owner's lease, and only fencing stops it
            self._watch_idle(0)

    def _watch_idle(self, seconds):
        if seconds >= LEASE and self.in_transaction:
            self.world.tally["transaction of a frozen process timed out"] += 1
            self.lose()
        elif self.in_transaction:
            frozen = self.process.thaws_at > self.world.clock.now + 1
            self.world.clock.after(1.0, self._watch_idle, seconds + 1 if frozen else 0)

    def _execute(self, sql, parameters):
        database, real = self.database, self.database.real
        may_fail = self.in_transaction and sql != sessions._TEMPORARY  # part of opening, which a real driver repeats
        if may_fail and database.strikes("lost connection"):
            self.lose()
            self._require_connected()
        if may_fail and database.strikes("deadlock in the database"):
            raise _transient(sqlite3.OperationalError, "deadlock detected")
        while True:
            try:
                database.begin_with(self.writes)
                before, cursor = real.total_changes, real.cursor()
                statement = Statement(sql, parameters, cursor.execute(sql, parameters).fetchall(), [])
                statement.locks.extend(database.server.locked)
            finally:
                real.rollback()
            others = len(database.open)
            if any(database.holder(id, besides=self) for id in statement.locks):
                self.world.tally["lock timeout"] += 1
                raise _transient(sqlite3.OperationalError, "lock timeout")
            if len(database.open) == others:  # or else it waited for a commit, and must look again
                break
        if real.total_changes > before:
            assert self.in_transaction, f"a write outside its transaction: {sql}"
            self.writes.append(statement)
        return statement.rows, cursor.description, cursor.rowcount

    def commit(self):
        self._require_connected()
        if not self.in_transaction:
            return
        strikes = self.database.strikes
        if strikes("failed commit"):
            self.lose()
        elif strikes("commit that arrives late"):
            self.committing = self.lost = True
            self.world.clock.after(self.world.rng.choice((0.01, 0.5, 5.0)), self.arrive)
        else:
            self.committing, self.lost = True, strikes("commit without a reply")
            self.arrive()
        self._require_connected()

    def arrive(self):
        """Carry out its commit, if that was asked for."""
        if self.committing:
            with self.database.real:
                self.database.begin_with(self.writes)
            self._end("commits")
            self.world.on_commit()

    def rollback(self):
        self._require_connected()
        self._end("rolls back")

    def close(self):
        if not self.committing:
            self._end("is closed")

    def lose(self):
        self.lost = True
        if not self.committing:
            self._end("is lost")

    def _end(self, how):
        if self.in_transaction:
            self.world.stir("transaction %s %s", self.number, how)
            self.database.open.remove(self)
            self.database.ended.fire()
        self.in_transaction = self.committing = False
        self.writes, self._savepoints = [], []

    def _require_connected(self):
        if self.lost:
            raise _transient(sqlite3.ProgrammingError, _LOST)


class Cursor:
    description, rowcount, lastrowid = None, -1, None

    def __init__(self, connection):
        self.connection, self._rows = connection, iter(())

    def execute(self, script, parameters=()):
        for sql in script.split(";"):
            rows, self.description, self.rowcount = self.connection.run(sql, parameters)
            self._rows = iter(rows)

    def fetchone(self):
        return next(self._rows, None)

    def fetchall(self):
        return list(self._rows)

    def close(self):
        pass
