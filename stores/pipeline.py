"""Runs statements on one psycopg connection, several to a round trip, with none of a cursor's work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.pq import ExecStatus

from . import patches


class Pipeline:
    prepares = False

    def __init__(self, connection: psycopg.Connection[Any], statements: Mapping[str, str]) -> None:
        self.connection, self._encoding = connection, connection.info.encoding
        self._statements = {name: text.encode(self._encoding) for name, text in statements.items()}
        self._prepared: set[str] = set()

    def run(self, *calls: tuple[Any, ...]) -> list[list[list[Any]]]:
        """Each call is a statement's name and its parameters. Returns each one's rows. All values are bytes."""
        wire = self.connection.pgconn
        for name, *_ in calls:
            if self.prepares and name not in self._prepared:
                wire.send_prepare(name.encode(), self._statements[name])
                self._results()
                self._prepared.add(name)
        if piped := len(calls) > 1:
            wire.enter_pipeline_mode()
        for name, *parameters in calls:
            if self.prepares:
                wire.send_query_prepared(name.encode(), parameters)
            else:
                wire.send_query_params(self._statements[name], parameters)
        if piped:
            wire.pipeline_sync()
        return [[[it.get_value(r, c) for c in range(it.nfields)] for r in range(it.ntuples)] for it in self._results()]

    def _results(self) -> list[Any]:
        results = patches.results(self.connection)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise patches.error_of(result, self._encoding)
        return results
