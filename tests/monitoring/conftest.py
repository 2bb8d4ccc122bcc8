from types import SimpleNamespace

import pytest

from saga import Absent, Call, Partial, Pending, Rejected, Retry, effect
from tests.cli.conftest import saga_command  # noqa: F401

from .watching import Watcher


@pytest.fixture
def watcher():
    return Watcher()


@pytest.fixture
def bank():
    """A stand-in service of ours. `books` is its system of record, and `sent` is every write that it was sent."""
    books, sent = {}, []

    def find(call: Call) -> str | Partial[str] | Absent:
        if isinstance(found := books.get(call.key, Absent()), Exception):
            raise found
        return found

    @effect(idempotent=True)
    def charge(call: Call, cents: int) -> str:
        sent.append(call.key)
        if cents < 0:
            raise Rejected("not an amount")
        return books.setdefault(call.key, "charged")

    @charge.compensate(idempotent=True)
    def refund(call: Call, result: str) -> None:
        sent.append(call.key)
        del books[call.key.removesuffix("-undo")]
        books[call.key] = "refunded"

    @effect(verify=True, stageable=False, retry=Retry(backoff=0.001))
    def book(call: Call, honestly: bool) -> str:
        if honestly:
            books[call.key] = "booked"
        return "booked"

    for it in (charge, refund, book):
        it.probe(settles_within=0)(find)

    @effect(stageable=False, wait=0)
    def wire() -> str:
        raise ConnectionError("the reply was lost")

    @effect(stageable=False, wait=0)
    def ship() -> str | Pending:
        return Pending("parcel")

    @effect(open_world=True)
    def mail(call: Call) -> None:
        sent.append(call.key)

    effects = [charge, book, wire, ship, mail]
    return SimpleNamespace(books=books, sent=sent, find=find, effects=effects, **{it.name: it for it in effects})
