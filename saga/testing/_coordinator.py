"""The coordinator for tests."""

from __future__ import annotations

import atexit
import math
from collections.abc import Iterable
from typing import Any, Self

from .._coordinator import Coordinator
from .._engine.core.steps import Procedure
from .._receipt import Receipt
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from . import _faults
from ._clock import Clock, _blocks, _callers
from ._faults import CRASHES, Fault, Script
from ._process import Process
from ._stage import Scratch, Stage


class TestCoordinator(Coordinator):
    """A coordinator on a throwaway SQLite file, whose waits take no time, and whose calls can be made to go wrong.

    It takes `Coordinator`'s options. Workers run whenever its clock moves, unless `background=False`.

    A fault's `target` is an effect, its undo, its confirm or a probe: the decorated function, or a name such as
    `"charge.undo.probe"`. It strikes the next `times` calls, or all of them with `times=None`.
    """

    __test__ = False
    _runtime: Process

    def __init__(
        self,
        effects: Iterable[Effect[..., Any]] = (),
        *,
        clock: Clock | None = None,
        background: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(effects, str) or {"database", "schema"} & options.keys():
            raise TypeError("a TestCoordinator makes its own database, so give it only effects and other options")
        if not isinstance(clock, Clock | None):
            raise TypeError(f"clock must be a saga.testing.Clock, not {type(clock).__name__}")
        stage = options.pop("_stage", None)
        self._owns_store = stage is None
        stage = stage or Stage(Scratch(), clock or Clock(), Script())
        try:
            super().__init__(stage.scratch.url, effects, background=False, **options)
        except BaseException:
            if self._owns_store:
                stage.scratch.close()
            raise
        stage.store.first_unknown = self._runtime.store.first_unknown
        stage.store.rows = self._runtime.store.rows  # with the codec
        self._runtime.store.close()
        self._start(stage, works=background)
        self.clock: Clock = stage.clock
        self.url: str = stage.scratch.url
        """The database, for the tables of transactional effects."""

    @property
    def trace(self) -> str:
        """Every journal write, outside call and fault so far."""
        return "\n".join(self._runtime.stage.trace)

    def receipts(self) -> list[Receipt]:
        """Of all its sagas, oldest first."""
        for execution in list(self._process.live.values()):
            self._runtime.writer.flush(execution.journal)
        return [self.receipt(it.id) for it in self._runtime.stage.scratch.heads()]

    def advance(self, duration: Duration) -> None:
        """Let time pass. Late requests arrive, and workers do what falls due."""
        self._process.drivers.run_own(self._passing(duration))

    async def aadvance(self, duration: Duration) -> None:
        """`advance`, with async tools run on the caller's event loop."""
        await self._process.drivers.arun_own(self._passing(duration))

    def recover(self) -> int:
        return self._process.drivers.run_own(self._runtime.work())

    def lose_request(self, target: Any, *, times: int | None = 1) -> None:
        """The service never hears of it, and its caller sees a timeout."""
        self._add("lose_request", target, times)

    def lose_reply(self, target: Any, *, times: int | None = 1) -> None:
        """The service does it, and its caller sees a timeout."""
        self._add("lose_reply", target, times)

    def arrive_late(self, target: Any, *, by: Duration, times: int | None = 1) -> None:
        """Its caller sees a timeout, and the service does it `by` so much later."""
        self._add("arrive_late", target, times, seconds(by, "by"))

    def fail(self, target: Any, *, times: int | None = 1) -> None:
        """The service refuses it, with `Rejected`. A probe fails with an error, which says nothing."""
        self._add("fail", target, times)

    def crash(self, *, before: Any = None, after: Any = None) -> None:
        """Kill the coordinator around the next call of a target. That raises `Crash`, as all does until `restart`."""
        if (before is None) == (after is None):
            raise TypeError("crash takes either before= or after=, such as crash(after=charge)")
        self._add(*(("crash after", after) if before is None else ("crash before", before)), 1)

    def restart(self) -> None:
        """Go on as a new process on the same journal. The old one's sagas are free once their leases run out."""
        self._retire()
        self._start(self._runtime.stage, works=self._runtime.works)

    def close(self, within: Duration = 10) -> None:
        """Delete the journal."""
        if not self._closed:
            self._closed = True
            atexit.unregister(self._at_exit)
            self._retire()
            if self._owns_store:
                self._runtime.stage.scratch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A fault that never struck fails the test, which would otherwise pass without testing anything."""
        self.close()
        if exception[0] is None and (missed := self._runtime.stage.script.missed):
            raise AssertionError(f"a fault never struck, as there was no such call: {', '.join(map(str, missed))}")

    def _start(self, stage: Stage, *, works: bool) -> None:
        old, self._runtime = self._runtime, Process(self._runtime, stage, works=works)
        self._runtime.variables = type(old.variables)(old.contracts.values())  # a new process knows no caller's
        self._runtime.variables.ours += (_blocks, _callers)
        if old.telemetry:
            old.telemetry._runtimes.discard(old)
            old.telemetry._runtimes.add(self._runtime)

    def _retire(self) -> None:
        if self._runtime.telemetry:
            self._runtime.telemetry._runtimes.discard(self._runtime)
        self._runtime.stop()
        self._runtime.drivers.threads.close()

    @property
    def _process(self) -> Process:
        assert self._open is self._runtime
        self._runtime.check_alive()
        return self._runtime

    def _passing(self, duration: Duration) -> Procedure[None]:
        return self._runtime.pass_time(self.clock() + seconds(duration, "duration"), workers=self._runtime.works)

    def _add(self, kind: str, target: Any, times: int | None, by: float | None = None) -> None:
        if times is not None and (type(times) is not int or times < 1):
            raise ValueError(f"times must be a whole number, 1 or more, or None for every call, not {times!r}")
        name, contract = _faults.find(self._runtime.contracts, target)
        if contract.transactional and kind not in ("fail", *CRASHES):
            raise ValueError(f"{name} is transactional, so it has no request or reply to lose. Use fail or crash")
        script = self._runtime.stage.script
        # Faults on one target strike in the order in which they were asked for.
        rivals = [it for it in script.faults if it.target == name and (it.kind in CRASHES) == (kind in CRASHES)]
        nth = max([script.counts[name] + 1, *(it.nth + int(it.times) for it in rivals if it.times < math.inf)])
        script.faults.append(Fault(kind, name, nth, times or math.inf, by=by))
