"""What a tool or a probe can say, besides returning its result."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .durations import Duration, seconds
from .expansion import shown
from .portable import Portable

if TYPE_CHECKING:
    from .operation import Operation

T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound="Failure")
E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True, slots=True)
class Pending:
    """The service accepted the request and has not done it yet. `handle` comes back as `call.handle`."""

    handle: Any = None


@dataclass(frozen=True, slots=True)
class Partial(Generic[T_co]):
    """Some of it happened. It blocks the commit, and `value` is given to the undo."""

    value: T_co


@dataclass(frozen=True, slots=True)
class Absent:
    """A probe found no trace of the operation. That counts as proof only after `settles_within`."""


class SagaError(Portable):
    """The base of this library's errors."""

    _detail: str | None = None  # the message without the saga's id, if `in_saga` made it
    _why: str | None = None  # the cause alone, if `not_sent` made it


class InvalidCall(SagaError, ValueError):
    """An unknown tool, or arguments that do not fit. Nothing was sent."""


class NoSaga(SagaError):
    """An effect was called outside a saga's block."""


def no_saga(effect: str) -> str:
    return (
        f"effect {effect!r} was called outside a saga, so nothing was sent. Call it inside `with coordinator.saga() as"
        " s:`. From another thread or across a `yield`, use s.call(effect, ...); in a turn, turn.invoke; and inside a"
        f" tool, the plain function, {effect}.fn"
    )


class Failure(SagaError):
    """An outcome without an effect. When it reaches a caller, `operation` is the one that failed."""

    operation: Operation[Any] | None = None
    _raw = False  # see `raw`
    _found_nothing = False  # to remove, which is an open attempt's own work if there is one
    _of_a_read = False  # a classifier saw only a GET, which says nothing of a write that the tool made before it

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason)
        self.reason = shown(reason, str)


class Rejected(Failure):
    """The service's final word: this operation has no effect."""


class Refusal(Rejected):
    """`Rejected`, unless another attempt is open: "already cancelled" may be that attempt's own work."""


class Denied(Failure):
    """This attempt was not allowed. It says nothing of earlier attempts."""


class NotSent(Failure):
    """This attempt had no effect, and may be tried again, no sooner than `retry_after`."""

    def __init__(self, reason: object = "", *, retry_after: Duration | None = None) -> None:
        super().__init__(reason)
        self.retry_after = None if retry_after is None else seconds(retry_after, "retry_after")


class Unknown(SagaError):
    """It may have happened, as with any other error. It is not sent again sooner than `retry_after`."""

    def __init__(self, reason: object = "", *, retry_after: Duration | None = None) -> None:
        super().__init__(reason)
        self.retry_after = None if retry_after is None else seconds(retry_after, "retry_after")


def raw(failure: F) -> F:
    """Mark a failure whose reason is a database's, a service's or ours. End users see only the application's words."""
    failure._raw = True
    return failure


def unbounded(error: E, *, retry_after: float | None = None) -> E:
    """Mark an error whose attempt no `settles_within` covers, so that `Absent` never writes it off."""
    vars(error)["_unbounded"] = retry_after or 0.0
    return error


def pause_if_unbounded(error: BaseException) -> float | None:
    """The `retry_after` that `unbounded` was given, or None if the error has no such mark."""
    return vars(error).get("_unbounded")


_CREDENTIAL = re.compile(
    r"""(?<=://)[^\s/:@]*:\S*(?=@)                                            # user:password in a URL
      | (?<=bearer\ )[\w.~+/=-]{8,} | (?:(?<=authorization:\ basic\ )|(?<=authorization:\ bearer\ ))\S+
      | (?<=header\ value\ b')[^']+
      | (?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=)|(?<=signature=))[^\s&]+
      | (?<=in\ header\ value:\ ).+
      | \b[sr]k[_-](?:live|test|proj|ant)[_-][\w-]+""",
    re.IGNORECASE | re.VERBOSE,
)
# A webhook's path is its credential. urllib3 gives the path alone, after `url: `.
_PATH = re.compile(r"(\b(?:http|ws)s?://[^\s/?#'\"<>]*|\burl: (?=/))([/?#][^\s'\"<>]+)", re.IGNORECASE)
_TOKEN = re.compile(r"\?|[A-Za-z0-9]{16}|(?=[\w-]*\d)[\w-]{24}")
_STATEMENT = re.compile(r"\s*\[SQL: .*", re.DOTALL)  # SQLAlchemy adds it, with its parameters
_REASON_LIMIT = 2000


def describe(cause: object) -> str:
    """One bounded, printable line about an error, without the credentials that clients put in their messages."""
    try:
        text = cause.reason if isinstance(cause, Failure) else shown(cause, str)
    except Exception:
        text = ""
    foreign = isinstance(cause, BaseException) and not (text and isinstance(cause, SagaError))
    if foreign:
        text = f"{type(cause).__name__}: {text}" if text else type(cause).__name__

    def without_path(url: re.Match[str]) -> str:
        """The application's own words may link to a page, so a path that looks harmless stays in those."""
        return f"{url[1]}/***" if foreign or _TOKEN.search(url[2]) else url[0]

    text = _CREDENTIAL.sub("***", _STATEMENT.sub("", text[: 2 * _REASON_LIMIT]))
    return printable(_PATH.sub(without_path, text)[:_REASON_LIMIT])


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, so that text stays text in a terminal or a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
