"""A warehouse service built on `saga.stores.once`, and sagas that call it over a network that fails.

    python examples/once_service.py [DATABASE_URL]

The URL names an empty database for the service. Without it, the service uses a temporary SQLite file.

    PUT    /reservations/TOKEN   reserve {"item": ..., "count": ...}; a repeat gets the first reply
    GET    /reservations/TOKEN   the first reply; 404 if there is none yet, 410 if it was undone
    DELETE /reservations/TOKEN   undo it, whether or not it has arrived
"""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import create_engine, text

from saga import Call, Coordinator, Rejected, effect
from saga.stores import once

# The service


class Order(BaseModel):
    item: str = Field(pattern=r"^[\w -]{1,50}$")
    count: int = Field(gt=0, le=1000)


def take(db, token, order):
    update = text("UPDATE stock SET count = count - :count WHERE item = :item AND count >= :count")
    if db.execute(update, order).rowcount:
        return 201, {"token": token, **order}
    # Returned, not raised: the refusal is stored, so a late duplicate cannot succeed after a delivery.
    return 409, {"error": "out of stock"}


def put_back(db, reply):
    status, reservation = reply
    if status == 201:
        db.execute(text("UPDATE stock SET count = count + :count WHERE item = :item"), reservation)


def answer(engine, method, path, body):
    """The status and body of the reply. It is returned, and so sent, only after the commit."""
    folder, _, token = path.rpartition("/")
    if folder != "/reservations":
        return 404, {"error": "no such path"}
    try:
        with engine.begin() as db:
            if method == "PUT":
                order = Order.model_validate_json(body).model_dump()
                return once.run(db, token, order, lambda db: take(db, token, order))
            if method == "DELETE":
                return 200, {"had_arrived": once.undo(db, token, put_back)}
            record = once.lookup(db, token)
            if record is None:
                return 404, {"error": "not seen"}
            return (410, {"error": "undone"}) if record.undone else record.reply
    except (once.BadToken, ValidationError) as error:
        return 400, {"error": str(error)}
    except once.Undone as error:
        return 410, {"error": str(error)}
    except once.Mismatch as error:
        return 422, {"error": str(error)}


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.server.engine, self.command, self.path, body
        # A stand-in for a bad network. After either fault, the connection closes with no reply.
        fault = self.server.faults.pop() if self.command == "PUT" and self.server.faults else None
        if fault == "delay the request":
            self.server.delayed.append(request)
            return
        status, reply = answer(*request)
        if fault != "lose the reply":
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_GET = do_DELETE = serve

    def log_message(self, *_):
        pass


@contextmanager
def warehouse(url):
    engine = create_engine(url)
    with engine.begin() as db:
        once.create_table(db)
        db.execute(text("CREATE TABLE stock (item TEXT PRIMARY KEY, count INTEGER NOT NULL)"))
        db.execute(text("INSERT INTO stock VALUES ('lamp', 10)"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.engine, server.faults, server.delayed = engine, [], []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
            engine.dispose()


# Its client


def send(port, method, token, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, f"/reservations/{token}", body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def outcome(status, body):
    if status in (400, 409, 410):
        raise Rejected(body["error"])
    if status not in (200, 201):
        raise RuntimeError(f"the warehouse answered {status}")
    return body


@effect(idempotent=24 * 3600)
def reserve(call: Call, item: str, count: int) -> dict:
    return outcome(*send(call.deps, "PUT", call.key, {"item": item, "count": count}))


@reserve.compensate(idempotent=True)
def release(call: Call, result: dict) -> None:
    outcome(*send(call.deps, "DELETE", result["token"]))


@reserve.probe
def find_or_cancel(call: Call) -> dict:
    status, body = send(call.deps, "GET", call.key)
    if status == 404:
        # The request may still be on its way. Once its token is undone, "no effect" is final.
        outcome(*send(call.deps, "DELETE", call.key))
        raise Rejected("the request did not arrive in time, and is cancelled")
    return outcome(status, body)


def main(folder, url=None):
    with (
        warehouse(url or f"sqlite:///{folder}/warehouse.db") as server,
        Coordinator(f"sqlite:///{folder}/saga.db", [reserve], deps=lambda: server.server_port) as coordinator,
    ):

        def show(what):
            with server.engine.connect() as db:
                print(f"{what}; {db.scalar(text('SELECT count FROM stock'))} lamps in stock")

        server.faults.append("lose the reply")
        with coordinator.saga() as s:
            reserve("lamp", 2)
        show(f"lost reply: {s.receipt.state}")

        server.faults.append("delay the request")
        with suppress(Rejected), coordinator.saga() as s:
            reserve("lamp", 3)
        show(f"early undo: {s.receipt.state}")
        status, _ = answer(*server.delayed.pop())
        show(f"late original: {status}")

        with suppress(Rejected), coordinator.saga() as s:
            reserve("lamp", 5)
            show("first of two reservations")
            reserve("lamp", 5)
        show(f"second is refused: {s.receipt.state}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(folder, *sys.argv[1:2])
