"""A loopback TCP proxy to PostgreSQL, for tests and benchmarks. It counts round trips, and adds latency or faults.

    with Proxy(url) as proxy, Coordinator(proxy.url, effects) as coordinator:
        trips = proxy.count(lambda n: place_order(coordinator, f"order-{n}"))

A round trip is a client's sending after the server has spoken, on any one connection. So statements that are sent
together count once.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from sqlalchemy import make_url


def through(url: str, port: int) -> str:
    """The same database, reached at a loopback port."""
    return make_url(url).set(host="127.0.0.1", port=port).render_as_string(hide_password=False)


class Proxy:
    """Relays in a process of its own. `latency` is the seconds added to a round trip, and does not limit throughput."""

    url: str

    def __init__(self, url: str, latency: float = 0.0) -> None:
        self._server = url
        self._latency = latency
        self._lock = threading.Lock()
        self._final: list[int] = []  # the counts, once it is closed

    def __enter__(self) -> Self:
        server = make_url(self._server)
        arguments = [server.host or "127.0.0.1", str(server.port or 5432), str(self._latency)]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("_relay.py"), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C must leave the clients a way to shut down
        )
        self.url = through(self._server, self._answer()[0])
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._process:
            try:
                self._final = self._ask("count")
            finally:
                self._process.kill()

    @property
    def round_trips(self) -> int:
        """How many there have been so far, over all connections."""
        return (self._final or self._ask("count"))[0]

    def count(self, work: Callable[[int], object], runs: int = 7, warm_up: int = 7) -> int:
        """The round trips of one `work(n)`, where `n` is new each time, to make ids from.

        The warm-up opens connections and gets past psycopg's preparing of a statement at its sixth use. The median
        leaves out the runs that a worker's poll or a heartbeat fell into.
        """
        counts = []
        for n in range(warm_up + runs):
            before = self.round_trips
            work(n)
            counts.append(self.round_trips - before)
        return statistics.median_low(counts[warm_up:])

    def lose_connections(self, *, and_new_ones: bool = False) -> None:
        """The connections stay open and pass nothing, as behind a dead router."""
        self._ask("lose all" if and_new_ones else "lose open")

    def mend(self) -> None:
        """New connections work again. The lost ones stay lost."""
        self._ask("mend")

    def cut_next_commit(self, lose: Literal["request", "reply"]) -> None:
        """Drop the connection that carries the next COMMIT: before the server gets it, or after."""
        self._ask(f"cut {lose}")

    def hold_next(self, containing: bytes) -> None:
        """Keep the next request that has these bytes. Its client is cut off, and the server is not told."""
        self._ask(f"hold {containing.hex()}")

    def deliver_held(self) -> None:
        """Send that request on after all, and wait until the server answers."""
        self._ask("deliver")

    @property
    def cuts(self) -> int:
        """How many clients have been cut off in those two ways."""
        return (self._final or self._ask("count"))[1]

    def _ask(self, command: str) -> list[int]:
        assert self._process.stdin
        with self._lock:
            self._process.stdin.write(f"{command}\n".encode())
            return self._answer()

    def _answer(self) -> list[int]:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return [int(number) for number in line.split()]
        raise RuntimeError(f"the proxy's process ended with status {self._process.wait()}")
