"""From a call's arguments to its operation: validating it, finding the one that it repeats, or recording a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import Conflict, Diverged
from .._rules import branches, order
from .._rules.fold import about
from .._rules.state import Event, Op
from ..effects import names, profiles
from ..effects.contract import Contract
from ..effects.outcomes import Denied, InvalidCall, NoSaga, describe
from ..effects.values import Ref, decode, is_plain
from . import inputs, joining, marking
from .handles import Handle
from .ownership import Run
from .session import Session

MAX_OPERATIONS = 100_000


@dataclass(slots=True)
class Request:
    contract: Contract
    args: dict[str, Any]  # as stored
    uses: tuple[int, ...] = ()
    unfilled: Sequence[str] = ()  # the arguments that hold refs
    filled: dict[str, Any] | None = None
    business_key: str | None = None
    writes: list[str] | None = None
    reads: list[str] | None = None
    needs_approval: bool = False

    def values(self) -> dict[str, Any]:
        return self.contract.parameters.load(self.filled or self.args, () if self.filled else self.unfilled)

    def scrub(self, session: Session, text: object) -> str:
        given = {name: decode(value) for name, value in (self.filled or self.args).items()}
        return marking.scrub(session.run.saga, self.contract, given, str(text))


class Held(Exception):
    """A call cannot be recorded until another branch's operation is out of its way."""

    def __init__(self, op: Op) -> None:
        self.op = op


def invalid(session: Session, effect: str, problem: object) -> InvalidCall:
    return InvalidCall(f"saga {session.run.saga.id!r}: {effect} was not sent: {describe(str(problem))}")


def validate(session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Request:
    run = session.run
    if session.ended:
        raise NoSaga(f"saga {run.saga.id!r}: its block has ended, so {contract.name} was not sent")
    given: dict[str, Any] = {}
    try:
        given = contract.parameters.bind(args, kwargs)
        unfilled = [name for name, v in given.items() if not is_plain(v) and inputs.find_in(v, (Handle, Ref))]
        used: set[int] = set()
        for name in unfilled:
            given[name] = inputs.replace_in(given[name], (Handle, Ref), lambda it: _as_ref(run, it, used))
        return Request(contract, contract.parameters.store(given, unfilled), tuple(sorted(used)), unfilled)
    except ValueError as error:
        raise invalid(session, contract.name, marking.scrub(run.saga, contract, given, str(error))) from None


def _as_ref(run: Run, it: Handle | Ref, used: set[int]) -> Ref:
    ref = it if isinstance(it, Ref) else Ref(it.key)
    leg = run.saga.find(ref.key)
    if leg is None:
        raise ValueError("an argument is an operation of another saga; pass its value instead")
    used.add(leg.op.n)
    return ref


def name_resources(session: Session, request: Request) -> None:
    try:
        _name(request, request.values())
    except Exception as error:
        problem = request.scrub(session, error if type(error) is ValueError else describe(error))
        raise invalid(session, request.contract.name, f"its key or resources cannot be named: {problem}") from None


def _name(request: Request, values: dict[str, Any]) -> None:
    contract = request.contract
    request.writes = names.render(contract.writes_known, values)
    request.reads = names.render(contract.reads, values)
    if keys := names.render(contract.key, values):
        if any(inputs.find_in(values.get(field), (Ref,)) for field in contract.key[0].fields):
            raise ValueError("a business key cannot be made from the result of an operation that is not confirmed")
        request.business_key = keys[0]


def identify(session: Session, request: Request, *, by_model: bool) -> Op | None:
    """The operation that a call joins or replays. The caller holds the lock."""
    saga, name = session.run.saga, request.contract.name
    op = session.match(name, request.args, by_model=by_model)
    if op is None and request.business_key is not None:
        op = saga.business_keys.get(request.business_key)
        if op and op.discarded and session.replaying:
            raise Conflict(f"saga {saga.id!r}: {name} was not sent. When it was first called, {op.do.reason}")
        if op is None or op.void or (op.lost and op.joined):
            return None
        if branches.on_its_way_out(op):
            raise Held(op)
        if not joining.same_request(op, name, request.filled or request.args):
            raise joining.conflict(saga, name, op)
        session.matched(op)
        if op.branch not in (None, session.branch) and session.branch not in op.shared_with and not session.replaying:
            session.run.record(about(op.do, "shared", branch=session.branch and session.branch.n), urgent=True)
    return op


def create(session: Session, request: Request, extra: Event | None = None) -> Op:
    """Record a new operation. The caller holds the lock."""
    run, contract = session.run, request.contract
    saga = run.saga
    if session.replaying:
        raise Diverged(
            f"saga {saga.id!r} is {saga.state}, and has no such call of {contract.name} to replay. Nothing was sent."
            " New work needs a new saga id"
        )
    if saga.decided or saga.doom or session.branch:
        session.check_open(f"{contract.name} was not sent")
    if len(saga.ops) >= MAX_OPERATIONS:
        raise invalid(session, contract.name, f"a saga holds at most {MAX_OPERATIONS:,} operations; split the plan")

    physical = contract.transactional and saga.backout == "physical"
    if saga.profile:
        _check_profile(session, contract, physical)
    staged = (
        saga.enqueued or request.needs_approval or (contract.waits_for_commit and not (contract.read_only or physical))
    )
    after, details = session.seen, dict(extra or ())
    if request.uses or request.writes or request.reads or request.business_key is not None:
        staged, after = _place(session, request, staged, details)
    if saga.branches:
        after = after | _in_branch(session, request, details)
    if saga.labelled and contract.open_world and not staged:
        for label in saga.confined & order.labels_after(saga, after):
            raise Denied(
                f"saga {saga.id!r}: {contract.name} was not sent. It is open-world, comes after a result labelled"
                f" {label}, and would run at once, with no approval. Declare it stageable, with approval="
            )
    behind = (session.unmatched or session.retraced) and not contract.read_only
    if behind and not session.adopt(contract.name, request.args, session.branch):
        session.check_not_diverged(f"a new call of {contract.name}")
    if staged:
        details["staged"] = True
    if contract.labels:
        details["labels"] = contract.labels
    if (contract.sensitive or contract.do.sensitive or saga.echoes) and (marks := marking.marks(saga, request)):
        details["sensitive"] = marks
    if request.needs_approval:
        details["approval"] = details["gated"] = True
    contested = (saga.open or saga.entering or saga.spoilers) and contract.irreversible
    if contract.preview and not saga.enqueued if staged else contested:
        details["gated"] = True
    traits = contract.traits + "p" if physical and not staged else contract.traits
    event = {"e": "called", "effect": contract.name, "args": request.args, "traits": traits}
    run.record({**event, "after": sorted(after), **details}, urgent=staged)
    return saga.ops[-1]


def _check_profile(session: Session, contract: Contract, physical: bool) -> None:
    assessment = profiles.assess(contract, physical=physical)
    for profile in session.run.saga.profile:
        for anomaly, gap in assessment.gaps([profile]).items():
            problem = f"the saga must be {profile}, and its contract leaves {anomaly} open: {gap.why}"
            raise invalid(session, contract.name, f"{problem}. Declare {gap.fix}")


def _place(session: Session, request: Request, staged: bool, details: Event) -> tuple[bool, set[int]]:
    """Order a call behind its refs and resources. Returns whether it is staged, and what it comes after."""
    saga, contract = session.run.saga, request.contract
    writes, reads = request.writes or [], request.reads or []
    for used in (saga.ops[n] for n in request.uses if branches.on_its_way_out(saga.ops[n])):
        raise invalid(session, contract.name, f"it needs the result of {used.effect}, whose branch was discarded")
    behind = next((saga.ops[n] for n in request.uses if saga.ops[n].state == "staged"), None)
    behind = behind or order.staged_on(saga, writes, contract.commutes)
    if behind and (contract.read_only or contract.stageable is False):
        raise invalid(session, contract.name, f"it cannot be staged, and comes after {behind.effect}, which is")
    staged = staged or behind is not None or (bool(request.uses) and request.filled is None)
    named = {"uses": request.uses, "filled": request.filled, "writes": writes, "reads": reads}
    details |= {key: value for key, value in {**named, "commutes": contract.commutes}.items() if value}
    if request.business_key is not None:
        details["business_key"] = request.business_key
    if writes or reads or request.business_key is not None:
        details["gated"] = True
    return staged, comes_after(session, request, staged)


def comes_after(session: Session, request: Request, staged: bool) -> set[int]:
    saga = session.run.saga
    edges = order.resource_edges(saga, request.writes or (), request.reads or (), request.contract.commutes)
    return session.seen | set(request.uses) | {n for n in edges if staged or saga.ops[n].state != "staged"}


def _in_branch(session: Session, request: Request, details: Event) -> set[int]:
    """Note a call's branch, and return the writes of other branches that it builds on."""
    saga, contract = session.run.saga, request.contract
    access = saga, session.branch, request.writes or (), request.reads or (), contract.commutes
    if other := branches.in_the_way(*access):
        raise Held(other)
    if contract.commutes is None and (why := branches.lost_update(saga, session.branch, request.writes or ())):
        raise Conflict(f"saga {saga.id!r}: {contract.name} was not sent. {request.scrub(session, why)}")
    built_on = branches.built_on(*access)
    if not contract.read_only:
        built_on |= {n for n in session.peeked if not saga.ops[n].lost}
    if session.branch:
        details["branch"] = session.branch.n
    if built_on:
        details["built_on"] = sorted(built_on)
    return built_on
