"""Our stand-in for outside services. Its ledger is a file, so it outlives any process that calls it."""

import fcntl
import json
import time
from contextlib import contextmanager
from typing import Any

import pytest

from saga import Absent, Call, Retry, effect

QUICK = Retry(backoff=0.005, max_backoff=0.02)

# For rules that do not depend on the store.
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


class Dropped(Exception):
    """The plan's own exception."""


def until(condition, within=45, step=lambda: None):
    deadline = time.monotonic() + within
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        step()
        time.sleep(0.01)
    return found


def recovered(coordinator, id, state):
    """Recover until the saga reaches `state`, and return its receipt."""

    def reached():
        coordinator.recover()
        receipt = coordinator.receipt(id)
        return (receipt.needs_attention if state == "flagged" else receipt.state == state) and receipt

    return until(reached)


def states(receipt):
    return {op.effect: op.state for op in receipt.operations}


def raises(error, times=None):
    """A fault that raises `error`, always or for the first `times` requests."""
    seen = []

    def fault(call):
        seen.append(call)
        if times is None or len(seen) <= times:
            raise error

    return fault


class World:
    """Requests are named `charge`, `undo charge` and `confirm hotel`.

    `before[name]` runs when a request arrives, and `after[name]` once it has landed. What either returns is the reply.
    """

    def __init__(self, path):
        self.path = path
        self.before, self.after, self.effects = {}, {}, []
        path.touch()

    def __reduce__(self):
        return World, (self.path,)

    def rows(self, kind):
        lines = self.path.read_text().split("\n")[:-1]
        return [row for row in map(json.loads, lines) if row["kind"] == kind]

    @property
    def requests(self):
        return [row["name"] for row in self.rows("request")]

    @property
    def ledger(self):
        return [row["name"] for row in self.rows("landed")]

    def of(self, saga_id, kind="landed"):
        return [row["name"] for row in self.rows(kind) if row["saga"] == saga_id]

    def note(self, kind, name, key="", data=None, saga_id=None):
        with self.path.open("a") as file:
            file.write(json.dumps({"kind": kind, "name": name, "key": key, "data": data, "saga": saga_id}) + "\n")

    def has(self, key):
        return any(row["key"] == key for row in self.rows("landed"))

    @contextmanager
    def _locked(self):
        with self.path.open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would leave it locked by a child that was forked meanwhile

    def serve(self, name, call, data, keeps_keys=False):
        self.note("request", name, call.key, data, call.saga_id)
        if name in self.before and (reply := self.before[name](call)) is not None:
            return reply
        with self._locked():  # two attempts under one key may arrive together
            if not (keeps_keys and self.has(call.key)):
                self.note("landed", name, call.key, data, call.saga_id)
        if name in self.after and (reply := self.after[name](call)) is not None:
            return reply
        return {"id": f"{name}-id"}

    def tool(self, name, *, undo=False, confirm=False, probe=False, **options):
        """Declare an effect on this world. `undo`, `confirm` and `probe` are True, or their options."""

        @effect(name=name, **{"retry": QUICK, **options})
        def tool(call: Call, data: Any = None) -> dict[str, str]:
            return self.serve(name, call, data, options.get("idempotent"))

        if undo:
            self._attach(tool.compensate, f"undo {name}", undo)
        if confirm:
            self._attach(tool.confirm, f"confirm {name}", confirm)
        if probe:
            self._probe(tool, name, probe)
        self.effects.append(tool)
        return tool

    def _attach(self, decorator, name, options):
        options = {"retry": QUICK, **({} if options is True else options)}
        probe = options.pop("probe", False)

        @decorator(**options)
        def follow_up(call: Call, result: Any) -> Any:
            return self.serve(name, call, result, options.get("idempotent"))

        if probe:
            self._probe(follow_up, name, probe)

    def _probe(self, target, name, options):
        @target.probe(**({"settles_within": 0.05} if options is True else options))
        def look(call: Call) -> Any:
            if (fault := self.before.get(f"probe {name}")) and (reply := fault(call)) is not None:
                return reply
            return {"id": f"{name}-id"} if self.has(call.key) else Absent()
