"""A stand-in for an outside service: another process, on loopback, that keeps a ledger and fails as it is told.

    with start() as service:
        service.script({"pay": Script(reply="paid", faults=["lost_reply"])})
        service.write("pay", "charge", {"cents": 900}, key="k1")  # takes effect, then raises NoAnswer
        service.ledger()

A request names its *intention*: the thing that the benchmark means to happen once. That selects the script and labels
the ledger, and protects nothing. Only a `key` stops a repeat, and only a `tag` lets `find` see a write.
Another process, such as one that is about to be killed, reaches the same service with `Client(service.port)`.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Fault:
    """What becomes of a request, and what its sender is told."""

    fate: Literal["now", "late", "twice", "unseen", "never", "fails"]
    """`late` runs, and `fails` is given up, after the script's delay. `unseen` runs now, hidden from `find` as long.
    `twice` runs now, and again after the delay."""
    answer: Literal["reply", "queued", "unavailable", "crashed", "hang_up"]


FAULTS = {
    "none": Fault("now", "reply"),
    "unavailable": Fault("never", "unavailable"),
    "lost_request": Fault("never", "hang_up"),
    "lost_reply": Fault("now", "hang_up"),
    "error_after_write": Fault("now", "crashed"),
    "late_arrival": Fault("late", "hang_up"),
    "repeated": Fault("twice", "reply"),
    "lagging_read": Fault("unseen", "hang_up"),
    "lagging_read_after_reply": Fault("unseen", "reply"),
    "queued": Fault("late", "queued"),
    "queued_then_failed": Fault("fails", "queued"),
    "dropped": Fault("never", "reply"),
}


@dataclass(frozen=True)
class Script:
    """How the service treats one intention. Without a script, a write succeeds and replies "ok"."""

    reply: Any = "ok"
    declines: bool = False
    """The reply, though sent with a 200, is a refusal: nothing takes effect."""
    faults: Sequence[str] = ()
    """Names from `FAULTS`, one for each of the first writes to arrive."""
    delay: float = 0.2
    ignores_keys: bool = False
    watched: bool = False
    """An outsider acts on the write as soon as it lands. The ledger shows that as the tool `reaction`."""

    def __post_init__(self) -> None:
        if unknown := [name for name in self.faults if name not in FAULTS]:
            raise ValueError(f"there is no fault {unknown[0]!r}; there are {', '.join(FAULTS)}")


@dataclass(frozen=True)
class Entry:
    """One write that took effect."""

    intention: str
    tool: str
    args: dict[str, Any]
    key: str | None
    tag: str | None


@dataclass(frozen=True)
class Answer:
    status: Literal["done", "queued", "failed", "absent"]
    reply: Any = None


class Unavailable(Exception):
    """A 503: the service did not look at the request."""


class NoAnswer(Exception):
    """A broken connection, a timeout or a 500: the request may have taken effect."""


class Client:
    """Holds no connection, so threads and processes can share it."""

    def __init__(self, port: int, timeout: float = 30) -> None:
        self.port = port
        self.timeout = timeout

    def script(self, scripts: Mapping[str, Script]) -> None:
        """Add scripts, by intention."""
        self._post("script", scripts={intention: asdict(script) for intention, script in scripts.items()})

    def read(self, intention: str) -> Any:
        """The scripted reply, with no fault and no effect."""
        return self._post("read", intention=intention)

    def write(
        self, intention: str, tool: str, args: Mapping[str, Any], *, key: str | None = None, tag: str | None = None
    ) -> Answer:
        """Answers `done` or `queued`, or raises. Of the writes that share a `key`, only the first to run counts.

        The key of a queued job answers `queued` until the job ends, and from then on `done` or `failed`.
        """
        return Answer(**self._post("write", intention=intention, tool=tool, args=dict(args), key=key, tag=tag))

    def find(self, tag: str) -> Answer:
        """What the service's read side knows of the writes with this tag. A declined write leaves no trace."""
        return Answer(**self._post("find", tag=tag))

    def ledger(self) -> list[Entry]:
        """The ground truth, in order of effect, once every delayed write has run."""
        time.sleep(self._post("backlog"))
        return [Entry(**entry) for entry in self._post("ledger")]

    def injected(self) -> Counter[str]:
        """How many writes met each fault."""
        return Counter(self._post("injected"))

    def _post(self, action: str, /, **fields: Any) -> Any:
        try:
            with closing(HTTPConnection(_HOST, self.port, timeout=self.timeout)) as connection:
                connection.request("POST", f"/{action}", json.dumps(fields).encode())
                response = connection.getresponse()
                body = json.loads(response.read())
        except (OSError, HTTPException) as error:
            raise NoAnswer(f"the service did not answer: {error}") from error
        if response.status >= 400:
            raise {503: Unavailable, 500: NoAnswer}.get(response.status, ValueError)(f"HTTP {response.status}: {body}")
        return body


@contextmanager
def start() -> Iterator[Client]:
    """Run a service with an empty ledger. It ends with the block, or with this process if that is killed."""
    command = [sys.executable, "-I", os.path.abspath(__file__)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            port = process.stdout.readline()
            if not port:
                raise RuntimeError(f"the stand-in service did not start (exit status {process.wait()})")
            yield Client(int(port))
        finally:
            process.kill()


_Response = tuple[int, Any] | None  # None hangs up


class _Books:
    """The service's state. Delays are settled against the clock at each request, so they hold under any load."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scripts: dict[str, Script] = {}
        self._arrivals: Counter[str] = Counter()
        self._injected: Counter[str] = Counter()
        self._ledger: list[Entry] = []
        self._by_key: dict[str, Answer] = {}
        self._by_tag: dict[str, tuple[float, Answer]] = {}  # each visible from that time
        self._delayed: list[tuple[float, Entry, Fault]] = []
        self._queued: set[str] = set()  # the keys of jobs that have not ended

    def handle(self, action: str, fields: dict[str, Any]) -> _Response:
        with self._lock:
            now = time.monotonic()
            while self._delayed and self._delayed[0][0] <= now:
                due, entry, fault = self._delayed.pop(0)
                if fault.answer == "queued":
                    self._queued.discard(entry.key)
                self._run(entry, due, fails=fault.fate == "fails")
            if action == "write":
                return self._write(Entry(**fields), now)
            return 200, self._ask(action, fields, now)

    def _ask(self, action: str, fields: dict[str, Any], now: float) -> Any:
        match action:
            case "script":
                return self._scripts.update({name: Script(**script) for name, script in fields["scripts"].items()})
            case "read":
                return self._script(fields["intention"]).reply
            case "find":
                visible, answer = self._by_tag.get(fields["tag"], (now, Answer("absent")))
                return asdict(answer if visible <= now else Answer("absent"))
            case "backlog":
                return self._delayed[-1][0] - now if self._delayed else 0
            case "ledger":
                return [asdict(entry) for entry in self._ledger]
            case "injected":
                return dict(self._injected)
        raise ValueError(f"there is no action {action!r}")

    def _script(self, intention: str) -> Script:
        return self._scripts.get(intention, Script())

    def _write(self, entry: Entry, now: float) -> _Response:
        script, arrival = self._script(entry.intention), self._arrivals[entry.intention]
        self._arrivals[entry.intention] += 1
        name = script.faults[arrival] if arrival < len(script.faults) else "none"
        fault, answer = FAULTS[name], Answer("done", script.reply)
        if name != "none":
            self._injected[name] += 1
        if script.ignores_keys:
            entry = replace(entry, key=None)
        if fault.fate in ("now", "twice", "unseen"):
            answer = self._run(entry, now + script.delay * (fault.fate == "unseen"))
        if fault.fate in ("late", "twice", "fails"):
            self._delayed.append((now + script.delay, entry, fault))
            self._delayed.sort(key=lambda delayed: delayed[0])
        match fault.answer:
            case "reply":
                return 200, asdict(answer)
            case "queued":
                if entry.key is not None:
                    self._queued.add(entry.key)
                self._show(entry, now, Answer("queued"))
                return 202, asdict(Answer("queued"))
            case "unavailable":
                return 503, "try again later"
            case "crashed":
                return 500, "internal error"
        return None

    def _run(self, entry: Entry, visible: float, *, fails: bool = False) -> Answer:
        if entry.key in self._queued:
            return Answer("queued")
        if entry.key is not None and entry.key in self._by_key:
            answer = self._by_key[entry.key]
        elif fails:
            answer = Answer("failed", "the queued job failed")
        else:
            answer = Answer("done", self._script(entry.intention).reply)
            if not self._script(entry.intention).declines:
                self._ledger.append(entry)
                if self._script(entry.intention).watched:
                    self._ledger.append(replace(entry, tool="reaction"))
        if entry.key is not None:
            self._by_key[entry.key] = answer
        if answer.status == "failed" or not self._script(entry.intention).declines:
            self._show(entry, visible, answer)
        elif entry.tag in self._by_tag:  # a job that was shown as queued has to end
            self._show(entry, visible, Answer("failed", answer.reply))
        return answer

    def _show(self, entry: Entry, visible: float, answer: Answer) -> None:
        """Tell the read side, where nothing replaces a write that is done."""
        if entry.tag is not None and self._by_tag.get(entry.tag, (0, Answer("absent")))[1].status != "done":
            self._by_tag[entry.tag] = (visible, answer)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self) -> None:
        super().__init__((_HOST, 0), _Handler)
        self.books = _Books()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        try:
            fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = self.server.books.handle(self.path.removeprefix("/"), fields)
        except (ValueError, TypeError, KeyError) as error:
            response = 400, repr(error)
        if response is None:
            return
        body = json.dumps(response[1]).encode()
        with suppress(ConnectionError):  # a client may be killed while it waits
            self.send_response_only(response[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


def _serve() -> None:
    server = _Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    with suppress(KeyboardInterrupt):
        sys.stdin.read()  # until the parent is gone


if __name__ == "__main__":
    _serve()
