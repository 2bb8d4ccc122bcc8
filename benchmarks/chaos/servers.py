"""A PostgreSQL primary and its streaming standby, which swap places at each failover."""

from __future__ import annotations

import time
from typing import Any

import psycopg

from benchmarks.postgres import Cluster

_PATIENCE = 120.0
_SETTINGS = {
    "fsync": True,
    "synchronous_commit": True,
    "wal_keep_size": "512MB",
    "wal_retrieve_retry_interval": "100ms",
}
_STREAMING = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = %s"
_REPLAYED = """
SELECT 1 WHERE pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn() OR EXISTS (
    SELECT FROM pg_stat_activity WHERE backend_type = 'startup' AND wait_event = 'RecoveryRetrieveRetryInterval')
"""
# What has been committed of each saga, apart from the renewals of its lease.
_PROGRESS = """
SELECT id, uid, epoch, mail, (SELECT max(seq) FROM saga_history h WHERE h.uid = s.uid),
    (SELECT count(*) FROM saga_keys k WHERE k.uid = s.uid)
FROM saga_sagas s
"""


def _ask(server: Cluster, query: Any, *parameters: Any) -> list[Any]:
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []


def _wait_for(server: Cluster, query: str, *parameters: Any) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not _ask(server, query, *parameters):
        if time.monotonic() > deadline:
            raise RuntimeError(f"no row came of {query} in {_PATIENCE:g} s:\n{server.log()[-2000:]}")
        time.sleep(0.05)


class Servers:
    """If they are `synchronous`, no commit is ever acknowledged without a standby, even just after a promotion."""

    def __init__(self, *, synchronous: bool) -> None:
        self._synchronous = synchronous
        settings = {**_SETTINGS, "synchronous_standby_names": "*" if synchronous else ""}
        self.primary, self.standby = Cluster(settings), Cluster(settings)
        self.lost: set[str] = set()
        """The ids of the sagas of which an asynchronous standby lacked a commit when it was promoted."""

    @property
    def url(self) -> str:
        """It names both, so a client finds whichever is the primary."""
        hosts = ",".join(f"127.0.0.1:{port}" for port in sorted((self.primary.port, self.standby.port)))
        return f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write"

    def start(self) -> None:
        self.primary.start()
        self._make_standby()

    def close(self) -> None:
        self.primary.close()
        self.standby.close()

    def _make_standby(self) -> None:
        self.standby.copy_from(self.primary)
        self.standby.start()
        self._wait_for_streaming()

    def _wait_for_streaming(self) -> None:
        _wait_for(self.primary, _STREAMING, "sync" if self._synchronous else "async")

    def cut_off_standby(self) -> None:
        """The primary goes on acknowledging commits that the standby will never get."""
        self._wait_for_streaming()
        _ask(self.standby, "ALTER SYSTEM SET primary_conninfo = ''")
        _ask(self.standby, "SELECT pg_reload_conf()")
        _wait_for(self.standby, "SELECT 1 WHERE NOT EXISTS (SELECT FROM pg_stat_wal_receiver)")

    def fail_over(self) -> None:
        """Crash the primary, promote the standby, and make the old primary's port a new standby's."""
        if self._synchronous:
            self._wait_for_streaming()  # one that is still catching up after a restart is not fit to promote
        self.primary.stop("immediate")
        kept = set() if self._synchronous else self._progress_of_standby()
        if _ask(self.standby, "SELECT pg_promote(true, %s)", int(_PATIENCE)) != [(True,)]:
            raise RuntimeError(f"the standby was not promoted:\n{self.standby.log()[-2000:]}")
        self.primary, self.standby = self.standby, self.primary
        if not self._synchronous:
            with Cluster(_SETTINGS, data_dir=self.standby.data_dir) as old:  # on a port that no client knows
                self.lost |= {row[0] for row in set(_ask(old, _PROGRESS)) ^ kept}
        self._make_standby()

    def _progress_of_standby(self) -> set[Any]:
        _wait_for(self.standby, _REPLAYED)
        has_journal = _ask(self.standby, "SELECT 1 WHERE to_regclass('saga_sagas') IS NOT NULL")
        return set(_ask(self.standby, _PROGRESS)) if has_journal else set()

    def lock_holders(self) -> list[str]:
        query = "SELECT DISTINCT coalesce(id, uid) FROM saga_places LEFT JOIN saga_sagas USING (uid)"
        return [id for (id,) in _ask(self.primary, query)]
