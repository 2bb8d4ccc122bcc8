"""The application that the pinned sagas belong to. Add effects, but keep the names, arguments and contracts here."""

import json
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from cryptography.fernet import Fernet
from sqlalchemy import text

from saga import Absent, Call, Coordinator, Partial, Pending, Plan, Rejected, Retry, effect

CODEC = Fernet(b"0" * 43 + b"=")
CARD = "4111 1111 1111 1111"
# One of each tag in the stored form of values.
VALUES = {
    "numbers": [2**70, float("inf"), Decimal("10.50"), 0.1],
    "times": (datetime(2020, 2, 29, 12, tzinfo=UTC), date(2020, 2, 29), time(12, 30), timedelta(days=1, seconds=2)),
    "others": {1: b"\x00\xff", "$": UUID(int=7), "sets": [{1}, frozenset({2})], "text": "it's 5% \\ é \U0001f600"},
}


class Service:
    """Stands for every outside service. Its ledger lists what landed, in order."""

    def __init__(self, ledger=(), path=None):
        self.ledger, self.path = list(ledger), path
        self.faults = {}  # functions, under names such as "before charge" and "after refund"
        self._lock = threading.Lock()

    def land(self, call, action, detail, *, keyed=True, undoes=None):
        """Only a keyed action notices a repeat. Returns the id of what landed."""
        self.strike(f"before {action}")
        with self._lock:
            if not (keyed and (id := self.find(call))):
                id = f"{action}-{len(self.ledger) + 1}"
                entry = {"id": id, "saga": call.saga_id, "key": call.key, "what": f"{action} {detail}".strip()}
                self.ledger.append(entry := entry | ({"undoes": undoes} if undoes else {}))
                if self.path:
                    with open(self.path, "a") as file:
                        print(json.dumps(entry), file=file)
        self.strike(f"after {action}")
        return id

    def strike(self, moment):
        if moment in self.faults:
            self.faults[moment]()

    def find(self, call):
        return next((it["id"] for it in self.ledger if it["key"] == call.key), None)

    def landed(self, saga):
        return [it["what"] for it in self.ledger if it["saga"] == saga]

    def standing(self, saga):
        """What landed for a saga and is not undone. An undo that is repeated, or that undoes nothing, stands too."""
        left = {}
        for it in (it for it in self.ledger if it["saga"] == saga):
            if left.pop(it.get("undoes"), None) is None:
                left[it["id"]] = it["what"]
        return list(left.values())

    def stock(self, item):
        counts = (it["what"].split()[1:] for it in reversed(self.ledger) if it["what"].startswith(("put ", "reset ")))
        return next((int(count) for name, count in counts if name == item), 10)


def _undo(action, keyed=True):
    def undo(call: Call, result: str) -> None:
        call.deps.land(call, action, "", keyed=keyed, undoes=result)

    return undo


@effect(idempotent=True, retry=Retry(attempts=2, backoff=0.01))
def charge(call: Call, cents: int) -> str:
    return call.deps.land(call, "charge", cents)


@effect(idempotent=True, key="order:{order}")
def pay(call: Call, order: str, cents: int) -> str:
    return call.deps.land(call, "pay", order)


@effect(idempotent=3600, wait=0)
def top_up(call: Call, cents: int) -> str:
    """The service has forgotten its keys by the time of any repeat."""
    return call.deps.land(call, "top_up", cents, keyed=False)


@effect(wait=0)
def wire(call: Call, cents: int) -> str:
    return call.deps.land(call, "wire", cents, keyed=False)


@effect(timeout=0.3, wait=0)
def slow_wire(call: Call, cents: int) -> str:
    return call.deps.land(call, "slow_wire", cents, keyed=False)


@effect(idempotent=True, wait=0)
def fill(call: Call, boxes: int) -> str:
    return Partial(call.deps.land(call, "fill", boxes - 1))


@effect(idempotent=True, open_world=True, stageable=False)
def offer(call: Call, cents: int) -> str:
    return call.deps.land(call, "offer", cents)


@effect(idempotent=True, sensitive=["card"], labels="personal")
def enrol(call: Call, card: str) -> str:
    return call.deps.land(call, "enrol", card[-4:])


@effect(idempotent=True)
def hold(call: Call, room: str) -> str:
    return call.deps.land(call, "hold", room)


@hold.confirm(expires_in=600, idempotent=True)
def book(call: Call, result: str) -> None:
    call.deps.land(call, "book", call.args["room"])


@effect(idempotent=True)
def retired(call: Call) -> str:
    """Some coordinators do not have it."""
    return call.deps.land(call, "retired", "")


for _effect in (charge, pay, top_up, slow_wire, fill, offer, enrol, hold, retired):
    _effect.compensate(idempotent=True)(_undo(f"undo_{_effect.name}"))
wire.compensate(_undo("undo_wire", keyed=False))


@effect(verify=True)
def ship(call: Call, item: str) -> str:
    return call.deps.land(call, "ship", item, keyed=False)


@ship.probe(settles_within=60)
def find_shipment(call: Call) -> str | Absent:
    return call.deps.find(call) or Absent()


@effect(open_world=True, idempotent=True)
def email(call: Call, text: str) -> None:
    call.deps.land(call, "email", text)


@effect(approval=True, wait=0)
def payout(call: Call, cents: int) -> str:
    return call.deps.land(call, "payout", cents, keyed=False)


@payout.preview
def fee(call: Call) -> int:
    return call.args["cents"] // 100


@effect(stageable=False, wait=0)
def transfer(call: Call, cents: int) -> str:
    return Pending({"job": call.deps.land(call, "transfer", cents, keyed=False)})


@transfer.probe(every=0.2)
def poll(call: Call) -> str:
    return call.handle["job"]


@effect(stageable=False, wait=0)
def render(call: Call, pages: int) -> str:
    """Only a webhook says how it ended."""
    return Pending(call.deps.land(call, "render", pages, keyed=False))


@effect(read_only=True, reads="stock:{item}", wait=0)
def get(call: Call, item: str) -> int:
    return call.deps.stock(item)


@effect(read_only=True, record=False)
def look_up(customer: int) -> str:
    return "not for the journal"


@effect(idempotent=True, writes="stock:{item}", wait=0)
def put(call: Call, item: str, count: int) -> str:
    return call.deps.land(call, "put", f"{item} {count}")


@put.snapshot
def count_before(call: Call) -> int:
    return call.deps.stock(call.args["item"])


@put.compensate(idempotent=True)
def reset(call: Call, result: str) -> None:
    call.deps.land(call, "reset", f"{call.args['item']} {call.before}", undoes=result)


@dataclass
class Ticket:
    id: str
    topic: str


@effect(idempotent=True, writes="ticket:{result.id}")
def open_ticket(call: Call, topic: str) -> Ticket:
    return Ticket(call.deps.land(call, "open_ticket", topic), topic)


@effect(idempotent=True, writes="ticket:{topic}", commutes="notes")
def annotate(call: Call, topic: str) -> None:
    call.deps.land(call, "annotate", topic)


@effect(idempotent=True)
def archive(call: Call, values: Any) -> None:
    whole = repr(values) == repr(VALUES) and call.context == {"budget": Decimal(5000)}
    call.deps.land(call, "archive", "whole" if whole else f"{values!r} {call.context!r}")


@effect(transactional=True)
def post(call: Call, cents: int) -> int:
    call.connection.execute(text("INSERT INTO books VALUES (:saga, :cents)"), {"saga": call.saga_id, "cents": cents})
    call.deps.connection = call.connection
    call.deps.strike("after post")
    return cents


@post.compensate
def reverse(call: Call, result: int) -> None:
    call.connection.execute(text("INSERT INTO books VALUES (:saga, :cents)"), {"saga": call.saga_id, "cents": -result})


def budget(plan: Plan) -> None:
    if sum(op.args.get("cents", 0) for op in plan.operations) > 5000:
        raise Rejected("it is over the budget")


EFFECTS = [charge, pay, top_up, wire, slow_wire, fill, offer, enrol, hold, retired, ship, email, payout, transfer]
EFFECTS += [render, get, look_up, put, open_ticket, annotate, archive, post]


def coordinator(url, service, effects=EFFECTS, **options):
    return Coordinator(url, effects, deps=lambda: service, background=False, **options)
