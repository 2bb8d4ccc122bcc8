"""Effects over the stand-in service. A subject that starts with `stall-LEG` hangs once, after that leg took effect."""

import asyncio
import enum
import os
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from cryptography.fernet import Fernet
from dateutil import tz
from pydantic import AfterValidator, BaseModel

from benchmarks.service import Client
from saga import Absent, Call, Pending, Rejected, Retry, effect, workflow

WHEN = datetime(2030, 1, 2, 3, 4, tzinfo=UTC)
CARD = "4000056655665556"
ODD = "nul \0, é, 😀"


class Charge(BaseModel):
    id: str
    amount: Decimal
    at: datetime
    proof: bytes


def write(subject, leg, args=None, **identity):
    answer = Client(int(os.environ["SERVICE"])).write(
        f"{subject}/{leg}", leg, {"pid": os.getpid(), **(args or {})}, **identity
    )
    marker = Path(os.environ["MARKERS"], subject)
    if subject.startswith(f"stall-{leg}") and not marker.exists():
        marker.touch()
        while not marker.with_suffix(".go").exists():
            time.sleep(0.05)
    if answer.reply == "declined":
        raise Rejected("the card was declined")
    return Pending() if answer.status == "queued" else answer.reply


def find(call: Call) -> str | Pending | Absent:
    answer = Client(int(os.environ["SERVICE"])).find(call.key)
    return {"done": answer.reply, "queued": Pending(), "absent": Absent()}[answer.status]


def deps():
    return os.environ.get("CARD_SECRET")


def _authorised(call):
    assert call.deps == "s3cret", "this worker has no card credential"


@effect(idempotent=True, retry=Retry(attempts=3))
def charge(call: Call, subject: str, amount: Decimal) -> Charge:
    _authorised(call)
    write(subject, "charge", key=call.key)
    return Charge(id=f"ch-{subject}", amount=amount, at=WHEN, proof=b"\xff\0")


@charge.compensate(idempotent=True)
def refund(call: Call, result: Charge) -> None:
    _authorised(call)
    write(call.args["subject"], "refund", key=call.key)


@effect(open_world=True, idempotent=True)
def pay_out(call: Call, subject: str) -> str:
    _authorised(call)
    return write(subject, "pay_out", key=call.key)


@effect
def ship(call: Call, subject: str) -> str | Pending:
    """The service takes no key for this, so a second send is a second parcel."""
    return write(subject, "ship", tag=call.key)


@ship.compensate
def recall(call: Call, result: str) -> str | Pending:
    return write(call.args["subject"], "recall", tag=call.key)


@effect(open_world=True)
async def email(call: Call, subject: str, text: str = "") -> str | Pending:
    return await asyncio.to_thread(write, subject, "email", {"text": text}, tag=call.key)


@email.preview
def quote(call: Call) -> Decimal:
    return Decimal("0.01")


for probed in (ship, recall, email):
    probed.probe(settles_within=30, every=0.4)(find)


@effect(stageable=False, wait=0.2)
def fax(call: Call, subject: str) -> str:
    return write(subject, "fax")


@effect(open_world=True, wait=0.2)
def post(subject: str) -> str:
    """Staged, with no key and no probe."""
    return write(subject, "post")


@effect(read_only=True, retry=Retry(attempts=1))
def meet(subject: str, me: str, other: str) -> str:
    """Returns only if the other call is in flight at the same time."""
    Path(os.environ["MARKERS"], f"{subject}-{me}").touch()
    deadline = time.monotonic() + 30
    while not Path(os.environ["MARKERS"], f"{subject}-{other}").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return me


@effect(stageable=False, wait=120)
def book() -> str | Pending:
    """Stays pending until a webhook reports on it."""
    return Pending()


def _digits(card):
    if not card.isdecimal():
        raise ValueError(f"{card} is not a card")
    return card


@effect(read_only=True)
def repeat(text: str, times: int) -> str:
    return text * times


@effect(read_only=True)
def length(text: str) -> int:
    return len(text)


class Level(enum.IntEnum):
    HIGH = 2


class Change(BaseModel):
    city: str | None = None
    at: Any = None


@effect(read_only=True)
def amend(change: Change) -> Change:
    """Adds a time in a zone that the workflow's code has not imported."""
    assert change.model_fields_set == {"at"}
    return Change(at=[change.at, WHEN.astimezone(tz.gettz("Europe/Lisbon")), WHEN.astimezone(tz.tzlocal())])


@effect(approval=True, idempotent=True, sensitive="card", wait=0.2)
def wire(call: Call, subject: str, card: Annotated[str, AfterValidator(_digits)]) -> str:
    return write(subject, "wire", {"card": card}, key=call.key)


@effect(read_only=True, record=False)
def password() -> str:
    return "hunter2"


class Before(BaseModel):
    amount: int | None = None


class After(BaseModel):
    cents: int | None = None


Quote = After if "SERVICE" in os.environ else Before  # the activity workers have been deployed, and the workflow's not


@effect(read_only=True)
def price() -> Quote:
    return Quote(cents=500)


@workflow
async def fulfil(subject: str) -> str:
    """Ours, not Temporal's. Its calls are for two task queues."""
    paid = charge(subject, Decimal(5)).value
    ship(subject)
    pay_out(subject)
    await email(subject, paid.id)
    return paid.id


WORKFLOWS = [fulfil]
EFFECTS = [charge, pay_out, ship, email, fax, meet, repeat, length, wire, password, book, amend, post, price]
ROUTES = {"payments": [charge, pay_out]}
CODEC = Fernet(b"0" * 43 + b"=")
