"""The ORM sessions on a call's connection. None of their changes is left unwritten in a transaction that commits."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from typing import Any

from sqlalchemy import NestedTransaction, event, exc
from sqlalchemy import inspect as inspect_mapped
from sqlalchemy.orm import InstanceState, Session, object_mapper

from .call_connection import LentConnection

log = logging.getLogger("saga")

_DISCARDED = (
    "a session on call.connection was closed with changes that were never written. Call its commit() before it is"
    " closed, or use call.session. To drop the changes on purpose, call its expunge_all()"
)
_MAX_FLUSHES = 100  # as in `Session.commit`
_CLOSERS = ("close", "reset")

_in_call: ContextVar[bool] = ContextVar("saga.in_transactional_call", default=False)


@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, _: object, connection: object) -> None:
    if isinstance(connection, LentConnection):
        connection.orm.watch(session)


@event.listens_for(Session, "before_attach")
def _on_attach(session: Session, instance: object) -> None:
    """A session that only adds objects does not touch its connection, so this is the one sign of it."""
    bind = session.bind
    if not isinstance(bind, LentConnection) and _in_call.get():
        with suppress(Exception):  # it has no bind for this object, or chooses one in a way of its own
            bind = session.get_bind(object_mapper(instance))
    if isinstance(bind, LentConnection):
        bind.orm.watch(session)


def _has_changes(session: Session) -> bool:
    return bool(session.new or session.deleted) or any(map(session.is_modified, session.dirty))


def _flush(session: Session) -> None:
    for _ in range(_MAX_FLUSHES):
        session.flush()
        if not _has_changes(session):
            return
    raise exc.InvalidRequestError(f"a session still has changes after {_MAX_FLUSHES} flushes. A listener keeps adding")


@cache
def _awaited_methods(kind: type) -> list[str]:
    return [name for name, it in vars(kind).items() if inspect.iscoroutinefunction(it) and not name.startswith("_")]


class OrmSessions:
    """Those of one transaction: the application's own, which it keeps from being collected, and `call.session`."""

    in_call = _in_call  # set while a function runs

    def __init__(self, connection: LentConnection) -> None:
        self._connection = connection
        self._watched: dict[Session, NestedTransaction | None] = {}  # the savepoint of each one's latest flush
        self._given: Any = None  # `call.session`
        self._ours: Session | None = None  # the same, or its sync session
        self._discarded = False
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
                for name in _awaited_methods(AsyncSession):
                    setattr(given, name, partial(wrapper.counted, getattr(given, name)))
                ours = given.sync_session
            else:
                ours = self._given = Session(self._connection, **options)
            vars(ours).update(dict.fromkeys(_CLOSERS, lambda: None))  # it lasts as long as the function
            self._ours, self._watched[ours] = ours, None
        return self._given

    def watch(self, session: Session) -> None:
        if session not in self._watched:
            self._watched[session] = None
            event.listen(session, "after_flush", self._note_flush)
            for name in _CLOSERS:
                vars(session)[name] = partial(self._close, session, getattr(session, name))

    def _note_flush(self, session: Session, _: object) -> None:
        if session in self._watched:
            self._watched[session] = self._connection.get_nested_transaction()

    def _close(self, session: Session, close: Callable[[], None]) -> None:
        """Closing drops what was not flushed. Inside a savepoint it also rolls back what was."""
        savepoint = self._watched.get(session)
        undoable = savepoint if savepoint and savepoint.is_active else None
        self._discarded |= _has_changes(session)
        close()
        self._discarded |= undoable is not None and not undoable.is_active

    @property
    def has_changes(self) -> bool:
        return self._discarded or any(map(_has_changes, list(self._watched)))

    def flush(self, result: object, *, will_commit: bool) -> None:
        """When the function has returned. Objects in its result are loaded, while there is still a transaction."""
        if self._discarded and will_commit:
            raise RuntimeError(_DISCARDED)
        self._discarded = False
        if (ours := self._ours) is not None and will_commit and ours.in_transaction():
            ours.dispatch.before_commit(ours)
            if ours.dispatch.after_commit and all(ours is not session for _, session in self.after_commit):
                self.after_commit.append((copy_context(), ours))
        for session in list(self._watched):
            _flush(session)
        for value in result if type(result) in (list, tuple) else [result]:  # type: ignore[attr-defined]
            state = inspect_mapped(value, raiseerr=False)
            if isinstance(state, InstanceState) and state.persistent and state.session in self._watched:
                assert state.session
                if expired := state.expired_attributes & set(state.mapper.column_attrs.keys()):
                    state.session.refresh(value, expired)

    def committed(self) -> None:
        for context, session in self.after_commit:
            try:
                context.run(session.dispatch.after_commit, session)
            except Exception:
                log.exception("a listener for after_commit failed on call.session. Its transaction has committed")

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
                event.remove(session, "after_flush", self._note_flush)
                for name in _CLOSERS:
                    vars(session).pop(name, None)
