"""Entering and leaving a saga's block, and deciding a saga from outside one."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TypeVar, cast

from ..._errors import Conflict, Diverged, not_committed
from ..._receipt import Receipt, receipt_of
from ..._rules import parking, workflows
from ..._rules.events import Attended, Begun, Checks, Planned, SagaOptions, Value
from ..._rules.state import SagaState
from ...effects.identity import same_arguments
from ...effects.outcomes import InvalidCall, SagaError, describe
from ...effects.values import comparable, decode
from ...stores.errors import LaterSchema, StoreError, Torn, Unreadable
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution, LeaseLost, SagaAborting
from ..core.loading import read_saga
from ..core.steps import Procedure, Query
from ..dispatch import settle, transactional
from .branches import note_retraced
from .claiming import acquire as acquire
from .state import Session

T = TypeVar("T")
log = logging.getLogger("saga")

COMMIT_WITHIN = 24 * 3600.0  # unless `commit_later` says otherwise
RESUME_WITHIN = 60.0


def enter(
    runtime: BaseRuntime, id: str | None, options: SagaOptions, *, from_the_top: bool, planned: Planned | None = None
) -> Procedure[Session]:
    """Begin a saga, or take over the one that has this id. `options` holds those that the caller gave.

    With `planned`, the caller runs a workflow and not a block.
    """
    if not runtime.store.ready:
        yield Query(runtime.store.prepare)
    execution = Execution.begin(runtime, id, beginning(runtime, options), planned)
    try:
        return (yield from _entering(execution, _begin(execution, named=id is not None)))
    except LeaseLost:
        assert id is not None
        runtime.variables.drop(execution.saga.uid)

    saga = yield from read_saga(runtime, id, even_pruned=True)
    check_party(runtime, saga, options)
    # With its history gone, no options would let it run again, and its caller must hear how it ended.
    if saga.pruned is None and not (saga.privacy.erased or saga.closed):
        if from_the_top and options.get("backout", "compensate") != saga.backout:
            raise Conflict(f"saga {id!r} exists with backout={saga.backout!r}. Run it with that, or use another id")
        if new := [it for it in options.get("profile", ()) if it not in saga.profile]:
            raise Conflict(f"saga {id!r} was begun without the profile {new[0]}. Leave that out, or use another id")
        _check_plan(runtime, saga, planned)
    execution = yield from acquire(runtime, id)
    return (yield from guarded(execution, _entering(execution, _attend(execution, options, from_the_top, planned))))


def _check_plan(runtime: BaseRuntime, saga: SagaState, planned: Planned | None) -> None:
    """Only a workflow's own function can go on with its saga. A saga that a block began can become a workflow's."""
    workflow = saga.workflow
    if workflow is None or (planned is None and saga.decided):
        return
    if planned is None:
        raise Conflict(
            f"saga {saga.id!r} belongs to the workflow {workflow.name}, and was left as it is. Wait for it with"
            " coordinator.settled(id), run it with coordinator.saga(id).run(...), or abort it"
        )
    if planned["workflow"] != workflow.name:
        what = f"the workflow {workflow.name}"
    elif runtime.workflows[workflow.name]._parameters.misfit(workflow.arguments or {}):
        return  # it is parked, or refused, once it is claimed
    elif not same_arguments(planned["arguments"], workflow.arguments or {}):
        what = f"other arguments for {workflow.name}"
    else:
        return
    raise Conflict(
        f"saga {saga.id!r} exists with {what}, and is {saga.state}. Nothing was sent. To repeat that request, give the"
        " same ones. Only a different request needs another id"
    )


def _entering(execution: Execution, procedure: Procedure[Session]) -> Procedure[Session]:
    """A block that is not entered is never left, so it gives back here the slot that physical backout has taken."""
    try:
        return (yield from settle.owning(execution, procedure))
    except BaseException:
        if execution.physical:
            execution.physical.close()
        raise


def _begin(execution: Execution, *, named: bool) -> Procedure[Session]:
    try:
        if named:  # a generated id cannot be taken, so its row can wait for the first flush
            yield from execution.flush()
        yield from transactional.reserve(execution)
        yield from _lock_declared(execution)
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        saga = execution.saga  # others must not wait for its locks until it times out
        if execution.may_record and saga.isolation.has_lock_rows and not saga.workflow:
            execution.begin_abort("its caller was interrupted")
        raise
    execution.variables.capture(None)
    return Session(execution, from_the_top=False)


def _attend(
    execution: Execution, options: SagaOptions, from_the_top: bool, planned: Planned | None
) -> Procedure[Session]:
    """A caller who is interrupted here leaves the saga as it was, with the same time to be resumed."""
    if not from_the_top:
        _abort_if_physical(execution)
    if execution.saga.backing_out:
        if execution.owned:
            yield from settle.conclude(execution)
        raise not_committed(execution.receipt())
    if execution.owned:
        yield from _refuse_unfit(execution)
        yield from transactional.reserve(execution)
        yield from relock(execution)
        execution.variables.capture(None)
        attend(execution, options)
        if planned and not (execution.saga.workflow or execution.saga.decided):
            execution.record(planned.copy())
    return Session(execution, from_the_top=from_the_top)


def _refuse_unfit(execution: Execution) -> Procedure[None]:
    """A caller must not go on with calls that its code would change, nor abort the saga by failing over them."""
    runtime, saga = execution.runtime, execution.saga
    if saga.decided or not (saga.ops or saga.workflow):
        return
    found = parking.foreseen(saga, runtime.contracts, runtime.workflows, runtime.check_names)
    if found and found.why:
        yield from execution.release_lease()
        raise not_committed(execution.receipt(), "" if saga.unfit else str(found))


def relock(execution: Execution) -> Procedure[None]:
    """The last owner may have stopped while it was waiting for a lock."""
    if execution.saga.isolation.has_lock_rows and not execution.saga.decided:
        yield from execution.locks.release_locks()
        yield from _lock_declared(execution)


def attend(execution: Execution, options: SagaOptions) -> None:
    attended: Attended = {"e": "attended"}
    if "resume_within" in options:
        attended["resume_within"] = options["resume_within"]
    execution.record({**attended, **_checks_of(execution.runtime)})
    if workflows.unfinished(execution.saga):
        execution.record({"e": "started"})


def _abort_if_physical(execution: Execution) -> None:
    """With physical backout a call returns before it is journaled, so only a run from the top can make it again."""
    if execution.owned and execution.saga.backout == "physical" and not execution.saga.decided:
        execution.begin_abort("its database transaction ended with its owner, before the commit was decided")


def check_party(runtime: BaseRuntime, saga: SagaState, options: SagaOptions) -> None:
    """Refuse a caller who names another scope or actor than the saga's: its results and `deps` are not theirs.

    The context counts too if `deps` is built from it. What `options` leaves out is not compared, and nor is what
    pruning or erasure has removed.
    """
    if "scope" in options and options["scope"] != saga.scope:
        raise Conflict(
            f"saga {saga.id!r} exists in another scope. Ids are shared by all scopes, so put the scope in it"
        )
    pruned = saga.pruned is not None
    if "actor" in options and options["actor"] != saga.actor and not (pruned and saga.actor is None):
        raise Conflict(
            f"saga {saga.id!r} exists with another actor, and was left as it is. Give the actor that it began with, or"
            " put the actor in the id"
        )
    names_a_party = runtime.deps_depend_on("context") and not (pruned or saga.privacy.erased)
    if names_a_party and "context" in options and not _same(options["context"], saga.context):
        raise Conflict(
            f"saga {saga.id!r} exists with another context, and was left as it is. Give the context that it began with,"
            " with nothing in it that changes between runs, or use another id"
        )


def _same(one: Value, other: Value) -> bool:
    """Equal values may be stored differently by different releases."""
    return comparable(one or {}) == comparable(other or {}) or bool(decode(one) == decode(other))


def beginning(runtime: BaseRuntime, options: SagaOptions) -> Begun:
    for text in options.get("touches", ()):
        if "{" in text and any(
            it.is_unfilled(text) for c in runtime.contracts.values() for it in (*c.writes, *c.reads)
        ):
            raise InvalidCall(f"no saga was begun: touches takes names, and {text!r} is a template. Fill it in")
    given = {name: value for name, value in options.items() if value is not None}
    if destination := transactional.destination(runtime.store):
        given["destination"] = destination
    return cast(Begun, {"e": "begun", "resume_within": RESUME_WITHIN, **given, **_checks_of(runtime)})


def _checks_of(runtime: BaseRuntime) -> Checks:
    """The checks are journaled, so that they bind the saga in whichever process continues it."""
    return {"checks": runtime.check_names, "confined": sorted(runtime.confined)} if runtime.checks else {}


def _lock_declared(execution: Execution) -> Procedure[None]:
    if execution.saga.isolation.touches:
        yield from execution.locks.request_declared()


def guarded(execution: Execution, procedure: Procedure[T]) -> Procedure[T]:
    """Convert an abort, a lost lease or a store failure into an error that says where the saga stands."""
    try:
        return (yield from procedure)
    except SagaAborting:
        yield from guarded(execution, settle.conclude(execution))
        raise not_committed(execution.receipt()) from None
    except LeaseLost:
        if not execution.lease_lost:  # another call is releasing the lease, and its last write may yet be refused
            with suppress(LeaseLost, StoreError):
                yield from execution.flush()
        with suppress(StoreError):
            yield from execution.runtime.deliver_late()
        if execution.lease_lost:
            receipt = receipt_of((yield from read_saga(execution.runtime, execution.saga.id)))
        else:
            receipt = execution.receipt()
        raise not_committed(receipt, "this process no longer owns it") from None
    except StoreError as error:
        execution.abandon(error)
        unreadable = isinstance(error, Unreadable | LaterSchema)
        when = "in a process that can read it" if unreadable else "when the database is back"
        when = "once that saga is closed" if isinstance(error, Torn) else when
        raise StoreError(
            f"saga {execution.saga.id!r}: {error}. Nothing more was sent. Calls already sent may have happened:"
            f" {when}, run the saga again under the same id, or leave it to a worker",
            error.transient,
        ) from None


def leave(session: Session, error: BaseException | None) -> Procedure[None]:
    """End the block: commit, abort or suspend. The block's own exception is left to be raised as it was."""
    execution = session.execution
    session.closed = True
    if execution.unattended and error is not None:
        return  # an interruption has handed it to the background already
    if execution.owned:
        execution.variables.capture(None)
    try:
        yield from guarded(execution, settle.owning(execution, _leave(session, error)))
    except SagaError as trouble:
        receipt = getattr(trouble, "receipt", None)
        if error is None and not (receipt and receipt.state == "committed" and not session.unmatched):
            raise
        if error is not None and not receipt:
            log.warning("%s", trouble)
    finally:
        if execution.physical:
            execution.physical.close()


def _leave(session: Session, error: BaseException | None) -> Procedure[None]:
    execution, saga = session.execution, session.execution.saga
    read_only = session.replaying and not execution.owned and not execution.lease_lost
    suspending = session.suspend is not None and not saga.decided
    diverged = error if isinstance(error, Diverged) else None
    if error is None and not suspending and (session.unmatched or session.retraced):
        try:
            session.check_not_diverged("its commit")
        except Diverged as found:
            diverged = found
    if diverged:
        session.retraced.clear()  # its caller is told, and may resume
    note_retraced(session)
    if read_only:
        pass
    elif execution.unattended:
        raise not_committed(execution.receipt(), "its caller was interrupted")
    elif suspending or diverged:
        yield from execution.release_lease(session.suspend)
    elif error is not None:
        if not session.replaying:
            execution.begin_abort(f"its plan raised {describe(error)}")
        if saga.backing_out:
            yield from settle.conclude(execution, interrupted=not isinstance(error, Exception))
        else:
            yield from execution.release_lease()
    else:
        request_commit(execution, session.commit_within)
        if session.commit_within is not None:
            return (yield from execution.release_lease())
        yield from settle.conclude(execution)
        if saga.state != "committed":
            raise not_committed(execution.receipt())
    if diverged and error is None:
        raise diverged


def request_commit(execution: Execution, within: float | None) -> None:
    with execution.lock:
        if not execution.saga.decided:
            deadline = execution.now() + (COMMIT_WITHIN if within is None else within)
            execution.record({"e": "commit_requested", "deadline": deadline})


def decide(runtime: BaseRuntime, id: str, abort_because: str | None) -> Procedure[Receipt]:
    """Commit a saga that no block is in, or abort it. One that is already decided keeps its course."""
    execution = yield from acquire(runtime, id)
    if abort_because is None and (workflow := workflows.unfinished(execution.saga)):
        yield from guarded(execution, settle.owning(execution, execution.release_lease()))
        raise InvalidCall(
            f"saga {id!r} was not committed: its workflow {workflow.name} has not come to its end, and commits it when"
            " it does. Wait for that with coordinator.settled(id)"
        )
    if abort_because is None:
        _abort_if_physical(execution)
    yield from decide_owned(execution, abort_because)
    return execution.receipt()


def decide_owned(execution: Execution, abort_because: str | None, within: float | None = None) -> Procedure[None]:
    """Ask for the commit or the abort, and wait for it. With `within`, workers get that long, and this returns."""
    if not execution.owned:
        return
    if abort_because is None:
        request_commit(execution, within)
    else:
        execution.begin_abort(abort_because)
    if within is None:
        yield from guarded(execution, settle.conclude(execution))
