"""Runs a plan with a crash or a fault at every boundary, and then with more than one."""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
import os
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, TypeVar

from .._engine.core.steps import Procedure
from .._receipt import Receipt
from .._rules.transitions import SETTLED
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.outcomes import InvalidCall, NoSaga, SagaError, describe
from ..effects.signatures import Function, signature
from . import _faults
from ._clock import Clock
from ._coordinator import TestCoordinator
from ._faults import CRASHES, Crash, Fault, Script
from ._process import in_a_loop
from ._stage import Scratch, Stage

T = TypeVar("T")
Schedule = tuple[Fault, ...]
Effects = Iterable[Effect[..., Any]]

HORIZON = 30 * 24 * 3600.0  # how long workers are given after the plan
_FLAGGED_FOR = 3600.0  # and for how long after the longest `settles_within`, once only flagged sagas are left
_TRACE_ENDS = 30  # lines shown from each end of a long trace


@dataclass
class Exploration:
    """What `explore` tried, when the invariant held throughout."""

    schedules: int = 0
    boundaries: int = 0
    """The journal writes and outside calls of the run without faults."""
    depth: int = 0
    """Up to this many faults, every schedule was run. It is less than was asked for if `limit` was reached."""
    endings: Counter[str] = field(default_factory=Counter)
    """How the plan's saga ended: by its state, or `needs attention`."""

    def __str__(self) -> str:
        endings = ", ".join(f"{count} {name}" for name, count in self.endings.most_common())
        return (
            f"The invariant held in {self.schedules} schedules ({endings}), among them all of up to {self.depth}"
            f" fault{'s' * (self.depth != 1)} at {self.boundaries} boundaries."
        )


class Counterexample(AssertionError):
    """The invariant broke. `schedule` is the text to give to `replay=`, and the cause is the invariant's own error."""

    schedule: str = ""


def explore(
    plan: Callable[..., Any],
    invariant: Callable[..., Any],
    *,
    effects: Effects | Callable[[Any], Effects],
    world: Callable[..., Any],
    raises: type[Exception] | tuple[type[Exception], ...] = (),
    depth: int = 2,
    limit: int = 1000,
    late_by: Duration | None = None,
    replay: str | None = None,
    **options: Any,
) -> Exploration:
    """Run `plan(coordinator)` under every schedule of up to `depth` faults, but no more than `limit` schedules.

    Each run has an empty journal and a new `world()`, which tools get as `call.deps`. After recovery,
    `invariant(world, receipt)` must neither raise nor return False. If it does, this raises `Counterexample`, with
    the fewest faults that break it. `raises` names what the plan raises on purpose. `options` are the coordinator's.
    """
    __tracebackhide__ = True
    for name, number in (("depth", depth), ("limit", limit)):
        if type(number) is not int or number < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {number!r}")
    if not callable(world):
        raise TypeError("world must make a new world for each run: pass the class or a function, not an instance")
    if "clock" in options:
        raise TypeError("each run has a clock of its own. To get it, give world a parameter named clock")
    if in_a_loop():
        raise RuntimeError("explore starts an event loop for each run, so call it from a test that is not async")
    delay = None if late_by is None else seconds(late_by, "late_by")
    listed = [effects] if isinstance(effects, Effect) else effects if callable(effects) else list(effects)
    with closing(Scratch()) as scratch, _quiet():
        subject = _Subject(
            _taking(plan, "plan", "(coordinator) or (coordinator, world)", 1, 2),
            _taking(invariant, "invariant", "(world), (world, receipt) or (world, receipt, coordinator)", 1, 2, 3),
            listed, world, raises, delay, options, scratch, Clock()(),
        )  # fmt: skip
        return _search(subject, depth, limit) if replay is None else _replay(subject, _faults.parse(replay))


@dataclass
class _Subject:
    plan: Callable[..., Any]
    invariant: Callable[..., Any]
    effects: Effects | Callable[[Any], Effects]
    world: Callable[..., Any]
    raises: type[Exception] | tuple[type[Exception], ...]
    late_by: float | None
    options: dict[str, Any]
    scratch: Scratch
    began: float


def _taking(fn: Callable[..., Any], name: str, forms: str, *counts: int) -> Callable[..., Any]:
    """Call it with as many of the arguments as it needs."""
    function = Function(fn)
    count = next(filter(function.takes, counts), None)
    if count is None:
        raise TypeError(f"the {name} must take {forms}")
    return lambda *args: fn(*args[:count])


@contextmanager
def _quiet() -> Iterator[None]:
    """The engine warns of what each fault does."""
    log = logging.getLogger("saga")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def _search(subject: _Subject, depth: int, limit: int) -> Exploration:
    __tracebackhide__ = True
    found, level = Exploration(), [_Trial(subject, ())]
    level[0].run(found)
    found.boundaries = len(level[0].script.passed)
    if not found.boundaries:
        raise ValueError("the plan made no saga on the coordinator that it was given, so there is nothing to explore")
    families = [level[0].extensions()]
    while found.depth < depth:
        # One from each family in turn, so that a limit leaves out none of them altogether.
        schedules = [it for row in zip_longest(*families) for it in row if it]
        families = []
        for schedule in schedules:
            if found.schedules >= limit:
                if not found.depth:
                    warnings.warn(
                        f"explore stopped before it had tried each single fault. That takes limit={len(schedules) + 1}",
                        stacklevel=3,
                    )
                return found
            trial = _Trial(subject, schedule)
            trial.run(found)
            if found.depth + 1 < depth and schedule[-1].kind != "crash before" and not trial.script.missed:
                families.append(trial.extensions())
        found.depth += 1
    return found


def _replay(subject: _Subject, schedule: Schedule) -> Exploration:
    __tracebackhide__ = True
    found, trial = Exploration(), _Trial(subject, schedule)
    trial.run(found)
    found.boundaries = len(trial.script.passed)
    if missed := trial.script.missed:
        raise ValueError(
            f"the run never came to `{missed[0]}`, so this schedule shows nothing. If the plan or its effects have"
            " changed, explore again without replay="
        )
    return found


class _Trial:
    """One run of the plan, its recovery and its verdict."""

    coordinator: TestCoordinator

    def __init__(self, subject: _Subject, schedule: Schedule) -> None:
        self.subject, self.schedule = subject, schedule
        subject.scratch.empty()
        self.script = Script(schedule)
        self.stage = Stage(subject.scratch, Clock(subject.began), self.script, repeatable=True)
        self.stage.late_by = subject.late_by
        self._loop: asyncio.Runner | None = None
        self._exits = ExitStack()
        self._named = True  # the plan gave its sagas ids, so it can be run again

    def extensions(self) -> list[Schedule]:
        """This schedule with one more fault, after its last.

        A crash before a boundary leaves the same journal and services as one after the boundary before it, so only
        one of the two is combined with other faults.
        """
        last = self.schedule[-1] if self.schedule else None
        faults = []
        for at in self.script.passed:
            if at.struck == len(self.schedule):
                faults += [Fault(kind, at.target, at.nth) for kind in at.kinds if not (last and kind == "crash before")]
            elif last and last.kind not in CRASHES and (at.target, at.nth) == (last.target, last.nth):
                faults.append(Fault("crash after", at.target, at.nth))
        crashes = [fault for fault in faults if fault.kind in CRASHES]
        reruns = [Fault(it.kind, it.target, it.nth, rerun=True) for it in crashes if self._named]
        return [(*self.schedule, it) for it in (*(it for it in faults if it.kind not in CRASHES), *crashes, *reruns)]

    def run(self, found: Exploration) -> None:
        __tracebackhide__ = True
        found.schedules += 1
        with self._exits:
            world = self._make_world()
            effects = self.subject.effects
            self.coordinator = TestCoordinator(
                effects(world) if callable(effects) else effects,
                **{"deps": lambda: world, **self.subject.options, "_stage": self.stage},
            )
            try:
                self._play(world)
                self.stage.script = Script()  # what the invariant does is no part of the run
                receipt = self._judge(world)
            finally:
                self.coordinator.close()
        found.endings["needs attention" if receipt.needs_attention else receipt.state] += 1

    def _judge(self, world: Any) -> Receipt:
        __tracebackhide__ = True
        receipts = self.coordinator.receipts()
        self._named = not any(it.id == it.uid for it in self.stage.scratch.heads())
        receipt = receipts[0] if receipts else Receipt("", "aborted", False, "it never began", [], [], [])
        try:
            verdict = self._finish(self.subject.invariant(world, receipt, self.coordinator))
            if verdict is not None and verdict == False:  # noqa: E712, for 0 and NumPy's False too
                raise AssertionError("it returned False")
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # pytest.fail raises no Exception
            raise self._counterexample("The invariant fails", error, receipts) from error
        if verdict not in (None, True):  # a list may be of what is right, or of what is wrong
            raise TypeError(f"the invariant must assert, or return True or False, not a {type(verdict).__name__}")
        return receipt

    def _make_world(self) -> Any:
        factory = self.subject.world
        offered = {"clock": self.stage.clock, "url": self.stage.scratch.url}
        try:
            wanted = offered.keys() & signature(factory).parameters.keys()
        except ValueError:  # `dict` has no signature
            wanted = set()
        made = self._finish(factory(**{name: offered[name] for name in wanted}))
        if isinstance(made, AbstractContextManager):
            return self._exits.enter_context(made)
        if isinstance(made, AbstractAsyncContextManager):
            entered = self._finish(made.__aenter__())
            self._exits.callback(lambda: self._finish(made.__aexit__(None, None, None)))
            return entered
        return made

    def _finish(self, value: Any) -> Any:
        if not inspect.iscoroutine(value):
            return value
        if self._loop is None:
            self._loop = self._exits.enter_context(asyncio.Runner())
        return self._loop.run(value)

    def _drive(self, procedure: Procedure[T]) -> T:
        drivers = self.coordinator._runtime.drivers
        return self._loop.run(drivers.arun_own(procedure)) if self._loop else drivers.run_own(procedure)

    def _play(self, world: Any) -> None:
        """The plan, and then workers, starting again after each crash."""
        __tracebackhide__ = True
        stage, rerun, crashed = self.stage, True, False
        while True:
            process = self.coordinator._runtime
            try:
                if rerun and crashed:
                    self._drive(process.pass_time(stage.clock() + process.lease, workers=False))
                    stage.log("the plan is run from the top")
                if rerun:
                    self._attempt(world)
                process.check_alive()
                return self._recover()
            except (Crash, BaseExceptionGroup):
                if not process.dead:
                    raise
            assert stage.crash
            rerun, crashed = stage.crash.rerun, True
            dead, self.coordinator = self.coordinator, copy.copy(self.coordinator)
            self._exits.callback(dead.close)  # what is left of the plan keeps that one, and cannot reach the new
            self.coordinator.restart()

    def _attempt(self, world: Any) -> None:
        __tracebackhide__ = True
        try:
            self._finish(self.subject.plan(self.coordinator, world))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            self.coordinator._runtime.check_alive()
            self.stage.log(f"the plan raises {type(error).__name__}")
            if not self._expected(error):
                headline = "The plan raises an error that is not in raises=,"
                raise self._counterexample(headline, error, self.coordinator.receipts()) from error

    def _expected(self, error: BaseException) -> bool:
        """Without a fault, even our own errors mean that the plan or a tool is broken, and nothing would be tested."""
        if isinstance(error, BaseExceptionGroup) and all(map(self._expected, error.exceptions)):
            return True
        ours = isinstance(error, SagaError) and not isinstance(error, InvalidCall | NoSaga)
        return isinstance(error, self.subject.raises) or (ours and bool(self.script.struck))

    def _recover(self) -> None:
        """Let workers run. What a fault refused, and so left for a person, that person tries again."""
        stage, process = self.stage, self.coordinator._runtime
        actions = [
            it for contract in process.contracts.values() for it in (contract.do, contract.undo, contract.confirm)
        ]
        bounds = [it.probe.settles_within or 0.0 for it in actions if it and it.probe]
        horizon = stage.clock() + HORIZON

        def idle() -> bool:
            return not stage.delayed and stage.next_due(process.names, process.token, process.live) is None

        def stuck() -> bool:
            heads = stage.scratch.heads()
            return idle() or (not stage.delayed and all(it.state in SETTLED or it.needs_attention for it in heads))

        while True:
            self._drive(process.pass_time(horizon, done=stuck))
            receipts = self.coordinator.receipts() if stage.refused else []
            flagged = {op.key for it in receipts for op in it.operations if op.needs_attention}
            again = [key for key in stage.refused if key.removesuffix("-undo").removesuffix("-confirm") in flagged]
            if not again:
                return self._drive(process.pass_time(stage.clock() + max(bounds, default=0) + _FLAGGED_FOR, done=idle))
            stage.refused.remove(again[0])
            stage.log("a person has the refused call tried again")
            self.coordinator.retry(again[0], by="explore")

    def _counterexample(self, headline: str, error: BaseException, receipts: list[Receipt]) -> Counterexample:
        text, trace, count = ", ".join(map(str, self.schedule)), self.stage.trace, len(self.schedule)
        if len(trace) > 2 * _TRACE_ENDS + 1:
            trace[_TRACE_ENDS:-_TRACE_ENDS] = [f"{'':13}({len(trace) - 2 * _TRACE_ENDS} more lines)"]
        said = next(iter(str(error).splitlines()), traceback.extract_tb(error.__traceback__)[-1].line)
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        failure = Counterexample(
            "\n".join([
                f"{headline} {f'with {count} fault' + 's' * (count > 1) + f': {text}' if count else 'with no fault'}",
                f"{type(error).__name__}: {describe(said)}".removesuffix(": "),
                "", *trace, "", *map(str, receipts), "",
                f"To run only this schedule, pass replay={text!r} to explore{f' in {test}' if test else ''}.",
            ])
        )  # fmt: skip
        failure.schedule = text
        return failure
