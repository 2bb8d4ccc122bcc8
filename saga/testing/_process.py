"""A coordinator's process under test. The real engine and drivers run, with each step passing through here."""

from __future__ import annotations

import asyncio
import math
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._drivers import Drivers
from .._engine.core.execution import Execution
from .._engine.core.steps import Flush, Invoke, Pause, Procedure, Query, Spawn, Step
from .._engine.dispatch import settle
from .._rules.events import AboutLeg, JournalEvent
from .._rules.state import SagaState
from .._rules.transitions import NO_REPLY, UNVERIFIED
from .._runtime import Runtime
from ..effects.outcomes import Rejected, describe
from ..stores.journal import Journal
from ._clock import Owned
from ._faults import WRITE, Boundary, Crash, possible, target_of
from ._stage import Delayed, Stage, before_statement

T = TypeVar("T")

LATE_BY = 1.0
_EXACT_POLLS = 100  # in one wait. After that many, polls are spaced by a share of the time waited
_SPACING = 0.1
_REAL_STEP = 0.01  # how far time moves at once while someone is busy, when it goes at its real pace
_REAL_GRACE = 25  # of those steps, in which it stands still first
_WRITES = re.compile(r"\s*(?:INSERT INTO|UPDATE|DELETE FROM) saga_(\w+)")
_TABLES = {"sagas": "a claim, or a post to an inbox", "keys": "a business key", "places": "a lock row"}

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


class _Drivers(Drivers):
    def __init__(self, process: Process) -> None:
        super().__init__(process.writer, process)
        self._process = process

    def run(self, procedure: Procedure[T]) -> T:
        return self.run_own(self._process.watch(procedure))

    async def arun(self, procedure: Procedure[T]) -> T:
        return await self.arun_own(self._process.watch(procedure))

    def run_own(self, procedure: Procedure[T]) -> T:
        """For a procedure of the process itself, whose steps are to be taken as they are."""
        with self._process.stage.waiting.working():
            return super().run(procedure)

    async def arun_own(self, procedure: Procedure[T]) -> T:
        with self._process.stage.waiting.working():
            return await super().arun(procedure)


class _Pace:
    """Spaces out the polls of one long wait, so that polling for a day costs a few hundred."""

    def __init__(self, now: float) -> None:
        self._began, self._polls = now, 0

    def next(self, now: float, wanted: float) -> float:
        self._polls += 1
        return wanted if self._polls <= _EXACT_POLLS else max(wanted, now + (now - self._began) * _SPACING)


class Process(Runtime):
    """It has no threads of its own. The heartbeat and the worker act whenever the clock moves."""

    polls_inbox = False
    release_after = 0.0
    shares_its_loop = False  # a second thread would make the order of a workflow's calls vary
    drivers: _Drivers

    def __init__(self, like: Runtime, stage: Stage, *, works: bool) -> None:
        vars(self).update(vars(like))
        self.stage, self.store, self.works, self.dead = stage, stage.store, works, False
        self.live, self.late = Owned(), type(like.late)()
        self.routes = {}  # it stands in for the workers of every task queue
        self._start_afresh()
        self.drivers = _Drivers(self)
        # A transaction holds SQLite's one write lock across awaits, so then the event loop must not wait for that.
        self._inline = not any(contract.transactional for contract in self.contracts.values())

    def new_uid(self) -> str:
        return next(self.stage.uids)

    def ensure_heartbeat(self) -> None:
        """There is no heartbeat thread to start."""

    def start_flush(self, journal: Journal) -> None:
        """Each write is a step of its own, at which a test may crash."""

    def stop(self) -> None:
        """As a kill does: what is not written is lost, and the database rolls back what is open."""
        self.dead = True
        for execution in list(self.live.values()):
            execution.journal.fenced = True
            for tx in execution.transactions.copy():
                tx.close()
        self.stage.waiting.changed.fire()

    def watch(self, procedure: Procedure[T]) -> Procedure[T]:
        resume: Callable[[Any], Step] = procedure.send
        answer: Any = None
        pace = _Pace(self.stage.clock())
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                self.check_alive()
                return stop.value  # type: ignore[no-any-return]
            except Exception:
                self.check_alive()
                raise
            try:
                self.check_alive()
                resume, answer = procedure.send, (yield from self._take(step, pace))
            except BaseException as error:
                resume, answer = procedure.throw, error
            if self.dead or isinstance(answer, GeneratorExit):
                with suppress(Exception):  # it may try to make a step on its way out
                    procedure.close()
                raise answer if isinstance(answer, GeneratorExit | KeyboardInterrupt) else self._crashed()

    def _crashed(self) -> Crash:
        return Crash(f"the coordinator was killed ({self.stage.crash or 'by a restart'})")

    def check_alive(self) -> None:
        if self.dead:
            raise self._crashed() from None

    def _take(self, step: Step, pace: _Pace) -> Procedure[Any]:
        if isinstance(step, Flush):
            return (yield from self._flush(step.journal))
        if isinstance(step, Query):
            return (yield from self._query(step.fn))
        if isinstance(step, Invoke):
            return (yield from self._call(step) if step.leg else self._invoke(step))
        if isinstance(step, Spawn):
            return (yield replace(step, alone=not step.elsewhere))
        now = self.stage.clock()
        return (yield from self._sleep(step, pace.next(now, now + step.seconds)))

    # Boundaries.

    def _may_crash(self, when: str, at: Boundary) -> None:
        if fault := self.stage.script.strike(at, f"crash {when}"):
            self.stage.crash = fault
            self.stage.log(f"CRASH {when} {at}")
            self.stop()
        self.check_alive()

    def _flush(self, journal: Journal) -> Procedure[None]:
        if not journal.wants_write(self.stage.clock()):
            return
        at, execution = self.stage.script.reach(WRITE), self.live.get(journal.uid)
        self._may_crash("before", at)
        words = _what_is_written(execution.saga, journal) if execution else ()
        self.stage.log(f"{at}: {', '.join(words) or ('still owned' if journal.held else 'released')}")
        if self._inline:
            self.writer.flush(journal)
        else:
            yield Flush(journal)
        self._may_crash("after", at)

    def _query(self, fn: Callable[[], T]) -> Procedure[T]:
        """It is a boundary if it turns out to write."""
        found: list[Boundary] = []

        def notice(statement: str) -> None:
            if not found and (match := _WRITES.match(statement)):
                found.append(self.stage.script.reach(WRITE))
                self._may_crash("before", found[0])
                self.stage.log(f"{found[0]}: {_TABLES.get(match[1], match[1])}")

        def query() -> T:
            token = before_statement.set(notice)
            try:
                return fn()
            finally:
                before_statement.reset(token)

        answer: T = query() if self._inline else (yield Query(query))
        if found:
            self._may_crash("after", found[0])
        return answer

    def _call(self, step: Invoke) -> Procedure[Any]:
        stage, leg = self.stage, step.leg
        assert leg
        contract = self.contracts[leg.op.effect]
        at = stage.script.reach(target_of(contract.name, leg.kind, step.role), possible(contract, leg, step.role))
        self._may_crash("before", at)
        fault = stage.script.strike(at, "lose_request", "lose_reply", "arrive_late", "fail")
        kind, value = fault and fault.kind, None
        error: Exception | None = TimeoutError("no reply (a fault of the test)")
        if kind == "lose_request" or (kind == "fail" and step.role):
            stage.log(f"{at}: the request is LOST")
        elif kind == "fail":
            stage.log(f"{at}: the service REFUSES it")
            stage.refused.append(leg.key)
            error = Rejected("it was refused (a fault of the test)")
        elif fault and kind == "arrive_late":
            action = contract.action(leg.kind)
            bound = action.probe.settles_within if action and action.probe else None
            delays = fault.by, stage.late_by, LATE_BY if bound is None else min(LATE_BY, bound / 2)
            by = next(delay for delay in delays if delay is not None)
            stage.log(f"{at}: the request is DELAYED by {by:g} s")
            stage.delayed.append(
                Delayed(stage.clock() + by, str(at), replace(step, late=None, context=step.context or copy_context()))
            )
            yield from self._deliver()
        else:
            value, raised = yield from self._outcome(step, str(at), ", and the reply is LOST" if fault else "")
            error = error if fault else raised
        self._may_crash("after", at)
        if error:
            raise error
        return value

    def _outcome(self, step: Invoke, name: str, remark: str = "") -> Procedure[tuple[Any, Exception | None]]:
        try:
            value = yield from self._invoke(step)
        except Exception as error:
            self.stage.log(f"{name} raises {type(error).__name__}: {describe(str(error))[:200]}{remark}")
            return None, error
        self.stage.log(f"{name} returns {describe(_brief.repr(value))}{remark}")
        return value, None

    def _invoke(self, step: Invoke) -> Procedure[Any]:
        if self.stage.repeatable and not step.is_async and in_a_loop():  # one at a time, so that the order repeats
            step = replace(step, fn=partial(self._wait_for, step), is_async=True, timeout=None, late=None)
        return (yield step)

    def _wait_for(self, step: Invoke) -> Any:
        return self.drivers.threads.submit(step.fn).result(step.timeout)

    # Time.

    def pass_time(self, until: float, *, workers: bool = True, done: Callable[[], bool] = bool) -> Procedure[None]:
        """Move the clock to `until`, or until `done()`, stopping for each late request and for work that is due."""
        stage, pace = self.stage, _Pace(self.stage.clock())
        while True:
            yield from self._deliver()
            yield from self._beat()
            due = stage.next_due(self.names, self.token, self.live) if workers else None
            if due is not None and due <= stage.clock():
                yield from self.work()
                due = stage.next_due(self.names, self.token, self.live)
            stage.waiting.changed.fire()
            now = stage.clock()
            if now >= until or done():
                return
            due = math.inf if due is None else pace.next(now, max(due, now + 0.001))
            stage.clock._reach(min(until, due, *(it.arrives for it in stage.delayed)))

    def work(self) -> Procedure[int]:
        """A worker's pass over each saga that is due. Returns how many there were."""
        yield from self._beat()
        by, count = self.stage.clock(), 0
        claimed = yield from self._query(partial(self.claim_due, by, 2**31, self.names))
        for execution in [Execution.take_over(self, stored) for stored in sorted(claimed, key=lambda it: it.uid)]:
            count += 1
            yield from self.watch(settle.work(execution, 0.0))
        return count

    def _deliver(self) -> Procedure[None]:
        delayed = self.stage.delayed
        while delayed and (first := min(delayed, key=lambda it: it.arrives)).arrives <= self.stage.clock():
            delayed.remove(first)
            yield from self._outcome(first.step, f"{first.name} ARRIVES, and")

    def _beat(self) -> Procedure[None]:
        for execution in list(self.live.values()):
            if execution.tick(self.stage.clock()):
                yield from self._flush(execution.journal)
        yield from self.watch(self.deliver_late())

    def _sleep(self, step: Pause, until: float) -> Procedure[None]:
        stage, waiting, patience = self.stage, self.stage.waiting, _REAL_GRACE
        while True:
            with waiting.sleeping(step, until) as sleeper:
                yield Pause(0.0, waiting.changed, waiting.changed.count)  # tasks that are about to start go first
                while True:
                    seen, now = waiting.changed.count, stage.clock()
                    if self.dead or sleeper.is_due(now):
                        return
                    executions = list(self.live.values())
                    if (goal := waiting.next_stop(sleeper, executions, now, regardless=False)) is not None:
                        break
                    yield Pause(_REAL_STEP, waiting.changed, seen)
                    patience -= waiting.changed.count == seen
                    if patience < 0 and waiting.next_stop(sleeper, executions, now, regardless=True) is not None:
                        goal, patience = now + _REAL_STEP, 0
                        break
            yield from self.pass_time(goal, workers=self.works, done=lambda: step.signal.count != step.seen)


def in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


_SAID = {NO_REPLY: "unknown", "not_sent": "not sent", UNVERIFIED: "to be verified"}


def _what_is_written(saga: SagaState, journal: Journal) -> list[str]:
    words = [_in_words(saga, event) for event in journal.unwritten()]
    for work in journal.attached:
        tables = {"keys": work.keys, "places": work.add or work.deletes}
        words += [_TABLES[table] for table, is_changed in tables.items() if is_changed]
        words += [_in_words(saga, event) for event in work.foreseen]
    return list(filter(None, words))


def _in_words(saga: SagaState, event: JournalEvent) -> str | None:
    def name(event: AboutLeg) -> str:
        return target_of(saga.ops[event["op"]].effect, event.get("leg", "do"))

    match event["e"]:
        case "begun":
            return f"{saga.id} begins"
        case "commit_requested":
            return "asked to commit"
        case "moved":
            return event["to"]
        case "sent":
            return f"about to send {name(event)}"
        case "outcome":
            return f"{name(event)} is {_SAID.get(event['is'], event['is'])}"
        case "given_up":
            return f"{name(event)} is given up"
        case "flagged" if event["why"]:
            return f"{name(event)} is flagged: {event['why']}"
    return None
