"""A batch of owners' writes on PostgreSQL: its statements, and what they are given.

The server's time goes by the size of a statement, so each has only the parts that its batch needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from . import if_free
from .durability import DURABLE
from .fenced_write import CHANGES, COLUMNS, FENCE, ON_CONFLICT, Write
from .schema import VERSION

_QUEUE_LOCKS = 0x5A6A_0002
_MOST_STRIPES = 256  # the server has room for only so many locks. In place of more, all queues are locked at once
_SOME, _ALL = -1, -2

_IN_ORDER = "text text int text bool bool float8 text int float8 int int text"
_TYPES = dict(zip(Write._fields, _IN_ORDER.split(), strict=False))
FIELDS = len(_TYPES)  # the first so many of a `Write` are the parameters of `one`
_WRITES = ", ".join(map(" ".join, _TYPES.items())) + ", applied jsonb, replaces bool"
_ROWS = "r(uid text, queue text, mode text)"

# As in `Store.at_once`.
_DUE = (
    "CASE WHEN NOT held AND due <= updated THEN least(due, date_part('epoch', clock_timestamp())) ELSE due END AS due"
)
_SAGAS = f"SELECT {COLUMNS.replace('due', _DUE)} FROM w"
# A batch that waits for one saga's row, or for an id that an open transaction has enqueued, holds up all the others.
_MAY_WRITE = f"({{version}}) = '{VERSION}' AND (SELECT set_config('lock_timeout', '10ms', true)) IS NOT NULL"
_STILL_IN_INBOX = """AND NOT EXISTS (
    SELECT FROM jsonb_each_text(applied)
    WHERE value IS DISTINCT FROM (SELECT events FROM {inbox} WHERE uid = w.uid AND seq = key::int))"""
_REPLACING = "DO UPDATE SET events = excluded.events WHERE h.uid IN (SELECT uid FROM w WHERE replaces)"
_LOOK = "(SELECT true FROM {{places}} p WHERE p.queue = r.queue AND {} LIMIT 1)"


def _answer(done: str) -> str:
    return f"SELECT uid, mail, {done}, date_part('epoch', clock_timestamp()), {DURABLE} FROM kept"


def _fenced(*, checks: bool) -> str:
    return f"""kept AS (
    INSERT INTO {{sagas}} AS s ({COLUMNS}) {_SAGAS} WHERE {_MAY_WRITE}
        AND (epoch = 1 AND write_no = 1 OR (SELECT true FROM {{sagas}} WHERE id = w.id)) {_STILL_IN_INBOX * checks}
    {ON_CONFLICT}
    RETURNING s.uid, s.mail
), appended AS (
    INSERT INTO {{history}} AS h (uid, seq, events)
    SELECT uid, seq, events FROM w WHERE events IS NOT NULL AND uid IN (SELECT uid FROM kept)
    ON CONFLICT (uid, seq) {_REPLACING if checks else "DO NOTHING"}
)"""


def _stripe_locks(numbers: str) -> str:
    return f"""CASE n WHEN {_SOME} THEN pg_advisory_xact_lock_shared({_QUEUE_LOCKS}, n)
    ELSE pg_advisory_xact_lock({_QUEUE_LOCKS}, greatest(n, {_SOME})) END FROM unnest({numbers}) n"""


_MANY = f"WITH w AS (SELECT * FROM jsonb_to_recordset($1::jsonb) AS w({_WRITES}))"
_PARAMETERS = ", ".join(f"${n}::{kind} AS {name}" for n, (name, kind) in enumerate(_TYPES.items(), 1))
_FIXED = {
    "one": f"""WITH w AS NOT MATERIALIZED (SELECT {_PARAMETERS}), kept AS (
    UPDATE {{sagas}} s SET {CHANGES} FROM ({_SAGAS}) excluded WHERE s.id = excluded.id AND {_MAY_WRITE} AND {FENCE}
    RETURNING s.uid, s.mail
), appended AS (
    INSERT INTO {{history}} (uid, seq, events) SELECT kept.uid, seq, events FROM kept, w WHERE events IS NOT NULL
    ON CONFLICT DO NOTHING
) {_answer("false")}""",
    "many": f"{_MANY}, {_fenced(checks=False)} {_answer('false')}",
    "many checks": f"{_MANY}, {_fenced(checks=True)} {_answer('false')}",
    # A statement sees only what was committed before it began, so the stripes are locked by one of their own. That one
    # carries the batch, so that no lock is held while the server waits for the rest of a long message.
    "lock": f"""SELECT (SELECT length(set_config('saga.batch', $1, true) || set_config('lock_timeout', '50ms', true))),
    {_stripe_locks("$2::int[]")}""",
    "begin": "BEGIN ISOLATION LEVEL READ COMMITTED",
    "commit": "COMMIT",
    "rollback": "ROLLBACK",
    "version": "SELECT ({version})",
}

_UNHINDERED = f"""AND (uid NOT IN (
    SELECT uid FROM given, jsonb_to_recordset(j->'looks') AS {_ROWS}
    WHERE CASE mode WHEN '{if_free.READERS}' THEN {_LOOK.format(if_free.READER.format(uid="r.uid"))}
        ELSE {_LOOK.format(if_free.RIVAL.format(uid="r.uid", mode="r.mode"))} END
) OR leaves AND (SELECT true FROM {{places}} WHERE uid = a.uid LIMIT 1) IS NULL)"""
_FREE = "SELECT * FROM w WHERE free AND uid IN (SELECT uid FROM kept)"
_WITH_KEYS = f"""free AS ({_FREE}), wanted AS (
    SELECT k.* FROM given, jsonb_to_recordset(j->'keys') AS k(digest text, uid text, operation text)
    WHERE uid IN (SELECT uid FROM free)
), taken AS (
    INSERT INTO {{keys}} AS k (digest, uid, operation) SELECT digest, uid, operation FROM wanted
    ON CONFLICT (digest) DO UPDATE SET uid = k.uid WHERE k.operation = excluded.operation
    RETURNING digest
), done AS (
    SELECT * FROM free WHERE uid NOT IN (SELECT uid FROM wanted WHERE digest NOT IN (SELECT digest FROM taken)))"""
_ONCE_DONE = {
    "add": f"""added AS (
    INSERT INTO {{places}} (queue, uid, mode, ticket, waiting)
    SELECT queue, uid, mode, {if_free.TICKET.format(places="{places}", queue="r.queue", mode="r.mode")}, false
    FROM given, jsonb_to_recordset(j->'add') AS {_ROWS} WHERE uid IN (SELECT uid FROM done) ON CONFLICT DO NOTHING)""",
    "leave": "gone AS (DELETE FROM {places} WHERE uid = ANY (ARRAY(SELECT uid FROM done WHERE leaves AND NOT keeps)))",
    "keep": f"""thinned AS (
    DELETE FROM {{places}} p WHERE uid = ANY (ARRAY(SELECT uid FROM done WHERE keeps)) AND NOT ({if_free.MARK})
        AND (uid, queue, mode) NOT IN (SELECT r.* FROM given, jsonb_to_recordset(j->'keep') AS {_ROWS}))""",
    "drop": f"""dropped AS (
    DELETE FROM {{places}} WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM {{places}} WHERE queue = r.queue AND uid = r.uid AND mode = r.mode)
        FROM given, jsonb_to_recordset(j->'drop') AS {_ROWS} WHERE uid IN (SELECT uid FROM done))))""",
    "ahead": """ahead AS (
    INSERT INTO {history} (uid, seq, events) SELECT uid, seq + 1, foreseen FROM done
    WHERE foreseen IS NOT NULL AND (uid, mail) IN (SELECT uid, mail FROM kept) ON CONFLICT DO NOTHING)""",
}


def statement(name: str) -> str:
    """Its text, with the tables' names and `version` still to be filled in."""
    return _FIXED.get(name) or _with_locks(name.split())


def _with_locks(parts: Collection[str]) -> str:
    tables = [
        "given AS MATERIALIZED (SELECT current_setting('saga.batch')::jsonb AS j)",
        f"""w AS (
    SELECT id, uid, epoch, state, needs_attention, held OR lease_end IS NOT NULL AND NOT free AS held,
        CASE WHEN lease_end IS NULL OR free THEN due ELSE lease_end END AS due,
        needs, mail, updated, write_no, seq, events, applied, replaces, free, leaves, keeps, foreseen
    FROM (
        SELECT a.*, tries {_UNHINDERED * ("looks" in parts)} AS free FROM given, jsonb_to_recordset(j->'writes')
            AS a({_WRITES}, tries bool, leaves bool, keeps bool, lease_end float8, foreseen text)
        OFFSET 0
    ) asked)""",
        _fenced(checks="checks" in parts),
        _WITH_KEYS if "keys" in parts else f"done AS ({_FREE})",
        *(text for part, text in _ONCE_DONE.items() if part in parts),
    ]
    return f"WITH {', '.join(tables)} {_answer('uid IN (SELECT uid FROM done)')}"


def _locked_for(stripes: list[int]) -> list[int]:
    return [_ALL] if len(stripes) > _MOST_STRIPES else [_SOME, *stripes]


def lock(stripes: list[int]) -> str:
    """A statement that holds these stripes until its transaction ends."""
    return f"SELECT {DURABLE}, {_stripe_locks(f'ARRAY{_locked_for(stripes)}')}"


def with_locks(
    writes: Sequence[Write], rows: list[dict[str, Any]], escape: Callable[[str], str]
) -> tuple[str, dict[str, Any], str]:
    """For these writes and their rows: the name of their statement, and the parameters of `lock`.

    Of two that want one lock, the earlier may have it.
    """
    batch, names, parts = if_free.Batch(), list[str](), {"locks"}
    given: dict[str, Any] = {"writes": rows}
    for write, row in zip(writes, rows, strict=True):
        work, uid = write.if_free, write.uid
        row["tries"], row["lease_end"] = work is not None and batch.admits(work), work and work.lease_end
        if not (work and row["tries"]):
            continue
        row["leaves"], row["keeps"], row["foreseen"] = work.keep is not None, bool(work.keep), work.row
        names += work.changed(uid)
        for part, pairs in ("looks", work.looks), ("add", work.add), ("drop", work.drop), ("keep", work.keep):
            for queue, mode in pairs or ():
                given.setdefault(part, []).append({"uid": uid, "queue": queue, "mode": escape(mode)})
        for digest, key in work.keys.items():
            given.setdefault("keys", []).append({"digest": digest, "uid": uid, "operation": key})
        if work.row:
            parts.add("ahead")
        if work.keep == set():
            parts.add("leave")
    given.get("keys", []).sort(key=lambda key: key["digest"])
    name = " ".join(sorted(parts | given.keys() - {"writes"}))
    return name, given, f"{{{','.join(map(str, _locked_for(if_free.stripes(names))))}}}"
