"""The trip's four tools, with their contracts. `call.deps` is the services' client."""

from .. import Absent, Call, Pending, Rejected, effect
from .services import Record


@effect(idempotent=True)
def book_flight(call: Call, route: str) -> int:
    return _outcome(call.deps.create("flight", route, call.key))


@book_flight.compensate(idempotent=True)
def cancel_flight(call: Call, result: int) -> None:
    call.deps.update(result, "cancelled")


@effect(idempotent=True)
def hold_room(call: Call, stay: str) -> int:
    return _outcome(call.deps.create("hotel", stay, call.key))


@hold_room.confirm(expires_in=600, idempotent=True)
def book_room(call: Call, result: int) -> None:
    call.deps.update(result, "booked")


@hold_room.compensate(idempotent=True)
def release_room(call: Call, result: int) -> None:
    call.deps.update(result, "released")


@effect(idempotent=True)
def charge(call: Call, amount: str) -> int | Pending:
    return _payment(call.deps.create("payment", amount, call.key))


@charge.probe(settles_within=5, every=0.05)
def find_charge(call: Call) -> int | Pending | Absent:
    record = call.deps.find(call.key)
    return Absent() if record is None else _payment(record)


@charge.compensate(idempotent=True)
def refund(call: Call, result: int) -> None:
    call.deps.update(result, "refunded")


@effect(open_world=True)
def send_email(call: Call, subject: str) -> int:
    return _outcome(call.deps.create("email", subject))


def _payment(record: Record) -> int | Pending:
    return Pending() if record.status == "queued" else _outcome(record)


def _outcome(record: Record) -> int:
    if record.status == "declined":
        raise Rejected(f"the {record.service} was declined")
    return record.id


EFFECTS = (book_flight, hold_room, charge, send_email)
