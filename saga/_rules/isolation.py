"""Isolation between sagas: which locks a saga needs, who waits for whom, and which writes a read depends on.

Writers queue for a lock. Reads take no lock: a read records which unsettled writes it may have seen, and a writer that
unlocks a resource tells its readers which writes were kept and which were not.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from . import refused_releases
from .branches import rivals
from .events import Overwritten, ReadEnded
from .transitions import LANDED, OPEN, SETTLED

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState

WRITE = "write"  # exclusive. A writer in a commuting group has the mode `=group`
READ = "read"  # the modes in `write_skew.py` begin with it
AWAIT = "await"  # the queue is the uid of the saga that it waits for

# An undo that restores a snapshot erases what was written since, so all such calls that name no resource share this.
UNNAMED = "the state behind snapshots with no writes="

LockRequest = tuple[str, str]  # a resource and a mode


class LockRow(Protocol):
    @property
    def queue(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def mode(self) -> str: ...
    @property
    def ticket(self) -> int: ...


@dataclass(slots=True, eq=False)
class Read:
    """One call's read of one resource. Other sagas' writes to it are named by their keys."""

    op: Op
    name: str
    saw: set[str]  # done before it began
    over: set[str]  # undone before it began, or since settled: there is no waiting for these
    isolated: bool = False  # it sees only settled writes, and its writers guard against a lost update
    open: bool = True  # until it is known what it may have seen
    rests_on: dict[str, str] = field(default_factory=dict)  # unsettled and perhaps seen, each with its saga's id
    stale: str | None = None  # a saga that has written what it may not have seen
    fault: str | None = None  # it may have seen what was backed out


class Isolation:
    """One saga's locks and tracked reads."""

    touches: frozenset[str] = frozenset()  # the resources that it locks from its start
    has_lock_rows = False  # True if it may have any

    def __init__(self) -> None:
        self.exclusive: set[str] = set()  # the resources that it has asked to lock exclusively
        self.reads: dict[str, list[Read]] = {}  # by resource


def writes(row: LockRow) -> bool:
    return row.mode == WRITE or row.mode.startswith("=")


def _blocks(other: LockRow, row: LockRow) -> bool:
    earlier = other.ticket < row.ticket and other.uid != row.uid and writes(other)
    return earlier and (other.mode == WRITE or other.mode != row.mode)


def ahead_of(row: LockRow, queue: Iterable[LockRow]) -> list[LockRow]:
    """The lock rows of other sagas that must be released before this one is granted, in ticket order."""
    return sorted((it for it in queue if _blocks(it, row)), key=lambda it: it.ticket)


def holders(queue: Iterable[LockRow]) -> list[LockRow]:
    """The writers' rows that are granted."""
    found: list[LockRow] = []
    earlier: dict[str, dict[str, LockRow]] = {}  # by mode: rows of two sagas stand for all
    for row in sorted(filter(writes, queue), key=lambda it: it.ticket):
        if not any(_blocks(other, row) for rows in earlier.values() for other in rows.values()):
            found.append(row)
        if len(rows := earlier.setdefault(row.mode, {})) < 2:
            rows[row.uid] = row
    return found


def waits_for(row: LockRow, queue: list[LockRow]) -> list[str]:
    """The uids that a lock row waits for. Those that only queue in between are no part of a deadlock, yet."""
    if not writes(row):
        return [row.queue] if row.mode == AWAIT else []
    ahead = ahead_of(row, queue)
    return [it.uid for it in [it for it in holders(queue) if _blocks(it, row)] or ahead]


def note_lock_requests(saga: SagaState, op: Op, names: Iterable[str]) -> None:
    """Once a saga has requested an exclusive lock, all its calls use that row: a second would queue further back."""
    for name in names:
        if op.commutes is None:
            saga.isolation.exclusive.add(name)
        op.lock_requests += ((name, WRITE if name in saga.isolation.exclusive else f"={op.commutes}"),)


def locks_needed(saga: SagaState, op: Op) -> set[LockRequest]:
    """The locks that a call waits for: on all that it writes, and on what it reads among the saga's `touches`."""
    return {*op.lock_requests, *((name, WRITE) for name in op.reads if name in saga.isolation.touches)}


def reads_to_track(saga: SagaState, op: Op) -> list[str]:
    """What others may be writing while this call reads it."""
    if op.staged:
        return []
    return [name for name in op.reads if name not in saga.isolation.touches and name not in op.writes]


def past_return(saga: SagaState) -> bool:
    return saga.state == "committing" and any(leg.state in LANDED for leg in saga.no_return)


def _unfinished(saga: SagaState, op: Op) -> bool:
    if refused_releases.is_one(saga, op):
        return False
    legs = (op.do, op.leg("confirm")) if op.is_hold else (op.do,)
    return any(leg.state != "confirmed" and not leg.waived for leg in legs) and not (op.told or op.in_discarded_branch)


def is_out_of_the_way(saga: SagaState, op: Op) -> bool:
    """Whether a call is left to a person, and needs its locks again only if that person retries it.

    That is an enqueued one that had no effect, or one that needs them only while it runs, and answered with an error.
    """
    leg = op.do
    if saga.enqueued and leg.state == "failed":
        return leg in saga.flags
    is_left = op.mutex and leg.state == "unknown" and leg in saga.flags
    return is_left and leg.raw and not (leg.forced or leg.in_flight)


def _is_finished_with_locks(op: Op) -> bool:
    return bool(op.discarded or op.joined or (op.in_discarded_branch and op.void))


def needed(saga: SagaState) -> set[LockRequest]:
    """The lock rows that a saga must keep."""
    if saga.state in SETTLED:
        return set()
    locking = (op for op in saga.ops if op.lock_requests and not is_out_of_the_way(saga, op))
    ops = (op for op in locking if not _is_finished_with_locks(op))
    if past_return(saga):
        held = [(request, _unfinished(saga, op)) for op in ops for request in op.lock_requests]
        in_use = {name for (name, _), unfinished in held if unfinished}
        # In every mode, or a writer of the remaining group would come between two of this saga's writes.
        return {(name, mode) for (name, mode), _ in held if name in in_use}
    requests = {request for op in ops for request in op.lock_requests}
    requests |= {(name, WRITE) for name in saga.isolation.touches}
    if saga.state == "open":
        requests |= {(name, READ) for name in saga.isolation.reads}
        requests |= {(name, READ) for op in saga.awaiting_admission for name in op.reads}
    return requests


def freed(saga: SagaState) -> set[LockRequest]:
    """The lock rows of an open saga that only discarded branches needed, and no longer do. It gives each once."""
    locking = saga.losers.locking
    over = [op for op in locking if not op.lock_requests or _is_finished_with_locks(op) or is_out_of_the_way(saga, op)]
    saga.losers.locking = {op: None for op in locking.keys() - over if op.undoable or op.state in OPEN}
    return {it for op in over for it in op.lock_requests if not _is_needed(saga, it)}


def _is_needed(saga: SagaState, request: LockRequest) -> bool:
    name, mode = request
    ops = saga.resources[name].lockers
    while ops and _is_finished_with_locks(ops[-1]):
        ops.pop()
    needing = (op for op in reversed(ops) if not (_is_finished_with_locks(op) or is_out_of_the_way(saga, op)))
    return (mode == WRITE and name in saga.isolation.touches) or any(request in op.lock_requests for op in needing)


def _sent_to(saga: SagaState, name: str) -> Iterator[Op]:
    resource = saga.resources.get(name)
    return (op for op in (resource.writers if resource else ()) if op.do.attempts and op.do.state != "failed")


def progress(saga: SagaState, name: str) -> list[str]:
    """The keys of the writes to a resource that are over: done, or undone again, which is marked with a `-`."""
    over = (op for op in _sent_to(saga, name) if op.state in ("confirmed", "compensated"))
    return [op.key if op.state == "confirmed" else f"-{op.key}" for op in over]


def visible(saga: SagaState, name: str) -> list[str]:
    """The keys of the writes to a resource that someone may have seen."""
    return [op.key for op in _sent_to(saga, name)]


def notices(saga: SagaState, kept: set[LockRequest]) -> dict[str, Overwritten]:
    """For each resource that a saga has written and no longer needs, what its readers must be told."""
    told: dict[str, Overwritten] = {}
    for name in saga.resources.keys() - {name for name, mode in kept if mode != READ}:
        if sent := [op for op in saga.resources[name].writers if op.do.attempts]:
            ops = [op for op in sent if op.do.state != "failed"]
            told[name] = {
                "e": "overwritten",
                "resource": name,
                "by": saga.id,
                "standing": [op.key for op in ops if not op.void],
                "aborted": [op.key for op in ops if saga.backing_out or op.in_discarded_branch],
                "failed": [op.key for op in sent if op.do.state == "failed"],
            }
    return told


def never_sent(reader: SagaState, writer: SagaState) -> list[Overwritten]:
    """Notices for intents that a reader saw, and that were only written ahead. Their settled saga sends none."""
    unsent = {op.key for op in writer.ops if not op.do.attempts}
    seen = ((read.name, sorted(unsent & read.rests_on.keys())) for read in live_reads(reader))
    return [
        {"e": "overwritten", "resource": name, "by": writer.id, "standing": [], "aborted": [], "failed": keys}
        for name, keys in seen
        if keys
    ]


def read_began(saga: SagaState, op: Op, progress: dict[str, list[str]], *, isolated: bool) -> None:
    """A read begins. `progress` is how far the writers of each resource had come by then."""
    for name, keys in progress.items():
        read = Read(op, name, {key for key in keys if key[0] != "-"}, {key[1:] for key in keys if key[0] == "-"})
        read.isolated, read.open = isolated, not isolated
        saga.isolation.reads.setdefault(name, []).append(read)
        op.tracked_reads += (read,)


def read_ended(saga: SagaState, leg: Leg, event: ReadEnded) -> None:
    """A read has ended, and may have seen these writes."""
    for read in leg.op.tracked_reads:
        read.open = False
        read.rests_on |= {key: by for key, by in event["seen"].get(read.name, {}).items() if key not in read.over}


def overwritten(saga: SagaState, event: Overwritten) -> None:
    name, by, standing = event["resource"], event["by"], set(event["standing"])
    for read in saga.isolation.reads.get(name, ()):
        if any(key in read.rests_on or (read.open and key not in read.over) for key in event["aborted"]):
            read.fault = undermined(read, by)
        if standing - read.saw:
            read.stale = by
        read.over.update(standing, event["aborted"], event["failed"])
        read.rests_on = {key: writer for key, writer in read.rests_on.items() if key not in read.over}


def undermined(read: Read, by: str) -> str:
    return f"{read.op.effect} read {read.name}, which saga {by!r} had written and then backed out"


def live_reads(saga: SagaState) -> Iterator[Read]:
    """The reads that the plan depends on."""
    tracked = (read for reads in saga.isolation.reads.values() for read in reads)
    return (read for read in tracked if not (read.op.in_discarded_branch or read.op.void))


def _last_reads(saga: SagaState, op: Op, name: str) -> Iterator[Read]:
    """The reads that a write may be worked out from. A later one in a rival branch does not replace its own."""
    for read in reversed(saga.isolation.reads.get(name, ())):
        if read.op.n < op.n and not (read.op.in_discarded_branch or read.op.void or read.op.n in op.ahead_of):
            yield read
            if not rivals(read.op.branch, op.branch):
                return


def lost_update(saga: SagaState, op: Op) -> str | None:
    """Why a write that has its locks must not be made: the saga's last read of the resource is stale."""
    for read in (it for name in op.writes for it in _last_reads(saga, op, name)):
        if read.fault:
            return read.fault
        if read.stale and op.commutes is None and not read.isolated:
            return (
                f"{op.effect} would overwrite {read.name}, which saga {read.stale!r} changed after {read.op.effect}"
                " read it. To lock it before reading, name it in saga(touches=[...])"
            )
    return None
