"""`refuses=`: which of a tool's errors mean that it had no effect."""

from __future__ import annotations

import dis
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from pydantic import ValidationError

from .envelopes import rendered
from .expansion import shown
from .outcomes import Refusal, Unknown, describe, raw
from .replies import FailedReply
from .signatures import Function

Rule: TypeAlias = type[Exception] | str | Callable[[Any], Any]
Refuses: TypeAlias = Rule | Iterable[Rule] | None

# Errors that can come after the request went out, by their classes' names, so that no client has to be imported.
_NO_ANSWER = re.compile(r"Timeout|^(?:API)?ConnectionError$|TransportError|ProtocolError|ChunkedEncoding|^URLError$")
_UNREADABLE = re.compile(r"Decod(?:e|ing)Error")
# The same, once a tool has turned any exception into text.
_SAYS_NO_ANSWER = re.compile(
    r"""timed\ out | time-?out | disconnected | connection\ ?(?:reset|aborted|closed|lost|error) | broken\ pipe
      | server\ error | bad\ gateway | service\ unavailable | (?:http|status|code):?\ 5\d\d\b | expecting\ value""",
    re.IGNORECASE | re.VERBOSE,
)
_NAMES_NO_ANSWER = re.compile(rf"{_SAYS_NO_ANSWER.pattern} | \b5\d\d\b", re.IGNORECASE | re.VERBOSE)
_QUOTES_AN_ERROR = re.compile(r"\w(?:Error|Exception|Violation)\b|://|\[SQL|\[Errno|constraint|Traceback|header value")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def parse(refuses: Refuses) -> tuple[Rule, ...]:
    if refuses is None:
        return ()
    rules: Any = refuses if isinstance(refuses, tuple | list | set | frozenset) else (refuses,)
    for rule in rules:
        if isinstance(rule, type):
            fits = issubclass(rule, Exception)
        else:
            fits = bool(rule.strip()) if isinstance(rule, str) else callable(rule) and _is_a_predicate(Function(rule))
        if not fits:
            raise TypeError(
                "refuses takes an exception type, the start of an error's text, a plain function of the reply or"
                f' error, or several, as in refuses=(ValueError, "Error:"); not {rule!r:.80}'
            )
    return tuple(rules)


def _is_a_predicate(function: Function) -> bool:
    return function.takes(1) and function.is_async is False


def match(rules: tuple[Rule, ...], answer: Any, tool: Function) -> Refusal | None:
    """`answer` is what the tool returned or raised."""
    if isinstance(answer, FailedReply):
        return (refusal := match(rules, answer.reply, tool)) and raw(refusal)
    if isinstance(answer, Unknown | TimeoutError) or not any(_matches(rule, answer) for rule in rules):
        return None
    if isinstance(answer, str):
        return raw(Refusal(answer)) if _QUOTES_AN_ERROR.search(answer) else Refusal(answer)
    if not isinstance(answer, Exception):
        text = rendered(answer, tool.rendering)
        return raw(Refusal(f"it replied {shown(answer) if text is None else text:.500}"))
    is_worded = (text := shown(answer, str)) and not _QUOTES_AN_ERROR.search(text) and _raised_by(tool, answer)
    return Refusal(answer) if is_worded else raw(Refusal(describe(answer)))


def _matches(rule: Rule, answer: Any) -> bool:
    if isinstance(rule, type | str) and isinstance(answer, Exception) and any(map(_is_a_5xx, _chain(answer))):
        return False
    if isinstance(rule, type):
        return isinstance(answer, rule) and all(issubclass(rule, doubt) for doubt in _doubts(answer))
    if isinstance(rule, str):
        text = shown(answer, str).lstrip() if isinstance(answer, str | Exception) else ""
        return text.startswith(rule.lstrip()) and not _SAYS_NO_ANSWER.search(text, len(rule))
    try:
        return bool(rule(answer))
    except (AttributeError, LookupError, TypeError):
        return False  # it was written for errors and got a reply, or the other way round


def matches_pattern(pattern: str, answer: str | Exception) -> bool:
    """For a contract file's regular expression. It covers a lost reply only if it names that kind of error itself."""
    text, kind = shown(answer, str).lstrip(), type(answer).__name__
    is_raised = isinstance(answer, Exception)
    may_be_lost = _SAYS_NO_ANSWER.search(text) or (isinstance(answer, Exception) and is_in_doubt(answer))
    if may_be_lost and not (_NAMES_NO_ANSWER.search(pattern) or _names_a_doubt(pattern, answer)):
        return False
    return bool(re.search(pattern, text) or (is_raised and re.search(pattern, f"{kind}: {text}")))


def _names_a_doubt(pattern: str, answer: str | Exception) -> bool:
    """As for a type in `refuses`, a broad class such as `ValueError` does not cover the timeout that caused it."""
    kind = type(answer)
    return kind.__name__ in pattern and any(_doubts(answer)) and all(issubclass(kind, it) for it in _doubts(answer))


def is_in_doubt(error: Exception) -> bool:
    """Whether an error can come after its request has had its effect."""
    return isinstance(error, Unknown) or any(_doubts(error)) or any(map(_is_a_5xx, _chain(error)))


def _doubts(error: Any) -> Iterator[type]:
    """The classes that make an error a lost or unreadable reply. A broad rule such as `ValueError` covers none."""
    yield from (it for it in type(error).__mro__ if _UNREADABLE.search(it.__name__) or it is ValidationError)
    yield from (it for link in _chain(error) for it in type(link).__mro__ if _NO_ANSWER.search(it.__name__))


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: list[int] = []
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        yield link
        seen.append(id(link))
        link = link.__cause__ or link.__context__


def _is_a_5xx(error: BaseException) -> bool:
    """A server's own failure can come after the effect. Each client keeps the status in another place."""
    response = getattr(error, "response", None)
    codes = [getattr(it, name, None) for it in (error, response) for name in ("status_code", "http_status", "status")]
    if isinstance(response, dict):
        codes.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return any(isinstance(code, int) and (code >= 500 or code == 408) for code in codes)


def _raised_by(tool: Function, error: Exception) -> bool:
    """Whether the application wrote the error's words: it comes from a `raise` in its code, and not in a library's."""
    last = error.__traceback__
    if last is None:
        return True  # it was returned
    while last.tb_next:
        last = last.tb_next
    code, package = last.tb_frame.f_code, str(last.tb_frame.f_globals.get("__name__")).partition(".")[0]
    is_own = package == str(getattr(tool.inner, "__module__", "")).partition(".")[0]
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and (is_own or not code.co_filename.startswith(_LIBRARIES))
