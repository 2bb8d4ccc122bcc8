"""Stand-ins for an airline, a hotel, a payment gateway and a mailer, over HTTP on loopback.

They keep a ledger of their own and know nothing of sagas. A fault strikes the first payment.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from enum import Enum, auto
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

HOST = "127.0.0.1"
FIRST_STATUS = {"flight": "booked", "hotel": "held", "payment": "charged", "email": "sent"}
_QUEUE_TIME = 0.2


class Fault(Enum):
    LOSE_REPLY = auto()  # charge, and hang up
    STALL = auto()  # charge, and never answer
    FAIL_IN_QUEUE = auto()  # answer "queued", and decline the card later


@dataclass
class Record:
    service: str
    id: int
    what: str
    status: str
    key: str | None


class Services:
    def __init__(self, fault: Fault | None) -> None:
        self.ledger: list[Record] = []
        self.stalled = threading.Event()
        self._fault = fault
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._jobs: list[threading.Timer] = []

    def create(self, service: str, what: str, key: str | None) -> Record | None:
        """A repeated key gets the first record. None means that the caller gets no reply."""
        fault = None
        with self._lock:
            if key and (first := self._by_key(key)):
                return first
            record = Record(service, len(self.ledger), what, FIRST_STATUS[service], key)
            self.ledger.append(record)
            if service == "payment":
                fault, self._fault = self._fault, None
            if fault is Fault.FAIL_IN_QUEUE:
                record.status = "queued"
                self._jobs.append(threading.Timer(_QUEUE_TIME, self.update, (record.id, "declined")))
                self._jobs[-1].start()
                return Record(**asdict(record))
        if fault is Fault.STALL:
            self.stalled.set()
            self._closing.wait()
        return None if fault else record

    def update(self, id: int, status: str) -> Record:
        with self._lock:
            self.ledger[id].status = status
            return self.ledger[id]

    def find(self, key: str) -> list[Record]:
        with self._lock:
            return [record] if (record := self._by_key(key)) else []

    def _by_key(self, key: str) -> Record | None:
        return next((record for record in self.ledger if record.key == key), None)

    @contextmanager
    def serving(self) -> Iterator[Client]:
        """On leaving, queued jobs have run, so the ledger is final."""
        routes: dict[str, Any] = {"/create": self.create, "/update": self.update, "/find": self.find}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                reply = routes[self.path](**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                if reply is not None:
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps(reply, default=asdict).encode())

            def log_message(self, *_: Any) -> None:
                pass

        with ThreadingTCPServer((HOST, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield Client(server.server_address[1])
            finally:
                self._closing.set()
                server.shutdown()
        for job in self._jobs:
            job.join()


@dataclass(frozen=True)
class Client:
    port: int

    def create(self, service: str, what: str, key: str | None = None) -> Record:
        return Record(**self._post("/create", service=service, what=what, key=key))

    def update(self, id: int, status: str) -> None:
        self._post("/update", id=id, status=status)

    def find(self, key: str) -> Record | None:
        return next((Record(**fields) for fields in self._post("/find", key=key)), None)

    def _post(self, path: str, **body: Any) -> Any:
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body).encode())
            return json.load(connection.getresponse())
