"""An owner's write, and the SQL that refuses it. Both databases share it.

A write is refused if the saga has another owner, or if the database has lost something that the write builds on, as a
failover can: the owner's last write, or an inbox row that the owner has applied. An owner that has released its saga
may write again, and so take it back, as long as nobody has claimed it or posted to it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .if_free import IfFree

HELD_UP = -1  # a store's answer, in place of an inbox's size: another transaction holds the saga's row or its id


class InboxRow(list[Any]):
    """A row's events, and their stored `text`. That tells it from a row that takes its number after it was lost."""

    def __init__(self, events: Iterable[Any], text: str = "") -> None:
        super().__init__(events)
        self.text = text


class Write(NamedTuple):
    """An owner's next row of history, and its saga's row as it stands afterwards. Safe to send twice."""

    id: str
    uid: str
    epoch: int
    state: str
    needs_attention: bool
    held: bool
    due: float | None
    needs: str | None
    mail: int  # how much of the inbox the owner has taken in; with more than that, a released saga is due at once
    updated: float
    write_no: int  # counts this owner's writes, renewals too, so that one is refused if it is late or follows a gap
    seq: int
    events: str | None  # None only renews the lease
    applied: dict[int, str] | None = None  # by number: the texts of the inbox rows taken in since the last write
    replaces: bool = False  # its row takes the place of one that was written ahead, and did not come true
    if_free: IfFree | None = None

    @property
    def begins(self) -> bool:
        """Whether it is a saga's first write, which is the only one that may add the saga's row."""
        return self.epoch == 1 and self.write_no == 1

    def hindered(self) -> "Write":
        """What is left of it if its `if_free` is not done."""
        if self.if_free is None:
            return self
        self.if_free.done, lease_end = False, self.if_free.lease_end
        return (
            self._replace(if_free=None) if lease_end is None else self._replace(if_free=None, held=True, due=lease_end)
        )


COLUMNS = ", ".join(Write._fields[:11])
# `s` is the saga's row, and `excluded` is the write.
CHANGES = """
    state = excluded.state, needs_attention = excluded.needs_attention, held = excluded.held,
    updated = excluded.updated, write_no = excluded.write_no,
    due = CASE WHEN NOT excluded.held AND s.mail > excluded.mail THEN excluded.updated ELSE excluded.due END,
    needs = CASE WHEN s.mail > excluded.mail THEN NULL ELSE excluded.needs END
"""
FENCE = """s.uid = excluded.uid AND s.epoch = excluded.epoch AND excluded.write_no - s.write_no IN (0, 1)
    AND s.mail >= excluded.mail
    AND (s.held OR CASE WHEN excluded.write_no = s.write_no THEN NOT excluded.held ELSE s.mail = excluded.mail END)
"""
ON_CONFLICT = f"ON CONFLICT (id) DO UPDATE SET {CHANGES} WHERE {FENCE}"
