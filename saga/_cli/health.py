"""`saga worker --health`: whether a worker should be restarted, and whether it is at work, over HTTP.

A restart mends a dead or stuck loop, and never an outage. So a loop that has not turned counts as stuck only once the
journal has answered for a while without it.
"""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from .._runtime import Runtime
from .._threads import Threads, start_thread
from ..stores.errors import StoreError

_ANSWER_WITHIN = 0.5  # seconds. Kubernetes gives a probe one by default
_FRESH = 3.0  # seconds for which an answer from the journal stands
STUCK_AFTER = 30.0  # seconds for which the journal has answered, and the loop has not turned


class State(NamedTuple):
    text: str
    live: bool = True
    ready: bool = False


WORKING = State("working", ready=True)
NO_JOURNAL = State("waiting for the journal")
NO_TEMPORAL = State("waiting for Temporal")
DRAINING = State("draining")
OUTDATED = State("outdated: a later release has migrated the journal", live=False)
DEAD = State("dead: its loop has ended", live=False)
STUCK = State("stuck: the journal answers, and its loop does not turn", live=False)


class Loop(NamedTuple):
    """What a worker's loop says of itself."""

    running: bool
    turning: bool
    polled_at: float | None = None  # on the monotonic clock: when the journal last answered it
    connected: bool = True  # to Temporal, if it takes its work from there


class Health:
    def __init__(self, runtime: Runtime, stopping: Callable[[], bool]) -> None:
        self.loop: Callable[[], Loop] | None = None  # once there is a journal to work on
        self._runtime, self._stopping = runtime, stopping
        self._threads = Threads(1)
        self._asking: Future[None] | None = None
        self._answered_at = -math.inf
        self._suspect_since: float | None = None

    def state(self) -> State:
        loop = self.loop() if self.loop else None  # first, since a loop that ends for a reason gives that beforehand
        if self._runtime.outdated:
            return OUTDATED
        if self._stopping():
            return DRAINING
        if loop is None:
            return NO_JOURNAL
        if not loop.running:
            return DEAD
        answers, now = self._journal_answers(loop.polled_at), time.monotonic()
        since = self._suspect_since = (self._suspect_since or now) if answers and not loop.turning else None
        if since is not None and now - since >= STUCK_AFTER:
            return STUCK
        if not answers:
            return NO_JOURNAL
        if not loop.turning:
            return State("stalled: its loop has not turned lately")
        return WORKING if loop.connected else NO_TEMPORAL

    def _journal_answers(self, polled_at: float | None) -> bool:
        """A worker that is full does not poll, so then the journal is asked here."""
        if time.monotonic() - max(self._answered_at, polled_at or -math.inf) < _FRESH:
            return True
        asking = self._asking
        if asking is None or asking.done():
            asking = self._asking = self._threads.submit(self._ask)
        wait([asking], _ANSWER_WITHIN)
        return time.monotonic() - self._answered_at < _FRESH

    def _ask(self) -> None:
        try:
            if self._runtime.store.version_if_any() is not None:
                self._answered_at = time.monotonic()
        except StoreError:
            self._answered_at = -math.inf


def address(text: str) -> tuple[str, int]:
    """From `PORT` or `HOST:PORT`. With no host, only this machine can ask."""
    text = text.strip().removeprefix("http://").removesuffix("/")
    try:
        parts = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text}")
        if parts.port is not None and not (parts.path or parts.query or "@" in text):
            return parts.hostname or "127.0.0.1", parts.port
    except ValueError:
        pass
    raise ValueError("--health takes a port up to 65535, or a host and a port: 8081, or 0.0.0.0:8081 in a container")


def serve(health: Health, host: str, port: int) -> str:
    """Answer on a thread until the process ends. Returns the URL. Raises `OSError` if the address cannot be had."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(ConnectionError):  # the supervisor has stopped waiting
                super().handle()

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            if path in ("", "/live", "/ready"):
                state = health.state()
                code, text = 200 if (state.ready if path == "/ready" else state.live) else 503, state.text
            else:
                code, text = 404, "ask for /live or /ready"
            self.send_response_only(code)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(text) + 1))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(f"{text}\n".encode())

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            """A supervisor asks every few seconds."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    server = Server((host, port), Handler)
    start_thread("saga-health", server.serve_forever)
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
