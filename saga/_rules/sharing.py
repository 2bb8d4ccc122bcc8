"""Resources among sagas: which places a saga needs, who waits for whom, and what a read rests on.

Writers queue. Readers do not: a read notes which unsettled writes it may have seen, and a writer that lets go of a
resource tells its readers which writes were kept and which were not.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from .branches import rivals
from .state import Event, Leg, Op, Read, SagaState
from .transitions import LANDED, SETTLED

WRITE = "write"  # alone. A writer in a commuting group has the mode `=group`
READ = "read"
AWAIT = "await"  # the queue is the uid of the saga that it waits for

Claim = tuple[str, str]  # a resource and a mode


class Place(Protocol):
    @property
    def queue(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def mode(self) -> str: ...
    @property
    def ticket(self) -> int: ...


def writes(place: Place) -> bool:
    return place.mode == WRITE or place.mode.startswith("=")


def _blocks(it: Place, place: Place) -> bool:
    earlier = it.ticket < place.ticket and it.uid != place.uid and writes(it)
    return earlier and (it.mode == WRITE or it.mode != place.mode)


def ahead_of(place: Place, queue: Iterable[Place]) -> list[Place]:
    """The writers of other sagas that must let go before this place's turn comes. They are in order."""
    return sorted((it for it in queue if _blocks(it, place)), key=lambda it: it.ticket)


def waits_for(place: Place, queue: list[Place]) -> list[str]:
    """The uids that a place waits for. Those that only queue in between are no part of a deadlock, yet."""
    if not writes(place):
        return [place.queue] if place.mode == AWAIT else []
    ahead = ahead_of(place, queue)
    holders = [it for it in ahead if not any(_blocks(other, it) for other in queue)]
    return [it.uid for it in holders or ahead]


def note_claims(saga: SagaState, op: Op, names: Iterable[str]) -> None:
    """Once a saga has asked for a resource alone, all its calls use that place: a second would be further back."""
    for name in names:
        if op.commutes is None:
            saga.exclusive.add(name)
        op.claims += ((name, WRITE if name in saga.exclusive else f"={op.commutes}"),)


def turns(saga: SagaState, op: Op) -> set[Claim]:
    """What a call waits for: all that it writes, and what it reads that the saga had said it would touch."""
    return {*op.claims, *((name, WRITE) for name in op.reads if name in saga.touches)}


def tracked_reads(saga: SagaState, op: Op) -> list[str]:
    """What others may be writing while this call reads it."""
    return [] if op.staged else [name for name in op.reads if name not in saga.touches and name not in op.writes]


def past_return(saga: SagaState) -> bool:
    return saga.state == "committing" and any(leg.state in LANDED for leg in saga.no_return)


def _unfinished(op: Op) -> bool:
    legs = (op.do, op.leg("confirm")) if op.is_hold else (op.do,)
    return any(leg.state != "confirmed" and not leg.waived for leg in legs) and not (op.told or op.lost)


def needed(saga: SagaState) -> set[Claim]:
    """The places that a saga must keep."""
    if saga.state in SETTLED:
        return set()
    ops = (op for op in saga.ops if op.claims and not (op.discarded or op.joined or (op.lost and op.void)))
    if past_return(saga):
        return {claim for op in ops if _unfinished(op) for claim in op.claims}
    claims = {claim for op in ops for claim in op.claims} | {(name, WRITE) for name in saga.touches}
    if saga.state == "open":
        claims |= {(name, READ) for name in saga.reads}
        claims |= {(name, READ) for op in saga.entering for name in op.reads}
    return claims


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


def notices(saga: SagaState, kept: set[Claim]) -> dict[str, Event]:
    """For each resource that a saga has written and no longer needs, what its readers must be told."""
    told = {}
    for name in saga.resources.keys() - {name for name, mode in kept if mode != READ}:
        if sent := [op for op in saga.resources[name].writers if op.do.attempts]:
            ops = [op for op in sent if op.do.state != "failed"]
            told[name] = {
                "e": "overwritten",
                "resource": name,
                "by": saga.id,
                "standing": [op.key for op in ops if not op.void],
                "aborted": [op.key for op in ops if saga.backing_out or op.lost],
                "failed": [op.key for op in sent if op.do.state == "failed"],
            }
    return told


def reading(saga: SagaState, op: Op, progress: dict[str, list[str]]) -> None:
    """A read begins. `progress` is how far the writers of each resource had come by then."""
    for name, keys in progress.items():
        read = Read(op, name, {key for key in keys if key[0] != "-"}, {key[1:] for key in keys if key[0] == "-"})
        saga.reads.setdefault(name, []).append(read)
        op.looks += (read,)


def read(saga: SagaState, leg: Leg, event: Event) -> None:
    """A read has ended, and may have seen these writes."""
    for look in leg.op.looks:
        look.open = False
        look.rests_on |= {key: by for key, by in event["seen"].get(look.name, {}).items() if key not in look.over}


def overwritten(saga: SagaState, event: Event) -> None:
    name, by, standing = event["resource"], event["by"], set(event["standing"])
    for look in saga.reads.get(name, ()):
        if any(key in look.rests_on or (look.open and key not in look.over) for key in event["aborted"]):
            look.fault = undermined(look, by)
        if standing - look.saw:
            look.stale = by
        look.over.update(standing, event["aborted"], event["failed"])
        look.rests_on = {key: writer for key, writer in look.rests_on.items() if key not in look.over}


def undermined(look: Read, by: str) -> str:
    return f"{look.op.effect} read {look.name}, which saga {by!r} had written and then backed out"


def looks(saga: SagaState) -> Iterator[Read]:
    """The reads that the plan rests on."""
    return (look for reads in saga.reads.values() for look in reads if not (look.op.lost or look.op.void))


def _last_reads(saga: SagaState, op: Op, name: str) -> Iterator[Read]:
    """The reads that a write may be worked out from. A later one in a rival branch does not replace its own."""
    for look in reversed(saga.reads.get(name, ())):
        if look.op.n < op.n and not (look.op.lost or look.op.void):
            yield look
            if not rivals(look.op.branch, op.branch):
                return


def lost_update(saga: SagaState, op: Op) -> str | None:
    """Why a write that has got its turn must not be made: what the saga last read of the resource is out of date."""
    for look in (it for name in op.writes for it in _last_reads(saga, op, name)):
        if look.fault:
            return look.fault
        if look.stale and op.commutes is None:
            return (
                f"{op.effect} would overwrite {look.name}, which saga {look.stale!r} changed after {look.op.effect}"
                " read it. To wait for a turn before reading, name it in saga(touches=[...])"
            )
    return None
