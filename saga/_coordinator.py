"""`Coordinator`, the public entry point."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context
from datetime import datetime
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, overload
from uuid import uuid4

from . import _worker, _workflows
from ._admin import abort, approvals, audit, erasing, retention, verdicts
from ._admin.approvals import APPROVAL_LIFE, Approval
from ._admin.audit import SAMPLE, Audit
from ._agents import conversation as chats
from ._agents import tool_schemas
from ._agents.statement import Fact
from ._agents.turn import TurnState
from ._engine.core import routing, slots
from ._engine.core.around import check_around_call
from ._engine.core.steps import Procedure
from ._engine.core.telemetry import Telemetry
from ._engine.core.variables import KeptVariables
from ._engine.dispatch.checks import Plan
from ._engine.session import lifecycle, waiting
from ._forms import awaited, blocking
from ._options import check, deps_factory, register, register_workflows, saga_id, saga_options, start_time, text_option
from ._receipt import Event, Receipt, receipt_of
from ._runtime import Runtime
from ._saga import Saga, Work
from ._turn import Turn, placed
from .effects.call import Call
from .effects.declare import Effect
from .effects.durations import Duration, seconds
from .effects.outcomes import InvalidCall, SagaError
from .effects.signatures import Function
from .effects.workflow import Workflow
from .stores import environment, rewriting
from .stores.codec import Codec, Rows
from .stores.connect import Database, open_store
from .stores.outbox import AsyncConnection, EitherConnection, SyncConnection

if TYPE_CHECKING:
    from ._saga import AwaitableOrNot

P = ParamSpec("P")

_DEFAULT_DATABASE = "sqlite:///saga.db"


class Coordinator:
    """Runs sagas, and finishes those that others left. Safe to share between threads and event loops.

    `database` is a URL or a SQLAlchemy engine, and `schema` is where PostgreSQL keeps the tables. With no `database`,
    they come from SAGA_DATABASE_URL and SAGA_SCHEMA, or else it is sqlite:///saga.db. With `migrate=False` the tables
    are never created or upgraded here. A coordinator that was made before a fork works in the children.

    `lease` is how long a saga stays its owner's after the last heartbeat. `deps` builds `call.deps` from any of
    `scope`, `actor` and `context`. With `background=False`, nothing is recovered until `recover()` is called.
    `routes` maps a Temporal task queue to the effects whose calls only its workers make. `codec` encrypts what is
    journaled, and `telemetry` is a `saga.otel.OpenTelemetry`. `max_transactions` is how many transactional effects
    run at once in a process; others queue. `around_call` gives a context manager to enter around each tool. With
    `side_by_side=False`, a saga's releases and undos never overlap, as tools that share a connection need.

    The awaited form of a method has an `a` before its name, as in `areceipt`.
    """

    def __init__(
        self,
        database: Database | EllipsisType = ...,
        effects: Iterable[Effect[..., Any]] = (),
        *,
        workflows: Iterable[Workflow[..., Any]] = (),
        schema: str | None = None,
        migrate: bool = True,
        lease: Duration = 30,
        background: bool = True,
        max_transactions: int = slots.DEFAULT_LIMIT,
        side_by_side: bool = True,
        deps: Callable[..., Any] | None = None,
        around_call: Callable[[Call], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]] | None = None,
        on_event: Callable[[Event], Any] | None = None,
        checks: Iterable[Callable[[Plan], Any]] = (),
        routes: Mapping[str, Iterable[Effect[..., Any]]] | None = None,
        codec: Codec | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        if not isinstance(telemetry, Telemetry | None):
            raise TypeError(f"telemetry must be a saga.otel.OpenTelemetry(), not {telemetry!r:.80}")
        check_around_call(around_call)
        if database is ...:
            database = environment.database() or _DEFAULT_DATABASE
            schema = environment.schema() if schema is None else schema
        self._closed = False
        self._runtime = Runtime(
            open_store(database, schema=schema, migrate=migrate),
            register(effects),
            seconds(lease, "lease", positive=True),
            deps_factory(deps),
            None if on_event is None else Function(on_event),
        )
        self._runtime.slots = slots.Slots(self._runtime.store, max_transactions)
        self._runtime.store.rows = Rows(codec)
        self._runtime.around_call, self._runtime.side_by_side = around_call, side_by_side
        self._runtime.workflows, self._runtime.run_workflow = register_workflows(workflows), _workflows.for_worker
        self._runtime.variables = KeptVariables(self._runtime.contracts.values(), shared=True)
        self._runtime.add_checks(map(check, [checks] if callable(checks) else checks))
        self._runtime.routes = routing.parse(routes or {}, self._runtime.contracts)
        self._runtime.background = background and _worker.in_background.get()
        if telemetry:
            self._runtime.telemetry = telemetry
            telemetry._runtimes.add(self._runtime)
        self._runtime.ensure_worker()
        atexit.register(self._at_exit)

    def __repr__(self) -> str:
        return f"<Coordinator on {self._runtime.store.name}>"

    def saga(
        self,
        id: str | None = None,
        *,
        scope: str | None = None,
        actor: str | None = None,
        context: Mapping[str, Any] | None = None,
        resume_within: Duration | None = None,
        touches: str | Iterable[str] = (),
        profile: str | Collection[str] | None = None,
        backout: Literal["compensate", "physical"] = "compensate",
        not_before: datetime | Duration | None = None,
    ) -> Saga:
        """A new saga; or, if `id` exists, that one run from the top, with recorded calls given their outcomes.

        If its owner dies while it is open, it is aborted after `resume_within` (60 s). With physical `backout`, its
        transactional effects run at once, in one PostgreSQL transaction that commits with the decision. An effect
        whose contract does not earn each `profile` is refused before it is sent. `not_before` delays what is enqueued.
        """
        options = saga_options(scope, actor, context, resume_within, touches, profile)
        if backout != "compensate":
            if backout != "physical":
                raise InvalidCall(f'backout must be "compensate" or "physical", not {backout!r:.80}')
            if self._open.store.engine.dialect.name != "postgresql":
                raise InvalidCall('backout="physical" needs PostgreSQL: on SQLite it would lock out the journal')
            options["backout"] = backout
        if not_before is not None:
            options["not_before"] = start_time(not_before, self._open.store.now())
        return Saga(self._open, None if id is None else saga_id(id), options, from_the_top=True)

    def resume(
        self,
        id: str,
        *,
        scope: str | EllipsisType | None = ...,
        actor: str | EllipsisType | None = ...,
        context: Mapping[str, Any] | EllipsisType | None = ...,
        resume_within: Duration | None = None,
        touches: str | Iterable[str] = (),
        profile: str | Collection[str] | None = None,
    ) -> Saga:
        """Continue a saga with all that was done, or start it if the id is new.

        A `scope`, `actor` or `context` that is given, even as None, must be the saga's own.
        """
        options = saga_options(scope, actor, context, resume_within, touches, profile)
        return Saga(self._open, saga_id(id), options, from_the_top=False)

    def turn(
        self,
        conversation: str,
        id: str | None = None,
        *,
        scope: str | None = None,
        actor: str | None = None,
        context: Mapping[str, Any] | None = None,
        resume_within: Duration = 900,
        keep_answer: bool = False,
        atomic: bool = True,
        render: Callable[[list[Fact]], Any] | None = None,
    ) -> Turn:
        """One turn of a chat. The same `id` again continues that turn, in any process, and repeats nothing.

        It is aborted if it comes to no call and no answer for `resume_within`. An answer over an open or failed write
        is replaced by the receipt's statement, or by what `render` makes of its facts; with `keep_answer` it is
        followed by that. Without `atomic`, each write is sent at once and stands alone.
        """
        state = self._turn_state(conversation, id, scope, actor, context, resume_within, keep_answer, atomic, render)
        return Turn(self._open, placed(state, has_id=id is not None, any_chat=False), has_id=id is not None)

    def _turn_state(
        self,
        conversation: str,
        id: str | None,
        scope: str | None = None,
        actor: str | None = None,
        context: Mapping[str, Any] | None = None,
        resume_within: Duration = 900,
        keep_answer: bool = False,
        atomic: bool = True,
        render: Callable[[list[Fact]], Any] | None = None,
    ) -> TurnState:
        options = saga_options(scope, actor, context, None, (), None)
        if not isinstance(atomic, bool):
            raise InvalidCall(f"atomic must be True or False, not {atomic!r:.80}")
        if not atomic:
            options["alone"] = True
        if not (render is None or (callable(render) and Function(render).takes(1))):
            raise InvalidCall(f"render must be a function from a list of facts to text, not {render!r:.80}")
        name, idle = uuid4().hex if id is None else saga_id(id), seconds(resume_within, "resume_within", positive=True)
        chat = chats.prefix(saga_id(conversation), scope)
        return TurnState(
            self._open, chat, name, options, idle, keep_answer, None if render is None else Function(render)
        )

    @blocking
    def conversation(self, id: str, *, scope: str | None = None) -> Procedure[list[Receipt]]:
        """The receipts of a chat's sagas, oldest first."""
        chat = chats.prefix(saga_id(id), None if scope is None else text_option(scope, "scope"))
        return chats.receipts(self._runtime, chat)

    aconversation = awaited(conversation)

    def tools(self, format: tool_schemas.Format = "openai") -> list[dict[str, Any]]:
        """The effects as a model's tools, and all those by which it may amend its plan. See also `Turn.tools`."""
        return tool_schemas.tools(self._runtime.contracts, format)

    @overload
    def enqueue(  # type: ignore[overload-overlap]
        self,
        connection: EitherConnection,
        work: Work[P],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> AwaitableOrNot: ...
    @overload
    def enqueue(self, connection: SyncConnection, work: Work[P], /, *args: P.args, **kwargs: P.kwargs) -> Receipt: ...
    @overload
    def enqueue(
        self, connection: AsyncConnection, work: Work[P], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, Receipt]: ...
    def enqueue(self, connection: Any, work: Any, /, *args: Any, **kwargs: Any) -> Receipt | Awaitable[Receipt]:
        """Add a saga of one call, or of a workflow, to your transaction. Workers run it if and only if that commits.

        `connection` is a SQLAlchemy connection or session, or a psycopg or Django connection, to the journal's
        database. Returns the saga's receipt; with an async connection, await it.
        """
        return self.saga()._enqueue(connection, work, args, kwargs)

    @blocking
    def receipt(self, id: str) -> Procedure[Receipt]:
        return receipt_of((yield from self._runtime.latest(saga_id(id))))

    areceipt = awaited(receipt)

    @blocking
    def settled(self, id: str, timeout: Duration = 30) -> Procedure[Receipt]:
        """Wait until a saga is committed or aborted, and return its receipt. After `timeout`, raise `Unsettled`."""
        return _workflows.waiting_on(waiting.settled(self._runtime, saga_id(id), seconds(timeout, "timeout")))

    asettled = awaited(settled)

    @blocking
    def commit(self, id: str) -> Procedure[Receipt]:
        """Commit a suspended saga. The receipt says how far that got."""
        return lifecycle.decide(self._runtime, saga_id(id), None)

    acommit = awaited(commit)

    @blocking
    def abort(self, id: str, reason: str = "it was aborted on request", *, by: str | None = None) -> Procedure[Receipt]:
        """Abort a saga that is not past its point of no return. The receipt says how far that got.

        With `by`, it is a person's signed request, which is refused if it comes too late, and closes a torn saga.
        """
        id, reason = saga_id(id), str(reason) or "aborted"
        if by is not None and (saga := (yield from abort.request(self._runtime, id, by, reason))).closed:
            return receipt_of(saga)
        return (yield from lifecycle.decide(self._runtime, id, reason))

    aabort = awaited(abort)

    def recover(self) -> int:
        """Do all the work that is due, then return the number of sagas that it was for."""
        return _worker.recover(self._open, self._runtime.drivers)

    async def arecover(self) -> int:
        return await asyncio.to_thread(self.recover)

    @blocking
    def report(self, key: str, outcome: Any) -> Procedure[None]:
        """Take a webhook's word on `call.key`: a result, `Pending()`, `Partial(value)` or `Rejected(reason)`."""
        return verdicts.report(self._runtime, key, outcome)

    areport = awaited(report)

    @blocking
    def resolve(self, key: str, outcome: Any, *, by: str, why: str = "") -> Procedure[None]:
        """A person found out what happened: its result, `Partial(value)`, or `Rejected(reason)` for nothing."""
        return verdicts.judge(self._runtime, key, "resolve", by, why, outcome)

    aresolve = awaited(resolve)

    @blocking
    def retry(self, key: str, *, by: str, why: str = "") -> Procedure[None]:
        """A person asks for another attempt. If the outcome is unknown, the risk of a duplicate is theirs."""
        return verdicts.judge(self._runtime, key, "retry", by, why)

    aretry = awaited(retry)

    @blocking
    def waive(self, key: str, *, by: str, why: str = "") -> Procedure[None]:
        """A person lets the saga go on without this call, or dismisses conflicting evidence. The receipt says so."""
        return verdicts.judge(self._runtime, key, "waive", by, why)

    awaive = awaited(waive)

    @blocking
    def dispute(self, key: str, *, by: str, why: str) -> Procedure[None]:
        """A person doubts a call's outcome. It is flagged until `resolve` or `waive`, and nothing is sent."""
        return audit.dispute(self._runtime, key, by, why)

    adispute = awaited(dispute)

    def audit(
        self, sample: int = SAMPLE, *, since: Duration | None = None, settles_within: Duration | None = None
    ) -> Audit:
        """Probe a random sample of settled sagas' confirmed calls, and flag those that the system of record lacks.

        `since` keeps to sagas that began that recently. `settles_within` is for probes that declare none.
        """
        age = None if since is None else seconds(since, "since")
        bound = None if settles_within is None else seconds(settles_within, "settles_within")
        runtime = self._open
        unset = runtime.variables.prepared(Context())  # the auditor's variables are not those of the calls
        return unset.run(runtime.drivers.run, audit.audit(runtime, sample, age, bound))

    @blocking
    def approvals(self, *, reveal: bool = False) -> Procedure[list[Approval]]:
        """The operations that wait for approval, oldest saga first. With `reveal`, sensitive values are not masked."""
        return approvals.wanted(self._runtime, reveal=reveal)

    aapprovals = awaited(approvals)

    @blocking
    def approve(self, key: str, *, by: str, why: str = "", expires_in: Duration = APPROVAL_LIFE) -> Procedure[None]:
        """Allow one staged operation, with its exact arguments, to be released within `expires_in` (a day)."""
        return approvals.answer(self._runtime, key, by, why, seconds(expires_in, "expires_in", positive=True))

    aapprove = awaited(approve)

    @blocking
    def deny(self, key: str, *, by: str, why: str = "") -> Procedure[None]:
        """Refuse an operation that needs approval, or take an approval back. Its saga aborts."""
        return approvals.answer(self._runtime, key, by, why, None)

    adeny = awaited(deny)

    def prune(
        self, older_than: Duration, *, keep_ids: Duration = retention.KEEP_IDS, dry_run: bool = False
    ) -> retention.Removed:
        """Remove a settled saga's history after `older_than`, and its id and business keys after `keep_ids`."""
        ages = seconds(older_than, "older_than"), seconds(keep_ids, "keep_ids")
        return retention.prune(self._open.store, *ages, dry_run=dry_run)

    def erase(self, id: str, *, by: str = "", why: str = "") -> list[str]:
        """Remove a settled saga's payloads for good. Its id and business keys still stop a repeat.

        Returns the ids of the other sagas from which copies of them were removed.
        """
        return erasing.erase(self._open, saga_id(id), str(by), str(why))

    async def aerase(self, id: str, *, by: str = "", why: str = "") -> list[str]:
        return await asyncio.to_thread(self.erase, id, by=by, why=why)

    def reencrypt(self) -> rewriting.Reencrypted:
        """Write the whole journal again with this codec: after setting it, or before dropping an old key."""
        if self._open.store.rows.codec is None:
            raise InvalidCall("this coordinator has no codec to encrypt with. Pass Coordinator(codec=)")
        return rewriting.reencrypt(self._runtime.store)

    def close(self, within: Duration = 10) -> None:
        """Let work in the background finish, for at most `within`, and disconnect."""
        if not self._closed:
            self._closed = True
            atexit.unregister(self._at_exit)
            if self._runtime.telemetry:
                self._runtime.telemetry._runtimes.discard(self._runtime)
            self._runtime.close(seconds(within, "within"))
            self._runtime.variables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _at_exit(self) -> None:
        self.close(2)

    @property
    def _open(self) -> Runtime:
        if self._closed:
            raise SagaError("this coordinator is closed; make another")
        self._runtime.ensure_worker()  # in a forked child
        if self._runtime.variables.sweep_is_due():  # a process with no worker must do it too
            self._runtime.drivers.start(self._runtime.sweep_variables())
        return self._runtime
