"""On PostgreSQL, a commit that is acknowledged must survive a crash, even where `synchronous_commit` is `off`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Engine, event

# For the current transaction only. A stronger setting is left as it is.
DURABLE = "CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"


def limit_idling(seconds: float) -> str:
    """A process that is stopped in mid-transaction must not keep its locks, such as on a saga's row."""
    return f"SET LOCAL idle_in_transaction_session_timeout = {min(int(seconds * 1000), 2**31 - 1)}"


def cover_lone_statements(engine: Engine) -> None:
    """Make each change durable that commits by itself, in the same round trip: one text is one transaction."""
    import psycopg

    def execute_all(cursor: Any, statement: str, parameter_sets: Iterable[Any], context: Any) -> bool:
        if not (context and context.is_crud and cursor.connection.autocommit):
            return False
        fill = psycopg.ClientCursor(cursor.connection).mogrify
        cursor.execute(";".join([f"SELECT {DURABLE}", *(fill(statement, it) for it in parameter_sets)]))
        cursor.nextset()
        return True

    def execute(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
        return execute_all(cursor, statement, [parameters], context)

    event.listen(engine, "do_execute", execute)
    event.listen(engine, "do_executemany", execute_all)
