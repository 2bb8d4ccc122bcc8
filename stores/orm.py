"""The ORM sessions on a call's connection. None of their changes is left unwritten in a transaction that commits."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from sqlalchemy import URL, Connection, Engine, NestedTransaction, event, exc
from sqlalchemy import inspect as inspect_mapped
from sqlalchemy.orm import InstanceState, ORMExecuteState, Session, object_mapper

from . import sqlalchemy_patches
from .call_connection import AsyncConnection, LentConnection

log = logging.getLogger("saga")

_DISCARDED = (
    "a session on call.connection was closed with changes that were never written. Call its commit() before it is"
    " closed, or use call.session. To drop the changes on purpose, call its expunge_all()"
)
_MAX_FLUSHES = 100  # as in `Session.commit`
_CLOSERS = ("close", "reset")

_in_call: ContextVar[bool] = ContextVar("saga.in_transactional_call", default=False)


def _unwrapped(bind: object) -> object:
    return bind.sync_connection if isinstance(bind, AsyncConnection) else bind


def _address(url: URL) -> object:
    if url.get_backend_name() == "sqlite":
        return os.path.realpath(url.database or "")
    return url.host or url.query.get("host"), str(url.port or url.query.get("port", 5432)), url.database, url.username


def _in_place_of(connection: LentConnection, bind: object) -> Connection:
    """A factory's `binds`, or its `get_bind`, would win over `bind=call.connection`, and leave the transaction."""
    if _unwrapped(bind) is connection:
        return connection
    if isinstance(bind, Engine) and _address(bind.url) == _address(connection.engine.url):
        schemas = bind.get_execution_options().get("schema_translate_map")
        if not schemas or schemas == connection.get_execution_options().get("schema_translate_map"):
            return connection
    raise exc.InvalidRequestError(
        "a session on call.connection has a bind with another database, user or schema_translate_map, which cannot"
        " join the call's transaction. Use call.session, or Session(call.connection) with no binds"
    )


@event.listens_for(Session, "after_transaction_create")
def _on_transaction(session: Session, transaction: object) -> None:
    for bind in (session.bind, *sqlalchemy_patches.binds_of(session)) if _in_call.get() else (session.bind,):
        if isinstance(connection := _unwrapped(bind), LentConnection):
            sqlalchemy_patches.redirect(transaction, partial(_in_place_of, connection))
            return connection.orm.watch(session)


@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, _: object, connection: object) -> None:
    if isinstance(connection, LentConnection):
        connection.orm.watch(session)


@event.listens_for(Session, "before_attach")
def _on_attach(session: Session, instance: object) -> None:
    """The one sign of a session that only adds objects, and has a `get_bind` of its own."""
    bind: object = session.bind
    if not isinstance(bind, LentConnection) and _in_call.get():
        with suppress(Exception):  # it has no bind for this object, or chooses one in a way of its own
            bind = session.get_bind(object_mapper(instance))
    if isinstance(bind := _unwrapped(bind), LentConnection):
        bind.orm.watch(session)


def _has_changes(session: Session) -> bool:
    return bool(session.new or session.deleted) or any(map(session.is_modified, session.dirty))


def _flush(session: Session) -> None:
    for _ in range(_MAX_FLUSHES):
        session.flush()
        if not _has_changes(session):
            return
    raise exc.InvalidRequestError(f"a session still has changes after {_MAX_FLUSHES} flushes. A listener keeps adding")


class OrmSessions:
    """Those of one transaction: the application's own, which it keeps from being collected, and `call.session`."""

    in_call = _in_call  # set while a function runs

    def __init__(self, connection: LentConnection) -> None:
        self._connection = connection
        self._watched: dict[Session, NestedTransaction | None] = {}  # the savepoint of each one's latest flush
        self._given: Any = None  # `call.session`
        self._ours: Session | None = None  # the same, or its sync session
        self._wrote: dict[Session, bool] = {}  # since its last commit. Unknown until that, or its first flush
        self._discarded = False
        self._listeners: dict[str, Callable[..., None]] = {
            "after_flush": self._note_flush,
            "do_orm_execute": self._note_statement,
            "after_commit": self._note_commit,
        }
        self.after_commit: list[tuple[Context, Session]] = []

    def __bool__(self) -> bool:
        return bool(self._watched)

    def session(self) -> Any:
        """`call.session`. Its objects stay loaded, since the function's result is stored after it has returned."""
        if self._given is None:
            options: dict[str, Any] = {"expire_on_commit": False, "join_transaction_mode": "rollback_only"}
            if wrapper := self._connection.awaited_as:
                from sqlalchemy.ext.asyncio import AsyncSession

                given = self._given = AsyncSession(wrapper.real, **options)
                wrapper.count_calls(given)
                ours = given.sync_session
            else:
                ours = self._given = Session(self._connection, **options)
            vars(ours).update(dict.fromkeys(_CLOSERS, lambda: None))  # it lasts as long as the function
            self._ours, self._watched[ours] = ours, None
        return self._given

    def watch(self, session: Session) -> None:
        if session not in self._watched:
            self._watched[session] = None
            for name, listener in self._listeners.items():
                event.listen(session, name, listener)
            for name in _CLOSERS:
                vars(session)[name] = partial(self._close, session, getattr(session, name))

    def _note_flush(self, session: Session, _: object) -> None:
        if session in self._watched:
            self._watched[session], self._wrote[session] = self._connection.get_nested_transaction(), True

    def _note_statement(self, state: ORMExecuteState) -> None:
        if not state.is_select:
            self._wrote[state.session] = True

    def _note_commit(self, session: Session) -> None:
        if not session.in_nested_transaction():
            self._wrote[session] = False

    def _is_uncommitted(self, session: Session) -> bool:
        return _has_changes(session) or self._wrote.get(session, session.in_transaction())

    def _close(self, session: Session, close: Callable[[], None]) -> None:
        """Closing drops what was not flushed. Inside a savepoint it also rolls back what was."""
        savepoint = self._watched.get(session)
        undoable = savepoint if savepoint and savepoint.is_active else None
        self._discarded |= _has_changes(session)
        close()
        self._discarded |= undoable is not None and not undoable.is_active

    def before_savepoint(self) -> None:
        """What `call.session` has pending would otherwise be flushed inside the savepoint, and be lost with it."""
        ours = self._ours
        if ours is not None and not (ours._flushing or ours.in_nested_transaction() or self._connection.starting):
            ours.flush()

    @property
    def has_changes(self) -> bool:
        return self._discarded or any(map(_has_changes, list(self._watched)))

    def flush(self, result: object, *, will_commit: bool) -> None:
        """When the function has returned. Objects in its result are loaded, while there is still a transaction."""
        if self._discarded and will_commit:
            raise RuntimeError(_DISCARDED)
        self._discarded = False
        for session in list(filter(self._is_uncommitted, self._watched)) if will_commit else ():
            session.dispatch.before_commit(session)
            if session.dispatch.after_commit and all(session is not it for _, it in self.after_commit):
                self.after_commit.append((copy_context(), session))
        for session in list(self._watched):
            _flush(session)
        for value in result if type(result) in (list, tuple) else [result]:  # type: ignore[attr-defined]
            state = inspect_mapped(value, raiseerr=False)
            if isinstance(state, InstanceState) and state.persistent and state.session in self._watched:
                assert state.session
                if expired := state.expired_attributes & set(state.mapper.column_attrs.keys()):
                    state.session.refresh(value, expired)
        self._wrote = dict.fromkeys(self._watched, False)

    def committed(self) -> None:
        for context, session in self.after_commit:
            try:
                context.run(session.dispatch.after_commit, session)
            except Exception:
                log.exception(
                    "a listener for after_commit failed on a session of a call. Its transaction has committed"
                )

    def end_call(self) -> None:
        """Detach the objects of `call.session`, so that the next call does not flush what their holder changes."""
        ours, self._ours, self._given = self._ours, None, None
        if ours is not None:
            self._watched.pop(ours, None)
            ours.expunge_all()

    def forget(self) -> None:
        """When a function has failed, or the transaction has ended."""
        watched, self._watched, self._discarded = self._watched, {}, False
        for session in watched:
            if session is not self._ours:
                for name, listener in self._listeners.items():
                    event.remove(session, name, listener)
                for name in _CLOSERS:
                    vars(session).pop(name, None)
