"""A batch of owners' writes on PostgreSQL: its statements, and what they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import if_free
from .durability import DURABLE
from .fenced_write import COLUMNS, ON_CONFLICT, Write
from .schema import VERSION

_QUEUE_LOCKS = 0x5A6A_0002
_MOST_STRIPES = 256  # the server has room for only so many locks. In place of more, all queues are locked at once
_SOME, _ALL = -1, -2

_WRITES = """id text, uid text, epoch int, state text, needs_attention bool, held bool, due float8, needs text,
    mail int, updated float8, write_no int, seq int, events text, applied jsonb, replaces bool"""
# As in `Store.at_once`.
_DUE = "CASE WHEN NOT held AND due <= updated THEN least(due, date_part('epoch', clock_timestamp())) ELSE due END"
# A batch that waits for one saga's row, or for an id that an open transaction has enqueued, holds up all the others.
_IMPATIENT = "set_config('lock_timeout', '10ms', true)"
_STILL_IN_INBOX = """AND NOT EXISTS (
    SELECT FROM jsonb_each_text(applied)
    WHERE value IS DISTINCT FROM (SELECT events FROM {inbox} WHERE uid = w.uid AND seq = key::int))"""
_ANSWER = f"date_part('epoch', clock_timestamp()), {DURABLE} FROM kept"


def _fenced(also: str, if_there: str) -> str:
    return f"""kept AS (
    INSERT INTO {{sagas}} AS s ({COLUMNS}) SELECT {COLUMNS.replace("due", _DUE)} FROM w
    WHERE ({{version}}) = '{VERSION}' AND (SELECT {_IMPATIENT}) IS NOT NULL
        AND (epoch = 1 AND write_no = 1 OR (SELECT true FROM {{sagas}} WHERE id = w.id)) {also}
    {ON_CONFLICT}
    RETURNING s.uid, s.mail
), appended AS (
    INSERT INTO {{history}} AS h (uid, seq, events)
    SELECT uid, seq, events FROM w WHERE events IS NOT NULL AND uid IN (SELECT uid FROM kept)
    ON CONFLICT (uid, seq) {if_there}
)"""


def _alone(also: str, if_there: str) -> str:
    return f"""
WITH w AS (SELECT * FROM jsonb_to_recordset($1::jsonb) AS w({_WRITES})), {_fenced(also, if_there)}
SELECT uid, mail, false, {_ANSWER}"""


def _stripe_locks(numbers: str) -> str:
    return f"""CASE n WHEN {_SOME} THEN pg_advisory_xact_lock_shared({_QUEUE_LOCKS}, n)
    ELSE pg_advisory_xact_lock({_QUEUE_LOCKS}, greatest(n, {_SOME})) END FROM unnest({numbers}) n"""


_REPLACING = "DO UPDATE SET events = excluded.events WHERE h.uid IN (SELECT uid FROM w WHERE replaces)"
_LOOK = "(SELECT true FROM {{places}} p WHERE p.queue = l.queue AND {} LIMIT 1)"
_READER = _LOOK.format(if_free.READER.format(uid="l.uid"))
_RIVAL = _LOOK.format(if_free.RIVAL.format(uid="l.uid", mode="l.mode"))
_TICKET = if_free.TICKET.format(places="{places}", queue="r.queue", mode="r.mode")

STATEMENTS = {
    "plain": _alone("", "DO NOTHING"),
    "checking": _alone(_STILL_IN_INBOX, _REPLACING),
    "begin": "BEGIN ISOLATION LEVEL READ COMMITTED",
    # A statement sees only what was committed before it began, so the stripes are locked by one of their own. That one
    # carries the batch, so that no lock is held while the server waits for the rest of a long message.
    "lock": f"""SELECT (SELECT length(set_config('saga.batch', $1, true) || set_config('lock_timeout', '50ms', true))),
    {_stripe_locks("$2::int[]")}""",
    "with locks": f"""
WITH given AS MATERIALIZED (SELECT current_setting('saga.batch')::jsonb AS j),
hindered AS (
    SELECT uid FROM given, jsonb_to_recordset(j->'looks') AS l(uid text, queue text, mode text)
    WHERE CASE mode WHEN '{if_free.READERS}' THEN {_READER} ELSE {_RIVAL} END
), asked AS MATERIALIZED (
    SELECT a.*, tries AND (uid NOT IN (SELECT uid FROM hindered)
        OR leaves AND (SELECT true FROM {{places}} WHERE uid = a.uid LIMIT 1) IS NULL) AS free
    FROM given, jsonb_to_recordset(j->'writes')
        AS a({_WRITES}, tries bool, leaves bool, keeps bool, lease_end float8, foreseen text)
), w AS (
    SELECT id, uid, epoch, state, needs_attention, held OR lease_end IS NOT NULL AND NOT free AS held,
        CASE WHEN lease_end IS NULL OR free THEN due ELSE lease_end END AS due,
        needs, mail, updated, write_no, seq, events, applied, replaces
    FROM asked
), {_fenced(_STILL_IN_INBOX, _REPLACING)}, free AS (
    SELECT * FROM asked WHERE free AND uid IN (SELECT uid FROM kept)
), wanted AS (
    SELECT k.* FROM given, jsonb_to_recordset(j->'keys') AS k(digest text, uid text, operation text)
    WHERE uid IN (SELECT uid FROM free)
), taken AS (
    INSERT INTO {{keys}} AS k (digest, uid, operation) SELECT digest, uid, operation FROM wanted
    ON CONFLICT (digest) DO UPDATE SET uid = k.uid WHERE k.operation = excluded.operation
    RETURNING digest
), done AS (
    SELECT * FROM free WHERE uid NOT IN (SELECT uid FROM wanted WHERE digest NOT IN (SELECT digest FROM taken))
), added AS (
    INSERT INTO {{places}} (queue, uid, mode, ticket, waiting)
    SELECT queue, uid, mode, {_TICKET}, false
    FROM given, jsonb_to_recordset(j->'add') AS r(uid text, queue text, mode text)
    WHERE uid IN (SELECT uid FROM done) ON CONFLICT DO NOTHING
), gone AS (
    DELETE FROM {{places}} p WHERE uid = ANY (ARRAY(SELECT uid FROM done WHERE leaves))
        AND NOT ({if_free.MARK} AND uid IN (SELECT uid FROM done WHERE keeps))
        AND (uid, queue, mode) NOT IN (
            SELECT r.* FROM given, jsonb_to_recordset(j->'keep') AS r(uid text, queue text, mode text))
), dropped AS (
    DELETE FROM {{places}} WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM {{places}} WHERE queue = r.queue AND uid = r.uid AND mode = r.mode)
        FROM given, jsonb_to_recordset(j->'drop') AS r(uid text, queue text, mode text)
        WHERE uid IN (SELECT uid FROM done)))
), ahead AS (
    INSERT INTO {{history}} (uid, seq, events) SELECT uid, seq + 1, foreseen FROM done
    WHERE foreseen IS NOT NULL AND (uid, mail) IN (SELECT uid, mail FROM kept) ON CONFLICT DO NOTHING
)
SELECT uid, mail, uid IN (SELECT uid FROM done), {_ANSWER}""",
    "commit": "COMMIT",
}


def _locked_for(stripes: list[int]) -> list[int]:
    return [_ALL] if len(stripes) > _MOST_STRIPES else [_SOME, *stripes]


def lock(stripes: list[int]) -> str:
    """A statement that holds these stripes until its transaction ends."""
    return f"SELECT {DURABLE}, {_stripe_locks(f'ARRAY{_locked_for(stripes)}')}"


def with_locks(
    writes: Sequence[Write], rows: list[dict[str, Any]], escape: Callable[[str], str]
) -> tuple[dict[str, Any], str]:
    """The parameters of `lock`, for these writes and their rows. Of two that want one lock, the earlier may have it."""
    batch, names = if_free.Batch(), list[str]()
    given: dict[str, Any] = {"writes": rows, "looks": [], "add": [], "drop": [], "keep": [], "keys": []}
    for write, row in zip(writes, rows, strict=True):
        work, uid = write.if_free, write.uid
        row["tries"], row["lease_end"] = work is not None and batch.admits(work), work and work.lease_end
        if work and row["tries"]:
            row["leaves"], row["keeps"], row["foreseen"] = work.keep is not None, bool(work.keep), work.row
            names += work.changed(uid)
            for part, pairs in ("looks", work.looks), ("add", work.add), ("drop", work.drop), ("keep", work.keep or ()):
                given[part] += [{"uid": uid, "queue": queue, "mode": escape(mode)} for queue, mode in pairs]
            given["keys"] += [{"digest": digest, "uid": uid, "operation": key} for digest, key in work.keys.items()]
    given["keys"].sort(key=lambda key: key["digest"])
    return given, f"{{{','.join(map(str, _locked_for(if_free.stripes(names)) if names else [_SOME]))}}}"
