"""What is done to the processes and the database. The seed fixes the faults and their order, but not what they hit."""

from __future__ import annotations

import random
import time
from collections import Counter, deque

import psycopg

from .fleet import Fleet
from .plans import Settings
from .servers import Servers

KINDS = ("SIGKILL", "SIGSTOP", "dropped connections", "PostgreSQL restart", "standby promoted")
_LAG = 5  # sagas that finish while an asynchronous standby hears nothing
_OTHERS = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"


class Faults:
    """Each falls due when so many sagas have finished, so a slow machine gets as many as a fast one."""

    def __init__(self, settings: Settings, servers: Servers, fleet: Fleet) -> None:
        self._settings, self._servers, self._fleet = settings, servers, fleet
        self._rng = rng = random.Random(f"{settings.seed}/faults")
        self._places = settings.processes * settings.callers
        kinds = [kind for _ in range(0, settings.faults, len(KINDS)) for kind in rng.sample(KINDS, len(KINDS))]
        marks = sorted(rng.randint(1, max(settings.sagas - self._places, 1)) for _ in range(settings.faults))
        self.due = deque(zip(marks, kinds, strict=False))
        self.done: Counter[str] = Counter()
        self.connections = 0
        self._cut_at: int | None = None  # how many sagas had finished when the standby was cut off

    @property
    def limit(self) -> int:
        """How many sagas may begin before the next fault, so that there are some left for it to hit."""
        return min(self.due[0][0] + self._places, self._settings.sagas) if self.due else self._settings.sagas

    def inject(self) -> None:
        if self.due and self._fleet.finished >= self.due[0][0] and self._apply(self.due[0][1]):
            self.done[self.due.popleft()[1]] += 1

    def _apply(self, kind: str) -> bool:
        """Returns False if there is nothing to hit yet."""
        settings, rng = self._settings, self._rng
        if kind == "PostgreSQL restart":
            self._servers.primary.stop("immediate")
            time.sleep(rng.choice([0, rng.uniform(0, 1.5 * settings.lease)]))
            self._servers.primary.start()
            return True
        if kind == "standby promoted":
            return self._promote()
        if kind == "dropped connections":
            return self._drop()
        # Two stops in a row would be one stop, longer than the contracts allow for.
        rested = time.monotonic() - (settings.slack if kind == "SIGSTOP" else -settings.longest_stop)
        able = [process for process in self._fleet.processes if process.ready and process.stopped_until < rested]
        if not able:
            return False
        victim = rng.choice([process for process in able if process.sagas] or able)
        if kind == "SIGKILL":
            victim.kill()
        else:
            victim.stop(rng.uniform(1.25 * settings.lease, settings.longest_stop))
        return True

    def _promote(self) -> bool:
        fleet = self._fleet
        if self._settings.standby == "async":
            if self._cut_at is None:
                self._servers.cut_off_standby()
                self._cut_at = fleet.finished
            if fleet.finished < min(self._cut_at + _LAG, self.limit):
                return False
            self._cut_at = None
        self._servers.fail_over()
        return True

    def _drop(self) -> bool:
        with psycopg.connect(self._servers.primary.url, autocommit=True) as connection:
            pids = [pid for (pid,) in connection.execute(_OTHERS)]
            chosen = self._rng.sample(pids, self._rng.randint(len(pids) // 2, len(pids)))
            ended = connection.execute("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) AS pid", [chosen])
            count = sum(done for (done,) in ended)
        self.connections += count
        return count > 0
