"""Write skew: sagas in a cycle, each of which read something that the next one writes without seeing that write.

The last of such a cycle to be decided finds it, and aborts. The cycle is kept in lock rows that block nobody:

| Mode | In the queue of | Says |
|---|---|---|
| `read` | a resource that an open saga has read | it is told of writes |
| `read!` | a resource that a saga has read | the saga is being decided, or has been |
| `read!Q` | a resource that another saga read | this saga comes before that one, which wrote `Q` and has left |
| `read?Q` | the same | the same, if this saga's read of `Q` missed a write, which only its own journal shows |

A committed saga leaves no rows, so as it unlocks a resource it hands what it read to all who have a row there.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from . import isolation
from .branches import rivals
from .isolation import READ, LockRow

if TYPE_CHECKING:
    from .state import Op, SagaState

DECIDED = READ + "!"
MAYBE = READ + "?"


def _kept(saga: SagaState) -> list[Op]:
    return [op for op in saga.ops if (op.reads or op.writes) and not (op.void or op.joined or op.in_discarded_branch)]


def read(saga: SagaState) -> set[str]:
    """The resources that the plan reads. A read of its `touches` may be in no journal, so they all count."""
    return {*saga.isolation.touches, *(name for op in _kept(saga) for name in op.reads)}


def written(saga: SagaState) -> set[str]:
    return {name for op in _kept(saga) for name in op.writes}


def _exposed(saga: SagaState) -> set[str]:
    """What the plan reads and does not overwrite. `isolation.lost_update` guards the rest.

    It does not guard a read that a rerun came to only after the write, nor one that was made while the write still
    waited for its lock.
    """
    if not (names := read(saga)):
        return names
    exclusive = [op for op in _kept(saga) if op.commutes is None]
    last_write = {name: op.n for op in exclusive for name, _ in op.lock_requests}
    unguarded = {name for op in exclusive for n in op.ahead_of for name in saga.ops[n].reads}
    unguarded |= {it.name for it in isolation.live_reads(saga) if it.stale and it.op.n > last_write.get(it.name, -1)}
    return names - (last_write.keys() - unguarded) - saga.isolation.touches


def is_possible(saga: SagaState) -> bool:
    """Whether a saga could be the last of a cycle. One that was enqueued cannot be asked to give way."""
    return bool(saga.resources and not saga.enqueued and _exposed(saga) and written(saga))


def stale(saga: SagaState) -> dict[str, str]:
    """The resources whose reads missed a write, each with the id of the saga that made it.

    Reading again makes up for that, unless a write was made in between.
    """
    found: dict[str, str] = {}
    if not any(it.stale for reads in saga.isolation.reads.values() for it in reads):
        return found
    writes = [op for op in _kept(saga) if op.writes]
    for name in _exposed(saga):
        reads = [it for it in saga.isolation.reads.get(name, ()) if not (it.op.void or it.op.in_discarded_branch)]
        for missed in reads:
            if missed.stale is None:
                continue
            later = (it.op.n for it in reads if it.op.n > missed.op.n and not rivals(it.op.branch, missed.op.branch))
            again = min(later, default=None)
            if again is None or any(missed.op.n < op.n < again or again in op.ahead_of for op in writes):
                found[name] = missed.stale
    return found


def is_decided(row: LockRow) -> bool:
    return row.mode.startswith(DECIDED)


def source(row: LockRow) -> str:
    """The queue of the saga's own read that a reader's row goes back to."""
    return row.mode[len(DECIDED) :] or row.queue


def confirmed(rows: Collection[LockRow], stale_queues: Collection[str]) -> set[tuple[str, str]]:
    """The (queue, mode) rows that a saga must add to its `rows`, now that it knows which reads missed a write."""
    handed = (row for row in rows if row.mode.startswith(MAYBE) and source(row) in stale_queues)
    return {(row.queue, DECIDED + source(row)) for row in handed} - {(row.queue, row.mode) for row in rows}


def handed_on(
    uid: str, reads: Collection[str], unlocked: Collection[str], rows: Collection[LockRow], *, stays: bool
) -> set[tuple[str, str, str]]:
    """The (queue, uid, mode) rows to add when a decided saga unlocks queues whose resources it has changed.

    `reads` are the queues of what it read, and `rows` has its own rows and those of the `unlocked` queues.
    """
    queues = {*reads, *(row.queue for row in rows if row.uid == uid and is_decided(row))}
    readers = (row for row in rows if row.uid != uid and row.queue in unlocked and row.mode.startswith(READ))
    heirs = {(row.uid, (DECIDED if is_decided(row) else MAYBE) + source(row)) for row in readers}
    added = {(queue, heir, mode) for heir, mode in heirs for queue in queues}
    if stays:  # the locks that it gives up may have been all that guarded its reads
        added |= {(queue, uid, DECIDED) for queue in reads}
    return added


def closes(row: LockRow, uid: str, writing: Collection[str]) -> bool:
    """Whether a row shows that another decided saga read what the saga `uid` writes."""
    return row.queue in writing and is_decided(row) and (row.uid != uid or row.mode != DECIDED)


def successors(uid: str, rows: Collection[LockRow]) -> dict[str, str]:
    """The sagas that must come after `uid`, and itself, each with the queue of its read that leads there."""
    writers: dict[str, list[str]] = {}
    readings: dict[str, list[LockRow]] = {}
    for row in sorted(rows, key=lambda row: (row.queue, row.uid, row.mode)):
        if isolation.writes(row):
            writers.setdefault(row.queue, []).append(row.uid)
        elif is_decided(row):
            readings.setdefault(row.uid, []).append(row)
    reached, frontier = {uid: ""}, [uid]
    while frontier:
        reader = frontier.pop()
        for row in readings.get(reader, ()):
            for writer in writers.get(row.queue, ()):
                if writer not in reached:
                    reached[writer] = reached[reader] or source(row)
                    frontier.append(writer)
    return reached


def reason(read: str, by: str | None, written: str) -> str:
    return (
        f"write skew: it read {read} without seeing a write by {f'saga {by!r}' if by else 'another saga'}, and it"
        f" writes {written}, which that saga or a later one had read. Try again under a new id, or name both in"
        " saga(touches=[...])"
    )
