"""examples/order_service, deployed on loopback: gunicorn, `saga worker`, and our stand-in for its payment provider."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import uvicorn
from psycopg.rows import namedtuple_row

from examples.order_service import stand_in_provider

SERVICE = Path(stand_in_provider.__file__).parent
SECRET, TOKEN = "the webhook's secret", "the-managers-token"
MANAGER = {"Authorization": f"Bearer {TOKEN}"}


def until(find, what):
    deadline = time.monotonic() + 45
    while not (found := find()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)
    return found


def listening():
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


class Hold:
    """Stops the first request that contains `text`: the `request` before the provider sees it, or its `reply`."""

    def __init__(self, what, text):
        self.what, self.text = what, text.encode()
        self.reached, self.released = threading.Event(), threading.Event()


class Network:
    """Between the service and the provider. A request that was held still arrives once it is released."""

    def __init__(self, app):
        self.app, self.holds, self.requests = app, [], []

    def hold(self, what, text):
        self.holds.append(hold := Hold(what, text))
        return hold

    async def pause(self, what, request):
        for hold in self.holds:
            if hold.what == what and hold.text in request and not hold.reached.is_set():
                hold.reached.set()
                while not hold.released.is_set():
                    await asyncio.sleep(0.02)

    async def __call__(self, scope, receive, send):
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        request = scope["raw_path"] + b" " + b"".join(message.get("body", b"") for message in messages)

        async def receive_again():
            return messages.pop(0) if messages else await receive()

        async def send_later(message):
            if message["type"] == "http.response.start":
                self.requests.append(request.decode())
                await self.pause("reply", request)
            await send(message)

        await self.pause("request", request)
        await self.app(scope, receive_again, send_later)


class Deployment(ExitStack):
    def __init__(self, url, logs, *, network=Network):
        super().__init__()
        self.url, self.logs, self._network = url, logs, network

    def start(self):
        (self._web_socket, web_url), (provider_socket, provider_url) = listening(), listening()
        self.callback(self._web_socket.close)
        self.environment = os.environ | {
            "DATABASE_URL": self.url,
            "PROVIDER_URL": provider_url,
            "WEBHOOK_SECRET": SECRET,
            "MANAGER_TOKEN": TOKEN,
            "LEASE_SECONDS": "2",
            "OTEL_SDK_DISABLED": "true",
        }
        self.run("alembic", "upgrade", "head")
        self.run("saga", "migrate", "--database", self.url)
        self.database = self.enter_context(psycopg.connect(self.url, autocommit=True, row_factory=namedtuple_row))
        self.stocked = self.stock()

        self.network = self._network(stand_in_provider.create_app(f"{web_url}/webhooks/payments", SECRET))
        server = uvicorn.Server(uvicorn.Config(self.network, lifespan="off", log_config=None, access_log=False))
        thread = threading.Thread(target=server.run, args=([provider_socket],))
        thread.start()
        self.callback(thread.join)
        self.callback(vars(server).update, should_exit=True, force_exit=True)

        options = {"timeout": 45, "trust_env": False, "limits": httpx.Limits(max_keepalive_connections=0)}
        self.web = self.enter_context(httpx.Client(base_url=web_url, **options))
        self.provider = self.enter_context(httpx.Client(base_url=provider_url, **options))

    def run(self, *command, cwd=SERVICE):
        done = subprocess.run(
            [sys.executable, "-m", *command], cwd=cwd, env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _spawn(self, *command, **options):
        with (self.logs / f"{command[0]}.log").open("ab") as log:
            options |= {"cwd": SERVICE, "env": self.environment, "stdout": log, "stderr": log}
            process = subprocess.Popen([sys.executable, "-m", *command], start_new_session=True, **options)
        self.callback(self.kill, process)
        return process

    def start_worker(self):
        return self._spawn("saga", "worker", "fulfilment:coordinator")

    def start_gunicorn(self, *options):
        """The socket is ours, so a request that is made before gunicorn is ready waits for it."""
        fd = self._web_socket.fileno()
        served = ["app:app", "--worker-class", "uvicorn_worker.UvicornWorker", "--bind", f"fd://{fd}"]
        return self._spawn("gunicorn", *served, "--no-control-socket", *options, pass_fds=[fd])

    @staticmethod
    def kill(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @staticmethod
    def kill_workers_of(gunicorn):
        for child in psutil.Process(gunicorn.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def post_order(self, key, sku="mug", quantity=1, card="visa"):
        body = {"sku": sku, "quantity": quantity, "card": card}
        return self.web.post("/orders", json=body, headers={"Idempotency-Key": key})

    def approvals(self):
        return {it["order_id"]: it["key"] for it in self.web.get("/approvals", headers=MANAGER).json()}

    def decide(self, key, decision):
        return self.web.post(f"/approvals/{key}/{decision}", headers=MANAGER)

    def rows(self, query, *values):
        return self.database.execute(query, values).fetchall()

    def stock(self):
        return dict(self.rows("SELECT sku, stock FROM products"))

    def status(self, key):
        return next((row.status for row in self.rows("SELECT status FROM orders WHERE id = %s", key)), None)

    def ledger(self, key=None):
        return [charge for charge in self.provider.get("/ledger").json() if key in (None, charge["order"])]

    @contextmanager
    def locked(self, statement, *values):
        """Hold a lock. Yields a function that says whether someone is waiting for it."""
        with psycopg.connect(self.url) as connection:
            connection.execute(statement, values)
            waiting = "SELECT pid FROM pg_stat_activity WHERE %s = ANY(pg_blocking_pids(pid))"
            yield lambda: self.rows(waiting, connection.info.backend_pid)

    def discrepancies(self):
        """Where the provider's ledger and the service's tables disagree. It does not read the journal."""
        orders, ledger = {str(order.id): order for order in self.rows("SELECT * FROM orders")}, self.ledger()
        found = [f"a charge with no order: {charge}" for charge in ledger if charge["order"] not in orders]
        sold = Counter()
        for key, order in orders.items():
            charges = [(it["id"], it["status"], it["cents"], it["refunds"]) for it in ledger if it["order"] == key]
            if order.status == "confirmed":
                sold[order.sku] += order.quantity
                agree = charges == [(order.charge_id, "succeeded", order.cents, 0)]
            else:
                nothing_kept = [[], [("declined", order.cents, 0)], [("succeeded", order.cents, 1)]]
                agree = order.status == "cancelled" and [charge[1:] for charge in charges] in nothing_kept
            if not agree:
                found.append(f"{order} has the charges {charges}")
        if (stock := self.stock()) != {sku: count - sold[sku] for sku, count in self.stocked.items()}:
            found.append(f"the stock went from {self.stocked} to {stock}, and {dict(sold)} were sold")
        return found
