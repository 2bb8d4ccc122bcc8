"""The SQL of a token, and of its fencing.

On PostgreSQL, the token and COMMIT are sent together. So a token that is refused must be an error, which keeps the
COMMIT from running. And after a lost reply, both may still be on their way, with nothing locked yet. The owner then
*voids* the token, with a row of `saga_keys` that no business key can have, before it looks for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from sqlalchemy import ColumnElement, Integer, Text, bindparam, cast, func, literal_column, select

from .schema import inbox, keys, sagas

if TYPE_CHECKING:
    from .deferred import Statement
    from .store import Store

_WRITES_AHEAD = 1000  # the most that an owner writes while it posts. Any further, and it is another with the same epoch
_REFUSED = "the saga has moved on without this transaction"
_RAISE = func.current_setting(literal_column(f"'{_REFUSED}'"))  # plain SQL has no RAISE
_UNDEFINED_OBJECT = "42704"

_compiled: WeakKeyDictionary[Store, list[tuple[str, list[str], dict[str, Any]]]] = WeakKeyDictionary()


def fence(epoch: Any, write_no: Any) -> tuple[ColumnElement[bool], ...]:
    """The conditions on a saga's row: this is its owner, whose write `write_no` has not been lost."""
    return sagas.c.epoch == epoch, sagas.c.held, sagas.c.write_no.between(write_no, write_no + _WRITES_AHEAD)


def statements(store: Store, encoding: str, **values: object) -> list[Statement]:
    """The first posts the token, and returns its number. The second fails if it is void.

    `values` are `saga`, `owner_epoch`, `owner_write_no`, `token` and `mark`, which are all ASCII.
    """
    if store not in _compiled:
        _compiled[store] = _compile(store)
    values["now"] = store.now()
    return [
        (text.encode(encoding), [_dump(values.get(name, constants[name])) for name in names])
        for text, names, constants in _compiled[store]
    ]


def _dump(value: object) -> bytes | None:
    return None if value is None else str(value).encode()


def _compile(store: Store) -> list[tuple[str, list[str], dict[str, Any]]]:
    owned = fence(bindparam("owner_epoch", type_=Integer), bindparam("owner_write_no", type_=Integer))
    counted = store._count_post.where(*owned).cte("counted")
    row: Any = select(bindparam("saga"), counted.c.mail, bindparam("token", type_=Text))
    posted = inbox.insert().from_select(["uid", "seq", "events"], row).returning(inbox.c.seq).cte("posted")
    post = select(func.coalesce(select(posted.c.seq).scalar_subquery(), cast(_RAISE, Integer)))
    # A statement of its own, so that it sees all that was committed before the saga's row was locked.
    check = select(_RAISE).where(keys.c.digest == bindparam("mark"))
    dialect = type(store.engine.dialect)(paramstyle="numeric_dollar")  # type: ignore[call-arg]
    where: dict[str, Any] = {"schema_translate_map": {None: store.schema}, "render_schema_translate": True}
    compiled: list[Any] = [it.compile(dialect=dialect, **(where if store.schema else {})) for it in (post, check)]
    return [(it.string, it.positiontup, it.params) for it in compiled]


def is_refusal(error: Exception) -> bool:
    return getattr(error, "sqlstate", None) == _UNDEFINED_OBJECT and _REFUSED in str(error)


def void(store: Store, uid: str, mark: str) -> None:
    """From here on, the token cannot commit, unless it has locked the saga's row already."""
    with store.connection() as connection:
        connection.execute(store.insert(keys).values(digest=mark, uid=uid, operation="").on_conflict_do_nothing())
