"""Our stand-in for an outside service. Tests judge a saga by its ledger."""

import asyncio
import threading
from collections import defaultdict, deque

import pytest

from saga import Absent, Call, Pending, Retry, effect
from tests.settling.world import until

QUICK = Retry(backoff=0.001, max_backoff=0.01)
BRIEF = 0.05  # a `wait` that the test means to run out
LONG = 20  # a `wait` that it does not

both_stores = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)


class Service:
    """Does what it is asked, unless a fault is next in line. A fault is given `land`, which does the write."""

    def __init__(self):
        self.ledger = []  # what happened, in order: "book a"
        self.requests = []  # what was asked, whatever came of it: (verb, call)
        self.records = {}  # by key
        self.lookups = 0
        self._faults = defaultdict(deque)
        self._lock = threading.Lock()

    def next(self, verb, *faults):
        self._faults[verb].extend(faults)

    def calls(self, verb):
        return [call for asked, call in self.requests if asked == verb]

    def write(self, verb, call, item, *, honours_keys=False):
        def land():
            with self._lock:
                if not (honours_keys and call.key in self.records):
                    self.ledger.append(f"{verb} {item}")
                    self.records[call.key] = f"{verb}-{len(self.ledger)}"
                return self.records[call.key]

        self.requests.append((verb, call))
        return self._faults[verb].popleft()(land) if self._faults[verb] else land()

    def find(self, call):
        self.lookups += 1
        return self.records.get(call.key, Absent())

    def effect(self, verb="book", *, undo=True, probe=None, is_async=False, **options):
        """An effect on this service. `probe` is the probe's options; the undo writes "un" + `verb`."""
        keys = bool(options.get("idempotent"))
        dress = as_async if is_async else lambda fn: fn

        def do(call: Call, item: str) -> str | Pending:
            return self.write(verb, call, item, honours_keys=keys)

        async def ado(call: Call, item: str) -> str | Pending:
            return await as_async(do)(call, item)

        def take_back(call, result):
            self.write(f"un{verb}", call, call.args["item"], honours_keys=True)

        declared = effect(ado if is_async else do, **{"name": verb, "retry": QUICK, "wait": LONG, **options})
        if undo:
            declared.compensate(idempotent=True, retry=QUICK)(dress(take_back))
        if probe is not None:
            declared.probe(**probe)(dress(lambda call: self.find(call)))
        return declared


def as_async(fn):
    async def awaited(*args):
        await asyncio.sleep(0)
        return fn(*args)

    return awaited


def lost_reply(land):
    land()
    raise ConnectionError("reset by peer")


def lost_request(land):
    raise ConnectionError("reset by peer")


def raises(error):
    def fault(land):
        raise error

    return fault


def replies(reply):
    """Answers without writing."""
    return lambda land: reply


class Later:
    """Gives `reply` (or raises it) now, and writes when the test calls `land()`."""

    def __init__(self, reply):
        self._reply = reply

    def __call__(self, land):
        self.land = land
        if isinstance(self._reply, Exception):
            raise self._reply
        return self._reply


class Slow:
    """Holds the request until `finish()`, then writes and replies."""

    def __init__(self):
        self.arrived, self._go = threading.Event(), threading.Event()
        self.finish = self._go.set

    def __call__(self, land):
        self.arrived.set()
        assert self._go.wait(LONG)
        return land()


class ChangeOfPlan(Exception):
    """Raised in a block to abort it."""


def settle(coordinator, id):
    until(lambda: coordinator.receipt(id).state in ("committed", "aborted"), step=coordinator.recover)
    return coordinator.receipt(id)


def states(receipt):
    return [operation.state for operation in receipt.operations]
