"""From a call's arguments to its operation: validating it, finding the one that it repeats, or recording a new one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from ..._errors import Conflict, Diverged, in_saga, not_sent
from ..._rules import approvals, branches, isolation, labels, masking, order, staged_by_model
from ..._rules.answer_gate import TURN
from ..._rules.events import CallDetails, Called, Marks
from ..._rules.fold import leg_event
from ..._rules.redactor import MASK, Redactor
from ..._rules.state import Op, SagaState
from ...effects import names, profiles
from ...effects.contract import Contract
from ...effects.identity import same_value
from ...effects.outcomes import Denied, InvalidCall, NoSaga, describe, printable
from ...effects.parameters import holding_refs
from ...effects.values import Ref, decode
from ..core.base_runtime import log
from ..core.execution import Execution
from ..dispatch import business_keys, call_inputs, transactional
from ..dispatch.operation_handle import Handle
from .state import IF_A_RETRY, Session

MAX_OPERATIONS = 100_000
_LONGEST_TITLE = 300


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
    labels: frozenset[str] | None = None  # those that its predicate was asked with
    task: str | None = None  # as in `Called`

    def values(self) -> dict[str, Any]:
        return self.contract.parameters.load(self.filled or self.args, () if self.filled else self.unfilled)

    def for_names(self) -> dict[str, Any]:
        return self.contract.parameters.for_names(self.filled or self.args, () if self.filled else self.unfilled)

    def is_apart_from(self, op: Op) -> bool:
        """Whether its key or its resources tell it from a call that differs only in defaults, such as a new id."""
        named_apart = op.business_key != self.business_key or not set(self.writes or ()) <= set(op.writes)
        return named_apart and not all(same_value(it, op.args.get(name, it)) for name, it in self.args.items())

    def scrub(self, session: Session, text: object) -> str:
        given = {name: decode(value) for name, value in (self.filled or self.args).items()}
        return scrub(session.execution.saga, self.contract, given, str(text))


class Stored(dict[str, Any]):
    """In place of a call's keyword arguments: their stored form, as another process made it."""


class Held(Exception):
    """A call cannot be recorded while another branch's operation blocks it."""

    def __init__(self, op: Op) -> None:
        self.op = op


class AskAgain(Exception):
    """A call comes after a label that its approval predicate was not shown."""


def invalid(session: Session, effect: str, problem: object) -> InvalidCall:
    return in_saga(InvalidCall, session.execution.saga.id, f"{effect} was not sent: {describe(str(problem))}")


def validate(session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Request:
    execution = session.execution
    used: set[int] = set()
    if session.ended:
        raise NoSaga(f"saga {execution.saga.id!r}: its block has ended, so {contract.name} was not sent")
    try:
        if isinstance(kwargs, Stored):
            stored, unfilled = dict(kwargs), holding_refs(kwargs)
            if why := contract.parameters.misfit(stored):
                raise ValueError(why)
            for ref in call_inputs.find_in([decode(stored[name]) for name in unfilled], (Ref,)):
                _as_ref(execution, used, ref)
        else:
            stored, unfilled = store_arguments(contract, args, kwargs, Handle, partial(_as_ref, execution, used))
    except ValueError as error:
        raise invalid(session, contract.name, masking.text(execution.saga, str(error))) from None
    return Request(contract, stored, tuple(sorted(used)), unfilled)


def store_arguments(
    contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any], operation: type, as_ref: Callable[[Any], Ref]
) -> tuple[dict[str, Any], list[str]]:
    """A call's arguments in their stored form, and the names of those that hold a ref or an `operation`.

    Raises a `ValueError` that shows no sensitive argument.
    """
    given: dict[str, Any] = {}
    parameters, kinds, unfilled = contract.parameters, (operation, Ref), []
    try:
        given = parameters.bind(args, kwargs)
        for name, value in given.items():
            if type(value) not in (str, int) and call_inputs.find_in(value, kinds):
                given[name] = call_inputs.replace_in(value, kinds, as_ref)
                unfilled.append(name)
        return parameters.with_form(parameters.store(given, unfilled), len(args), given), unfilled
    except ValueError as error:
        raise ValueError(scrub(None, contract, given, str(error))) from None


def _as_ref(execution: Execution, used: set[int], it: Handle | Ref) -> Ref:
    ref = it if isinstance(it, Ref) else Ref(it.key)
    leg = execution.saga.find(ref.key)
    if leg is None:
        raise ValueError("an argument is an operation of another saga; pass its value instead")
    used.add(leg.op.n)
    return ref


def name_resources(session: Session, request: Request) -> None:
    try:
        _name(request, request.for_names())
    except Exception as error:
        problem = request.scrub(session, error if type(error) is ValueError else describe(error))
        raise invalid(session, request.contract.name, f"its key or resources cannot be named: {problem}") from None


def _name(request: Request, values: dict[str, Any]) -> None:
    contract = request.contract
    request.writes = names.render(contract.writes_known, values)
    if contract.snapshot and contract.undo and not (request.writes or contract.writes_new):
        request.writes = [isolation.UNNAMED]
    request.reads = names.render(contract.reads, values)
    if keys := names.render(contract.key, values):
        if any(call_inputs.find_in(values.get(field), (Ref,)) for field in contract.key[0].fields):
            raise ValueError("a business key cannot be made from the result of an operation that is not confirmed")
        request.business_key = keys[0]


def identify(session: Session, request: Request, *, by_model: bool) -> Op | None:
    """The operation that a call joins or replays. The caller holds the lock."""
    saga, name = session.execution.saga, request.contract.name
    op = session.match(name, request.args, by_model=by_model, is_apart=request.is_apart_from, task=request.task)
    if op is None and request.business_key is not None:
        op = saga.business_keys.get(request.business_key)
        if op and op.discarded and session.replaying:
            raise not_sent(Conflict, saga.id, name, f"When it was first called, {op.do.reason}")
        if op is None or op.void or (op.in_discarded_branch and op.joined):
            return None
        if branches.awaits_undo(op):
            raise Held(op)
        if not business_keys.same_request(op, name, request.filled or request.args):
            raise business_keys.conflict(saga, name, request.filled or request.args, op)
        session.matched(op)
        if op.branch not in (None, session.branch) and session.branch not in op.shared_with and not session.replaying:
            branch = session.branch.n if session.branch else None
            session.execution.record(leg_event(op.do, {"e": "shared", "branch": branch}), urgent=True)
    return op


def create(session: Session, request: Request, extra: CallDetails | None = None) -> Op:
    """Record a new operation. The caller holds the lock."""
    execution, contract = session.execution, request.contract
    saga = execution.saga
    if session.replaying:
        raise Diverged(
            f"saga {saga.id!r} is {saga.state}, and has no such call of {contract.name} to replay"
            f"{session.nearest(contract.name, request.args)}. Nothing was sent. {IF_A_RETRY}"
        )
    if saga.decided or saga.abort_reason or session.branch:
        session.check_open(f"{contract.name} was not sent")
    if len(saga.ops) >= MAX_OPERATIONS:
        raise invalid(session, contract.name, f"a saga holds at most {MAX_OPERATIONS:,} operations; split the plan")

    physical = contract.transactional and saga.backout == "physical"
    if saga.profile:
        _check_profile(session, contract, physical)
    waits = _waits_alone(saga, request) if saga.alone else contract.waits_for_commit
    staged = saga.enqueued or request.needs_approval or (waits and not (contract.read_only or physical))
    after, details = session.seen, extra or {}
    if request.uses or request.writes or request.reads or request.business_key is not None:
        staged, after = _order(session, request, staged, details)
    if staged and not request.writes and "subject" in details:
        after = after | staged_by_model.overruled(saga, contract.name, request.args, details["subject"])
    if staged and "subject" in details and saga.id.startswith(TURN):
        after = after | staged_by_model.earlier_steps(saga, contract)
    if saga.branches:
        after = after | _in_branch(session, request, details)
    shown = None if request.needs_approval else request.labels
    if shown is not None and (unseen := labels.inherited(saga, after) - shown):
        request.labels = shown | unseen
        raise AskAgain
    if request.needs_approval and request.uses and (used := approvals.filled_at_release(saga, request.uses)):
        raise invalid(session, contract.name, approvals.unseen(used.effect))
    if (
        execution.runtime.confined
        and contract.open_world
        and not request.needs_approval
        and (after or saga.labels.shown)
    ):
        _check_confined_labels(execution, contract)
    if saga.labels.in_use and contract.open_world and not staged:
        for label in saga.labels.confined & labels.inherited(saga, after):
            raise not_sent(
                Denied,
                saga.id,
                contract.name,
                f"It is open-world, comes after a result labelled"
                f" {label}, and would run at once, with no approval. Declare it stageable, with approval=",
            )
    behind = (session.unmatched or session.retraced) and not contract.read_only
    if behind and not session.adopt(contract.name, request.args, session.branch):
        session.check_not_diverged(f"a new call of {contract.name}{session.nearest(contract.name, request.args)}")
    if staged:
        details["staged"] = True
    if contract.title and (title := title_of(saga, contract, request.values)):
        details["title"] = title
    if contract.destination:
        details["destination"] = contract.destination
    elif contract.transactional:
        destination = saga.destination if saga.workflow else transactional.destination(execution.runtime.store)
        if destination:
            details["destination"] = destination
    if request.task is not None:
        details["task"] = request.task
    if contract.labels:
        details["labels"] = contract.labels
    may_be_sensitive = contract.sensitive or contract.do.sensitive or saga.privacy.redactor
    if may_be_sensitive and (marks := _sensitive_marks(saga, request)):
        details["sensitive"] = marks
    if request.needs_approval:
        details["approval"] = details["gated"] = True
    contested = (saga.open or saga.awaiting_admission or saga.commit_blockers) and contract.irreversible
    if (contract.preview and (staged or saga.checks)) or (contested and not staged):
        details["gated"] = True
    traits = contract.traits + "p" if physical and not staged else contract.traits
    called = {"e": "called", "effect": contract.name, "args": request.args, "traits": traits, "after": sorted(after)}
    execution.record(cast(Called, called | details), urgent=staged)
    return saga.ops[-1]


def _waits_alone(saga: SagaState, request: Request) -> bool:
    """A write that stands alone is staged only so that its commit, which follows at once, can still refuse it."""
    return bool(saga.checks or saga.isolation.reads or set(request.reads or ()).difference(request.writes or ()))


def title_of(saga: SagaState, contract: Contract, arguments: Callable[[], dict[str, Any]]) -> str | None:
    """A call's title, with its sensitive arguments masked. One that cannot be made never stops the call."""
    assert contract.title
    try:
        values = {name: MASK if contract.is_sensitive(name) else value for name, value in arguments().items()}
        if call_inputs.find_in([values.get(name) for name in contract.title.fields], (Ref,)):
            return None
        return printable("".join(contract.title.render(values))[:_LONGEST_TITLE]) or None
    except Exception as error:
        log.warning("saga %r: the title of %s cannot be made (%s)", saga.id, contract.name, type(error).__name__)
        return None


def _check_confined_labels(execution: Execution, contract: Contract) -> None:
    """A label that nothing has confines nothing. Only a new call is refused, as a worker may have only some effects."""
    runtime = execution.runtime
    known = {label for it in runtime.contracts.values() for label in it.labels}
    if known >= runtime.confined:
        return
    known |= labels.met(execution.saga)
    for label in sorted(runtime.confined - known):
        raise not_sent(
            Denied,
            execution.saga.id,
            contract.name,
            f"It is open-world, and confine({label!r}) cannot guard it, as no effect here has that label. Their labels"
            f" are {sorted(known)}. Correct the name, or register the effect that has labels={label!r}",
        )


def _check_profile(session: Session, contract: Contract, physical: bool) -> None:
    assessment = profiles.assess(contract, physical=physical)
    for profile in session.execution.saga.profile:
        for anomaly, gap in assessment.gaps([profile]).items():
            problem = f"the saga must be {profile}, and its contract leaves {anomaly} open: {gap.why}"
            raise invalid(session, contract.name, f"{problem}. Declare {gap.fix}")


def _order(session: Session, request: Request, staged: bool, details: CallDetails) -> tuple[bool, set[int]]:
    """Order a call behind its refs and resources. Returns whether it is staged, and what it comes after."""
    saga, contract = session.execution.saga, request.contract
    writes, reads = request.writes or [], request.reads or []
    behind = None
    for used in map(saga.ops.__getitem__, request.uses):
        if branches.awaits_undo(used):
            raise invalid(session, contract.name, f"it needs the result of {used.effect}, whose branch was discarded")
        behind = behind or (used if used.state == "staged" else None)
    behind = behind or order.staged_on(saga, writes, contract.commutes)
    if behind and (contract.read_only or contract.stageable is False):
        raise invalid(session, contract.name, f"it cannot be staged, and comes after {behind.effect}, which is")
    staged = staged or behind is not None or (bool(request.uses) and request.filled is None)
    if request.uses:
        details["uses"] = request.uses
    if request.filled:
        details["filled"] = request.filled
    if writes:
        details["writes"] = writes
        if to_come := [op.n for op in session.recorded if op.reads and op.read_only]:
            details["ahead_of"] = sorted(to_come)
    if reads:
        details["reads"] = reads
    if contract.commutes:
        details["commutes"] = contract.commutes
    if contract.mutex:
        details["mutex"] = True
    if request.business_key is not None:
        details["business_key"] = request.business_key
    if writes or reads or request.business_key is not None:
        details["gated"] = True
    return staged, comes_after(session, request, staged)


def comes_after(session: Session, request: Request, staged: bool) -> set[int]:
    saga = session.execution.saga
    edges = order.resource_edges(saga, request.writes or (), request.reads or (), request.contract.commutes)
    return session.seen | set(request.uses) | {n for n in edges if staged or saga.ops[n].state != "staged"}


def _in_branch(session: Session, request: Request, details: CallDetails) -> set[int]:
    """Note a call's branch, and return the writes of other branches that it builds on."""
    saga, contract = session.execution.saga, request.contract
    access = saga, session.branch, request.writes or (), request.reads or (), contract.commutes
    if other := branches.in_the_way(*access):
        raise Held(other)
    if contract.commutes is None and (why := branches.lost_update(saga, session.branch, request.writes or ())):
        raise not_sent(Conflict, saga.id, contract.name, request.scrub(session, why))
    built_on = branches.built_on(*access)
    if session.branch:
        details["branch"] = session.branch.n
    if built_on:
        details["built_on"] = sorted(built_on)
    if session.peeked and not contract.read_only and (peeked := session.new_peeks()):
        details["peeked"] = sorted(peeked)
        return built_on | peeked
    return built_on


def _sensitive_marks(saga: SagaState, request: Request) -> Marks:
    """An argument that holds a ref to a sensitive result is sensitive too."""
    contract = request.contract
    args = {name for name in request.args if contract.is_sensitive(name)}
    for name in request.unfilled:
        used = (saga.find(ref.key) for ref in call_inputs.find_in(decode(request.args[name]), (Ref,)))
        if any(leg and leg.op.marks and leg.op.marks.get("result") for leg in used):
            args.add(name)
    made = [it for it in (*contract.key, *contract.writes_known, *contract.reads) if it.uses(args)]
    found: Marks = {
        "args": sorted(args),
        "result": contract.do.sensitive,
        "names": names.render(made, request.for_names()) if made else [],
        "new_names": any(contract.do.sensitive or it.uses(args) for it in contract.writes_new),
    }
    return cast(Marks, {key: value for key, value in found.items() if value})


def scrub(saga: SagaState | None, contract: Contract, given: Mapping[str, Any], text: str) -> str:
    """Mask sensitive values in a message about a call that is not an operation yet."""
    values = [value for name, value in given.items() if contract.is_sensitive(name)]
    text = Redactor(*values).scrub(text) if values else text
    return text if saga is None else masking.text(saga, text)
