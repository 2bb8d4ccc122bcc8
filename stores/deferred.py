"""Holds back the journal's statements, and sends them with the application's next one, in libpq's pipeline mode.

psycopg's own pipelines wait for BEGIN, and cannot be left open between two statements of someone else's. So this uses
private parts of psycopg. The tests in `tests/transactions/test_round_trips.py` fail when one changes.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg import generators
from psycopg.pq import ExecStatus, TransactionStatus

from .patches import Exchange

T = TypeVar("T")
Statement = tuple[bytes, Sequence[bytes | None] | None]  # its text, with $1 and so on, and its parameters

_IDLE, _ERROR, _SYNC = TransactionStatus.IDLE, ExecStatus.FATAL_ERROR, ExecStatus.PIPELINE_SYNC
# A pipeline takes neither a script of several statements nor COPY.
_ONE_STATEMENT = re.compile(r"\s*(?:select|insert|update|delete|merge|with|set|savepoint)\b[^;]*+[;\s]*", re.IGNORECASE)
# psycopg goes by these when it writes a statement or reads its rows, and would hear of a change too late.
_FORMATS = (b"client_encoding", b"standard_conforming_strings", b"DateStyle", b"IntervalStyle", b"TimeZone")


class Deferred:
    """The statements that wait on one connection. Whatever is done on it next, they go first.

    If one of them fails, the connection is closed. Its transaction lacks a guard or a savepoint, and must not go on.
    """

    has_answered = False  # the server has run a statement that was sent through this
    _carrier: int | None = None  # the thread whose statement is about to share the round trip
    _pinger: int | None = None

    def __init__(self, driver: Any) -> None:
        self._driver, self._pgconn, self._wait = driver, driver.pgconn, driver.wait
        self._formats = self._current_formats()
        self.encoding: str = driver.info.encoding  # before any call has changed it
        self.statements: list[Statement] = []
        self._unread = 0  # how many of them are in libpq's queue, or await their results
        driver.wait = self._send_and_wait

    @classmethod
    def of(cls, driver: Any) -> Deferred:
        """For a connection that is idle."""
        if not hasattr(driver, "saga_deferred"):
            driver.saga_deferred = cls(driver)
        found: Deferred = driver.saga_deferred
        return found

    def _current_formats(self) -> list[bytes | None]:
        return list(map(self._pgconn.parameter_status, _FORMATS))

    @property
    def formats_have_changed(self) -> bool:
        """If so, a statement that changes them back must be sent at once."""
        return self._current_formats() != self._formats

    def add(self, statements: Iterable[str]) -> None:
        """A transaction is begun for them, if there is none."""
        if not self.statements and self._pgconn.transaction_status == _IDLE:
            self.statements.append((self._driver._get_tx_start_command(), None))
        encoding = self._driver.info.encoding
        self.statements += [(statement.encode(encoding), None) for statement in statements]

    def send(self) -> None:
        if self.statements:
            with self._driver.lock:
                self._send()

    def _send(self) -> None:
        self._queue()
        try:
            self._read_ahead()
        finally:
            self._end()

    def send_with(self, statements: Sequence[Statement]) -> list[Any]:
        """Returns the results of those given. After an error the server skips the rest, and the connection stays."""
        with self._driver.lock:
            self.statements += statements
            self._queue()
            try:
                self._pgconn.pipeline_sync()
                results: list[Any] = self._wait(self._results())
            finally:
                self._end()
        return results[-len(statements) :]

    def carry(self, script: str, execute: Callable[[], T]) -> T:
        """Run a cursor's `execute`. If it can, it shares its round trip with these statements, or with its BEGIN."""
        driver = self._driver
        if not (
            (self.statements or (self._pgconn.transaction_status == _IDLE and not driver.autocommit))
            and _ONE_STATEMENT.fullmatch(script)
            and not self._pgconn.pipeline_status
            and driver.prepare_threshold is None
        ):
            return execute()
        self.add(())
        self._carrier = threading.get_ident()
        try:
            return execute()
        finally:
            self._carrier = None

    def ping(self) -> None:
        """From any thread. It leaves the statements to the thread that can deal with their failure."""
        self._pinger = threading.get_ident()
        try:
            self._driver.execute("")
        finally:
            self._pinger = None

    def _send_and_wait(self, exchange: Exchange, *args: Any, **kwargs: Any) -> Any:
        """In place of the driver's `wait`, through which it does everything, with its lock held."""
        if self.statements and (thread := threading.get_ident()) != self._pinger:
            if thread == self._carrier:
                return self._send_ahead_of(exchange)
            self._send()
        return self._wait(exchange, *args, **kwargs)

    def _send_ahead_of(self, exchange: Exchange) -> Any:
        self._queue()
        try:
            return self._wait(exchange)  # in which `Carrier` calls `_read_ahead`
        except Exception:
            if self._unread and not self._driver.closed:  # it was never sent, as when a parameter cannot be adapted
                self._read_ahead()
            raise
        finally:
            self._end()

    def _queue(self) -> None:
        statements, self.statements = self.statements, []
        try:
            self._pgconn.enter_pipeline_mode()
            for text, parameters in statements:
                self._pgconn.send_query_params(text, parameters)
            self._unread = len(statements)
        except BaseException:
            self._pgconn.finish()
            raise

    def _read_ahead(self) -> None:
        """Send all that is queued, and take the results of the deferred statements out of the way."""
        try:
            self._pgconn.pipeline_sync()
            self._wait(self._results())
        except BaseException:
            self._pgconn.finish()
            raise

    def _results(self) -> Exchange:
        yield from generators.send(self._pgconn)
        results: list[Any] = []
        while len(results) < self._unread:
            result = ((yield from generators.fetch_many(self._pgconn)) or _lost())[0]
            if result.status == _ERROR:
                self._unread = 0
                raise psycopg.errors.error_from_result(result, encoding=self._driver.info.encoding)
            results.append(result)
            self.has_answered = True
        self._unread = 0
        return results

    def _end(self) -> None:
        """Leave pipeline mode, or else close the connection."""
        was_interrupted, self._unread, has_ended = self._unread, 0, False
        try:
            with suppress(psycopg.Error):  # its next use finds it closed
                if not was_interrupted:
                    self._wait(self._until_sync())
                    self._pgconn.exit_pipeline_mode()
                    has_ended = True
        finally:
            if not has_ended:
                self._pgconn.finish()

    def _until_sync(self) -> Exchange:
        while ((yield from generators.fetch_many(self._pgconn)) or _lost())[-1].status != _SYNC:
            pass


class Carrier:
    """A base for the class of a cursor whose `execute` is given to `Deferred.carry`."""

    connection: Any

    def _execute_send(self, query: Any, **options: Any) -> None:
        base: Any = super()
        deferred: Deferred = self.connection.saga_deferred
        if deferred._unread:
            base._execute_send(query, **options | {"force_extended": True})
            deferred._read_ahead()
        else:
            base._execute_send(query, **options)


def _lost() -> NoReturn:
    raise psycopg.OperationalError("the connection was lost")
