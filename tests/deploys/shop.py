"""One application before and after a deploy, and our stand-in for its services: a ledger in a SQLite file.

The deploy adds defaults to `charge`, `notify` and the charge's result, and changes one. It also renames a field in
what `refund` takes, and in what `reserve` returns.
"""

import os
import signal
import sqlite3
from contextlib import closing

from saga import Call, Coordinator, effect

from .versions import model

LEASE = 1.0


class Ledger:
    """It keeps each request once under its key, as a service with idempotency keys does."""

    def __init__(self, path):
        self.path = path

    def _run(self, statement, *values):
        with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS entries (key PRIMARY KEY, text, version)")
            return db.execute(statement, values).fetchall()

    def add(self, call, text, version):
        self._run("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", call.key, text, version)

    def entries(self):
        return self._run("SELECT text, version FROM entries ORDER BY rowid")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Shop:
    def __init__(self, version, url, ledger, *, background):
        is_new, self.dies_in_charge = version == "new", False
        amount, unit = ("cents", "sku") if is_new else ("amount", "item")
        added = {"note": (str, "")} if is_new else {}
        Card = model("Card", extra="forbid", last4=str, **added)
        Charge = model("Charge", extra="forbid", order=str, **added)
        Refund, Reservation = model(order=str, **{amount: (int | None, None)}), model(**{unit: (str, "all")})

        def charged(call, order):
            ledger.add(call, f"charge {order}", version)
            if self.dies_in_charge:
                die()
            return Charge(order=order)

        def old_charge(call: Call, order: str, card: Card) -> Charge:
            return charged(call, order)

        def new_charge(call: Call, order: str, card: Card, capture: bool = True) -> Charge:
            return charged(call, order)

        def old_notify(call: Call, order: str, language: str = "en") -> None:
            ledger.add(call, f"notify {order} {language}", version)

        def new_notify(call: Call, order: str, language: str = "fr", urgent: bool = False) -> None:
            ledger.add(call, f"notify {order} {language}", version)

        @effect(idempotent=True)
        def refund(call: Call, request: Refund) -> None:
            ledger.add(call, f"refund {request.order} {getattr(request, amount)}", version)

        @effect(idempotent=True)
        def reserve(call: Call, order: str) -> Reservation:
            ledger.add(call, f"reserve {order}", version)
            return Reservation(**{unit: "hat"})

        charge = effect(new_charge if is_new else old_charge, name="charge", idempotent=True, key="charge:{order}")
        notify = effect(new_notify if is_new else old_notify, name="notify", idempotent=True)
        charge.compensate(lambda call, result: ledger.add(call, f"void {result.order}", version), idempotent=True)
        reserve.compensate(lambda call, it: ledger.add(call, f"release {getattr(it, unit)}", version), idempotent=True)
        self.steps = {
            "charge": lambda order: charge(order, Card(last4="4242")),
            "notify": notify,
            "refund": lambda order: refund(Refund(order=order, **{amount: 500})),
            "reserve": reserve,
            "die in charge": lambda order: setattr(self, "dies_in_charge", True),
            "die": lambda order: die(),
        }
        self.coordinator = Coordinator(url, [charge, notify, refund, reserve], background=background, lease=LEASE)

    def request(self, id, order, steps, *, later=False, resume_within=600):
        with self.coordinator.saga(id, resume_within=resume_within) as saga:
            for step in steps:
                self.steps[step](order)
            if later:
                saga.commit_later(600)
        return saga.receipt.state


def serve(version, url, ledger, is_worker, pipe):
    """A process. It answers requests, and a worker also recovers in the background."""
    shop = Shop(version, url, ledger, background=is_worker)
    if is_worker:
        shop.coordinator.recover()
    while True:
        args, kwargs = pipe.recv()
        try:
            pipe.send(shop.request(*args, **kwargs))
        except Exception as error:
            pipe.send(repr(error))
