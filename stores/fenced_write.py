"""An owner's write, and the SQL that refuses it if the saga has another owner. Both databases share it."""

from typing import NamedTuple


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
    write_no: int  # counts this owner's writes, renewals too, so that one that arrives late is refused
    seq: int
    events: str | None  # None only renews the lease


COLUMNS = ", ".join(Write._fields[:-2])
ON_CONFLICT = """
ON CONFLICT (id) DO UPDATE SET
    state = excluded.state, needs_attention = excluded.needs_attention, held = excluded.held,
    updated = excluded.updated, write_no = excluded.write_no,
    due = CASE WHEN NOT excluded.held AND s.mail > excluded.mail THEN excluded.updated ELSE excluded.due END,
    needs = CASE WHEN s.mail > excluded.mail THEN NULL ELSE excluded.needs END
WHERE s.uid = excluded.uid AND s.epoch = excluded.epoch AND s.write_no <= excluded.write_no
    AND (s.held OR NOT excluded.held)
"""
