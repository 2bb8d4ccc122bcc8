"""Puts a contract's promises to a sandbox of the real service."""

from __future__ import annotations

import copy
import inspect
import os
import reprlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast
from uuid import uuid4

from .._drivers import Drivers
from .._engine.core.steps import Invoke, Procedure
from .._engine.dispatch import attempts, call_inputs, outcomes
from .._internal import contract_of
from .._rules.state import SUFFIX
from .._rules.transitions import LegKind
from ..effects import tested
from ..effects.call import Call
from ..effects.contract import Action, Contract
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.outcomes import SagaError, describe
from ..effects.signatures import Function
from ..effects.tested import Standing, name_of
from ..effects.values import decode
from ..stores.writer import Writer
from ._clock import Clock

Arguments = Mapping[str, Any] | Callable[[], Mapping[str, Any]]

_TRIES = 3
_LANDED = ("done", "partial")
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


@dataclass
class ContractReport:
    effect: str
    found: dict[str, Standing]
    """By promise, such as `undo.idempotent`: its `status` (`tested`, `disproved`, or still `declared`) and `why`."""
    evidence: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def disproved(self) -> list[str]:
        return [name for name, it in self.found.items() if it.status == "disproved"]

    def __str__(self) -> str:
        lines = [f"{self.effect}: {'its contract is WRONG' if self.disproved else 'no promise was disproved'}"]
        for name, (status, why) in self.found.items():
            lines.append(f"  {name} is {status}: {why}")
            lines += [f"    {self.evidence[name]}"] if name in self.evidence else []
        return "\n".join(lines)


class BrokenContract(AssertionError):
    """The service broke a promise of the contract. `report` says which."""

    report: ContractReport


def check_contract(
    effect: Effect[..., Any],
    arguments: Arguments,
    *,
    observe: Callable[[], Any],
    deps: Any = None,
    context: Mapping[str, Any] | None = None,
    patience: Duration = 10,
    clock: Clock | None = None,
    save: str | os.PathLike[str] | None = tested.FILE,
) -> ContractReport:
    """Make real calls, some of them twice, and compare what `observe()` sees. Point it at a sandbox only.

    `arguments` are the effect's, or a function that makes new ones for each of up to three operations. `observe`
    reads the service's state, as a value that `==` compares. `patience` is how long a change may take to show.
    The results go to the file `save`, for `saga check`. Then, if a promise was broken, this raises `BrokenContract`.
    """
    __tracebackhide__ = True
    if not isinstance(effect, Effect):
        raise TypeError(f"{effect!r:.80} is not an effect. An undo, a confirm or a probe is tested with its effect")
    contract, path = contract_of(effect), None if save is None else Path(save).expanduser().resolve()
    contract.check()
    if not tested.promises(contract):
        raise ValueError(f"{contract.name} makes no promise to test: of `idempotent`, a probe or an undo, to a service")
    if inspect.isbuiltin(method := observe):  # such as `rows.copy`, which has no signature
        observe = lambda: method()  # noqa: E731
    if not (callable(observe) and Function(observe).takes(0)):
        raise TypeError("observe must be a function without parameters, which returns the service's state")
    if path:
        tested.read(path)  # refuse a file that cannot be used before any call is made
        path.parent.mkdir(parents=True, exist_ok=True)
    blank = Call("", saga_id="check_contract", context=context or {}, deps=deps)
    with closing(
        _Tester(contract, arguments, Function(observe), blank, seconds(patience, "patience"), clock)
    ) as tester:
        try:
            tester.run()
        except _Stuck as error:
            if not tester.report.disproved:
                raise SagaError(f"{contract.name} could not be tested: {error}") from error.__cause__
    if path:
        tested.save(path, contract, tester.report.found)
    if tester.report.disproved:
        broken = BrokenContract(str(tester.report))
        broken.report = tester.report
        raise broken
    return tester.report


class _Stuck(Exception):
    """The test cannot go on, which says nothing against the contract."""


class _Reply(NamedTuple):
    said: str  # as in an `outcome` event
    result: Any = None
    reason: str = ""
    handle: Any = None
    error: Exception | None = None


class _Sent(NamedTuple):
    call: Call
    result: Any
    before: Any  # what `observe` saw
    after: Any
    took: float  # until that showed


def _show(value: Any) -> str:
    return describe(_brief.repr(value))


class _Tester:
    def __init__(
        self,
        contract: Contract,
        arguments: Arguments,
        observe: Function,
        blank: Call,
        patience: float,
        clock: Clock | None,
    ) -> None:
        self.contract, self.arguments, self.observer, self.blank = contract, arguments, observe, blank
        self.patience = patience
        self.now: Callable[[], float] = clock or time.monotonic
        self.sleep: Callable[[float], None] = clock.sleep if clock else time.sleep
        self.drivers = Drivers(cast(Writer, None))  # it only invokes
        unreached = Standing("declared", "the test did not get that far")
        self.report = ContractReport(contract.name, dict.fromkeys(tested.promises(contract), unreached))

    def close(self) -> None:
        self.drivers.threads.close()

    def run(self) -> None:
        """Each experiment has an operation of its own, so that one broken promise does not spoil the next test."""
        contract = self.contract
        if (first := self.observe()) != (second := self.observe()):
            raise _Stuck(
                f"with no call between, observe() returned {_show(first)} and then {_show(second)}. It must return a"
                " value that == compares, without times or anything else that changes by itself"
            )
        done = self.make(probing=True)
        if contract.undo:
            undone = self.send("undo", self.following(done, "undo"), probing=True, expected=[done.before])
            if undone.after == done.before:
                self.note("undo", "tested", "it restores the state")
            else:
                evidence = f"before the effect {_show(done.before)}, after its undo {_show(undone.after)}"
                self.note("undo", "disproved", "it does not restore the state", evidence)
            self.repeat("undo", undone)
            if contract.do.key_life:
                done = self.make()
        if contract.do.key_life:
            duplicates = self.repeat("do", done)
            if contract.undo:
                with suppress(_Stuck):
                    undone = self.send("undo", self.following(done, "undo"))
                    for result in duplicates or self.straggle(done, undone):  # tidy up
                        call = replace(undone.call, key=undone.call.key + "-2", result=result)
                        self.send("undo", call, expected=[done.before])
        if contract.confirm and any(name.startswith("confirm.") for name in self.report.found):
            self.repeat("confirm", self.send("confirm", self.following(self.make(), "confirm"), probing=True))

    def note(self, name: str, status: str, why: str, evidence: str = "") -> None:
        if name in self.report.found and self.report.found[name].status != "disproved":
            self.report.found[name] = Standing(status, why)
            if evidence:
                self.report.evidence[name] = evidence

    # Calling the user's code, as the engine does.

    def invoke(self, step: Invoke) -> Any:
        def procedure() -> Procedure[Any]:
            return (yield step)

        return self.drivers.run(procedure())

    def observe(self) -> Any:
        return copy.deepcopy(self.invoke(call_inputs.ask(self.observer)))

    def action(self, kind: LegKind) -> Action:
        return self.contract.action(kind) or self.contract.do

    def ask(self, kind: LegKind, call: Call, *, probe: bool = False) -> _Reply:
        action, value, error = self.action(kind), None, None
        call = replace(call, args=copy.deepcopy(call.args), _serves=(self.contract, kind))
        try:
            if probe and action.probe:
                value = self.invoke(call_inputs.ask(action.probe.function, call, timeout=action.timeout))
            else:
                attempt = attempts.bind(self.contract, action, kind, call)
                value = self.invoke(Invoke(attempt, action.function.is_async, action.timeout))
        except Exception as raised:
            error = raised
        outcome, result = (
            outcomes.of_probe(action, kind, value, error, call)
            if probe
            else outcomes.of_tool(action, value, error, call)
        )
        return _Reply(outcome["is"], result, outcome.get("reason", ""), decode(outcome.get("handle")), error)

    def polls(self, lasting: float, at: float = 0.0) -> Iterator[float]:
        """Yields the time gone by: now, ever less often, `at` that time, and at the end."""
        began, pause = self.now(), 0.02
        while (gone := self.now() - began) < lasting:
            yield gone
            left = (at if gone < at else lasting) - (self.now() - began)
            self.sleep(max(min(pause, left), 1e-6))
            pause *= 1.5
        yield gone

    # Experiments.

    def make(self, *, probing: bool = False) -> _Sent:
        contract, parameters = self.contract, self.contract.parameters
        given = self.arguments() if callable(self.arguments) else self.arguments
        if not isinstance(given, Mapping):
            raise TypeError(f"arguments must be a dict, or a function that returns one, not {type(given).__name__}")
        try:
            args = parameters.load(parameters.store(parameters.bind((), given)))
        except ValueError as error:
            raise ValueError(f"{contract.name} cannot be called with these arguments: {error}") from None
        call = replace(self.blank, key=f"{uuid4().hex}-1-0", args=args)
        if contract.snapshot:
            shape = contract.snapshot.result
            call.before = shape.load(shape.store(shape.validate(self.invoke(call_inputs.ask(contract.snapshot, call)))))
        done = self.send("do", call, probing=probing)
        if done.after == done.before:
            raise _Stuck(
                f"it succeeded, and {self.patience:g} s later observe() still returns {_show(done.before)}. Either"
                " observe does not read what it changes, or the service dropped it"
            )
        return done

    def following(self, done: _Sent, kind: LegKind) -> Call:
        return replace(done.call, key=done.call.key + SUFFIX[kind], result=done.result)

    def send(self, kind: LegKind, call: Call, *, probing: bool = False, expected: list[Any] | None = None) -> _Sent:
        """Make a call once, and wait for its result and for the state to change, or to be the `expected` one."""
        before = self.observe()
        probe = self.action(kind).probe
        probing = probing and probe is not None and not probe.needs_handle and self.is_absent(kind, call)
        for _ in range(_TRIES):
            if (reply := self.ask(kind, call)).said != "not_sent":
                break
            self.sleep(0.2)
        ended = self.now()
        if reply.said not in (*_LANDED, "pending"):
            raise _Stuck(f"{'it' if kind == 'do' else f'its {kind}'} did not succeed: {reply.reason}") from reply.error
        if probing:
            self.find(kind, call)
        if reply.said == "pending":
            reply = self.finish(kind, call, reply)
        for _ in self.polls(self.patience):
            after = self.observe()
            if after == expected[0] if expected else after != before:
                break
        return _Sent(call, reply.result, before, after, self.now() - ended)

    def finish(self, kind: LegKind, call: Call, reply: _Reply) -> _Reply:
        if self.action(kind).probe is None:
            raise _Stuck("it returned Pending, and has no probe to ask for its result")
        for _ in self.polls(self.patience):
            if (answer := self.ask(kind, replace(call, handle=reply.handle), probe=True)).said in _LANDED:
                return answer
        raise _Stuck(f"{self.patience:g} s after it returned Pending, {answer.reason or f'it is {answer.said}'}")

    def of_the_probe(self, kind: LegKind, status: str, why: str, evidence: str = "") -> None:
        self.note(name_of(kind, "probe"), status, why, evidence)
        self.note(name_of(kind, "settles_within"), status, why)

    def is_absent(self, kind: LegKind, call: Call) -> bool:
        answer = self.ask(kind, call, probe=True)
        if answer.said == "error":
            self.of_the_probe(kind, "declared", "the probe gave no answer before the call", answer.reason)
        elif answer.said != "absent":
            why = "the probe does not say Absent of a call that was never made"
            self.of_the_probe(kind, "disproved", why, f"it says {answer.said}: {answer.reason or _show(answer.result)}")
        return answer.said == "absent"

    def find(self, kind: LegKind, call: Call) -> None:
        """The probe is given no handle and no result, as after a lost reply."""
        probe = self.action(kind).probe
        bound = probe.settles_within if probe else None
        for gone in self.polls((bound or 0.0) + self.patience, bound or 0.0):
            answer = self.ask(kind, call, probe=True)
            if answer.said == "absent" and bound is not None and gone >= bound:
                why = f"the probe still says Absent after {bound:g} s"
                self.note(name_of(kind, "settles_within"), "disproved", why, f"it last said so after {gone:.2f} s")
            if answer.said in _LANDED:
                self.note(name_of(kind, "settles_within"), "tested", "the probe finds the call in time")
                return self.note(name_of(kind, "probe"), "tested", "it says Absent before the call, and finds it after")
            if answer.said == "rejected":
                break
        if answer.said in ("absent", "rejected"):
            self.of_the_probe(kind, "disproved", "the probe does not find a call that succeeded", answer.reason)
        else:
            self.of_the_probe(kind, "declared", "the probe came to no answer; raise patience=", answer.reason)

    def repeat(self, kind: LegKind, first: _Sent) -> list[Any]:
        """Send it again with its key. Returns the result of the duplicate, if it made one."""
        name = name_of(kind, "idempotent")
        if name not in self.report.found:
            return []
        if first.after == first.before:
            self.note(name, "declared", "observe() does not see the first call, so it would not see a second")
            return []
        for attempt in range(2, 2 + _TRIES):
            reply = self.ask(kind, replace(first.call, attempt=attempt))
            if reply.said not in ("lost", "not_sent"):
                break
            self.sleep(0.2)
        after = self.watch(first.after, first)
        if reply.said == "pending" and after == first.after:
            reply, after = self.finish(kind, first.call, reply), self.observe()
        differs = kind == "do" and reply.said in _LANDED and reply.result != first.result
        if after != first.after:
            evidence = f"after one call {_show(first.after)}, after two {_show(after)}"
            self.note(name, "disproved", "a re-send with the same key takes effect again", evidence)
        elif differs:
            evidence = f"first {_show(first.result)}, then {_show(reply.result)}"
            self.note(name, "disproved", "a re-send with the same key gives another result", evidence)
        elif reply.said in ("not_sent", "denied"):
            self.note(name, "declared", "the re-send did not reach the service", reply.reason)
        elif reply.said not in _LANDED:
            self.note(name, "disproved", "a re-send with the same key fails, though the first succeeded", reply.reason)
        else:
            self.note(name, "tested", "a re-send with the same key changes nothing")
        return [reply.result] if differs else []

    def straggle(self, done: _Sent, undone: _Sent) -> list[Any]:
        """A request that timed out can arrive after its re-send has been undone. Returns as `repeat` does."""
        if self.report.found["idempotent"].status != "tested" or undone.after != done.before:
            return []
        reply = self.ask("do", done.call)
        if (after := self.watch(undone.after, done)) == undone.after:
            return []
        why = "a request with the same key that arrives after the undo takes effect again"
        self.note("idempotent", "disproved", why, f"after the undo {_show(undone.after)}, then {_show(after)}")
        return [reply.result if reply.said in _LANDED else done.result]

    def watch(self, state: Any, first: _Sent) -> Any:
        """What `state` becomes. A duplicate may be as slow to show as the `first` call was."""
        for _ in self.polls(2 * first.took):
            if (after := self.observe()) != state:
                break
        return after
