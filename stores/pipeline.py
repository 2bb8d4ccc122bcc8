"""Runs statements on one psycopg connection, several to a round trip, with none of a cursor's work.

It waits with psycopg's own generators, which are private, so that `sockets.py` watches these exchanges too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors, generators
from psycopg.pq import ConnStatus, ExecStatus

from .patches import Exchange

_FAILED = ExecStatus.FATAL_ERROR


class Pipeline:
    prepares = False

    def __init__(self, connection: psycopg.Connection[Any], statement: Callable[[str], str]) -> None:
        """`statement` gives the text that has a name."""
        self.connection, self._encoding, self._statement = connection, connection.info.encoding, statement
        self._prepared: set[str] = set()

    def run(self, *calls: tuple[Any, ...], rows_of: int = 0) -> list[list[Any]]:
        """Each call is a statement's name and its parameters. Returns the rows of one. All values are bytes."""
        wire = self.connection.pgconn
        for name, *_ in calls:
            if self.prepares and name not in self._prepared:
                wire.send_prepare(name.encode(), self._statement(name).encode(self._encoding))
                self._results()
                self._prepared.add(name)
        if piped := len(calls) > 1:
            wire.enter_pipeline_mode()
        for name, *parameters in calls:
            if self.prepares:
                wire.send_query_prepared(name.encode(), parameters)
            else:
                wire.send_query_params(self._statement(name).encode(self._encoding), parameters)
        if piped:
            wire.pipeline_sync()
        result = self._results()[rows_of]
        value, columns = result.get_value, range(result.nfields)
        return [[value(row, column) for column in columns] for row in range(result.ntuples)]

    def _results(self) -> list[Any]:
        results: list[Any] = self.connection.wait(_exchange(self.connection.pgconn))
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._encoding)
        return results


def _exchange(wire: Any) -> Exchange:
    """Send what is queued, and return the results. It ends a pipeline."""
    yield from generators.send(wire)
    found = list((yield from generators.fetch_many(wire)))
    while wire.pipeline_status and wire.status == ConnStatus.OK:
        found += yield from generators.fetch_many(wire)
        if found and found[-1].status == ExecStatus.PIPELINE_SYNC:
            wire.exit_pipeline_mode()
            found.pop()
    return found
