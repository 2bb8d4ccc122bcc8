"""The requests of one attempt. A failure speaks for the attempt only if none of its writes may have had an effect."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .. import replies
from ..call import Call
from ..outcomes import Failure, Unknown
from .earlier import READS


@dataclass
class _Request:
    """It is kept among the call's judged replies from before it is sent, so that other threads and tasks see it."""

    may_have_acted: bool
    failure: Failure | None = None


@contextmanager
def within_attempt(call: Call, method: str) -> Iterator[None]:
    request = replies.vouch(call, _Request(str(method).upper() not in READS and not is_read_only(call)))
    try:
        yield
    except Failure as failure:
        request.may_have_acted, request.failure = False, failure
        if (outcome := beside_other_writes(failure, call)) is not failure:
            raise outcome from failure
        raise


def beside_other_writes(failure: Failure, call: Call) -> Exception:
    """What a request's failure amounts to by now. One that the function made up itself is left as it is."""
    requests = [it for it in call._vouched if isinstance(it, _Request)]
    if any(it.failure is failure for it in requests) and any(it.may_have_acted for it in requests):
        return after_a_write(failure)
    return failure


def after_a_write(failure: Failure) -> Unknown:
    reason = f"another request of this attempt may have had its effect, though {failure.reason}"
    return Unknown(reason, retry_after=getattr(failure, "retry_after", None))


def is_read_only(call: Call) -> bool:
    return bool(call._serves and call._serves[0].read_only)


def is_an_undo(call: Call) -> bool:
    return bool(call._serves and call._serves[1] == "undo")


def is_in_doubt(call: Call) -> bool:
    """Whether an earlier attempt may have had an effect, as in any probe. A call made by hand has only its number."""
    return call.attempt > 1 if call._stored is None else call._earlier.in_doubt
