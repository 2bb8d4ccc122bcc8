"""What a joiner learns from its owner: the operation, in another saga, that has the same business key.

A joiner journals what it learns until its owner's saga has settled. Whatever is learned of the owner after that is
applied each time the joiner is read, so the two never disagree and one verdict settles both.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from . import evidence, fold
from .erasure import ERASED, is_erased
from .events import JournalEvent, Reply
from .state import Op, SagaState, uid_of
from .status import TookEffect, took_effect
from .torn import LOST
from .transitions import LANDED, SETTLED

OWNER = "owner"  # in `Leg.disputed_by`: it is the owner that is in dispute


def joined(events: Iterable[JournalEvent]) -> list[str]:
    """The keys of the operations that these events join."""
    return [event["joined"] for event in events if "joined" in event and event["e"] == "admitted"]


def owners_named(events: Iterable[JournalEvent]) -> set[str]:
    """The uids of those operations' sagas."""
    return set(map(uid_of, joined(events)))


def frees_its_key(saga: SagaState, op: Op) -> bool:
    """A release that failed past the point of no return keeps its key, since a person may retry it."""
    return op.void and not (op.state == "failed" and op.staged and saga.state == "committing" and not op.do.waived)


def mirror(op: Op, saga: SagaState, key: str) -> Reply | None:
    """What `op` has to learn from the operation of `saga` that has this key, if anything."""
    subject = f"the operation that it joined, in saga {saga.id!r},"
    if saga.closed:
        return {"is": "partial", "final": True, "reason": f"{subject} may or may not have happened: {LOST}"}
    if saga.pruned and key in saga.pruned:
        return saga.pruned[key]["outcome"]
    if (leg := saga.find(key)) is None:  # pruning keeps every operation that has not freed its key
        return {"is": "rejected", "reason": f"{subject} left no effect"}
    owner = leg.op
    if frees_its_key(saga, owner):
        why = f" ({owner.do.reason})" if owner.do.reason else ""
        rejected: Reply = {"is": "rejected", "reason": f"{subject} is {owner.state}{why}"}
        return rejected | {"raw": True} if owner.do.raw else rejected
    if any(leg in saga.disputes for leg in owner.legs) and op.do.state in ("staged", "pending") and not saga.pruned:
        return {"is": "pending", "reason": f"{subject} is in dispute"} if op.do.state == "staged" else None
    so_far = took_effect(saga, owner)
    if saga.state in SETTLED and so_far not in (TookEffect.YES, TookEffect.DOUBTED):
        # Something of it may be left, so it keeps its key, but nobody is going to finish it.
        return {"is": "partial", "final": True, "reason": f"{subject} was left unfinished, and is {owner.state}"}
    if so_far in (TookEffect.YES, TookEffect.HELD):
        final = saga.state in SETTLED
        if final or op.do.state != "confirmed":
            done: Reply = {"is": "done", "value": owner.do.value, "final": final}
            if owner.do.for_model:
                done["for_model"] = owner.do.for_model[0]
            return done | {"cut": owner.do.cut} if owner.do.cut else done
    elif owner.state != "staged" and op.do.state == "staged":
        return {"is": "pending", "reason": f"{subject} is {owner.state}"}
    return None


def follow(saga: SagaState, owners: Mapping[str, SagaState | None]) -> None:
    """Update the joiners that no longer poll their owners. This is for readers, and is never journaled.

    `owners` is by uid, with None for a saga that cannot be read. One that is no longer in the journal changes nothing.
    """
    for op in saga.ops:
        if not (op.joined and op.state in LANDED and uid_of(op.joined) in owners) or op in saga.joins:
            continue
        theirs = owners[uid_of(op.joined)]
        if theirs is None:
            _dispute(saga, op, "the saga whose operation it joined cannot be read here", doubted=True)
            continue
        if theirs.closed:  # a person has had the last word on it, so nothing is flagged
            if theirs.state != "committed" or op.state != "confirmed":
                op.do.reason = f"it joined an operation of saga {theirs.id!r}, and {LOST}"
                saga.doubted.add(op.do)
            continue
        if reply := _correction(saga, op, mirror(op, theirs, op.joined)):
            fold.apply(saga, fold.outcome_event(op.do, {"via": "owner", "t": saga.updated}, reply))
        owner = theirs.find(op.joined)
        if owner and any(leg in theirs.disputes for leg in owner.op.legs):
            doubted = took_effect(theirs, owner.op) is TookEffect.DOUBTED
            _dispute(saga, op, f"the operation that it joined, in saga {theirs.id!r}, is in dispute", doubted=doubted)


def _correction(saga: SagaState, op: Op, reply: Reply | None) -> Reply | None:
    """The reply, if it differs from what the joiner recorded. No value passes to or from what was erased."""
    if reply is None:
        return None
    if "value" in reply and (is_erased(saga, op) or reply.get("cut") == ERASED):
        reply = reply | {"value": op.do.value}
        reply.pop("for_model", None)
        if op.do.for_model:
            reply["for_model"] = op.do.for_model[0]
    if reply["is"] == "done":
        is_known = op.state == "confirmed" and reply["value"] == op.do.value
        return None if is_known and not (op.is_only_reserved and reply.get("final")) else reply
    return None if reply["is"] == op.state else reply


def _dispute(saga: SagaState, op: Op, text: str, *, doubted: bool) -> None:
    if op.do not in saga.disputes:
        op.do.disputed_by |= {OWNER}
    evidence.dispute(saga, op.do, saga.disputes.get(op.do, text), doubted=doubted)
