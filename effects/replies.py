"""The table of replies: what a value says of the write that returned it, whatever the annotations.

It serves tools, undos, confirms, probes, webhook reports and `http.Service`. A miss commits what did not happen, and a
false alarm holds up what did, so each rule says where it looks:

- An *acknowledgement* has only ids, a status, a message, links and times. Its status is that of the request.
- A *record*, such as an order, has more. Its status is its own, so only `queued` and a failed one count.
- A *wrapper* holds the reply under a name, as in `{"data": ...}` or `{"payment": ...}`. A record's parts are not read.
- Of a framework's [envelope](envelopes.py), only the model's part is read.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from . import envelopes
from . import reply_words as words
from .call import Call
from .expansion import shown
from .outcomes import Failure, Unknown

_DEPTH = 6
_SCALARS = frozenset((str, int, float, bool, type(None)))
_LONGEST_JSON = 1 << 20
_TELLING_NAMES = {"", "refund", *words.ENVELOPES, *words.REQUESTS}  # a reply is read alike under any other name

Says = Literal["failed", "unfinished"]


class Sign(NamedTuple):
    """Something in a reply that keeps it from being a success."""

    says: Says
    found: Any  # the text or the field's value that says so
    field: str = ""
    of_a_record: bool = False  # it is only a record's status

    def __str__(self) -> str:
        found = self.found if isinstance(self.found, str) else shown(envelopes.for_model(self.found))
        return f"{self.field}: {found:.500}" if self.field else f"{found:.500}"


class FailedReply(Unknown):
    """Raised over a reply that says it failed, so that `refuses` can still be matched against the reply."""

    def __init__(self, reason: str, reply: Any = None) -> None:
        super().__init__(reason)
        self.reply = reply


def vouch(call: Call, reply: Any) -> Any:
    """Keep the table from a reply that a more exact rule has found to be a success."""
    call._vouched += (reply,)
    return reply


def is_vouched(call: Call, reply: Any) -> bool:
    return bool(call._vouched) and any(reply is it for it in call._vouched)


def verdict_on(reply: Any, classify: Callable[[Any], Any], call: Call) -> Any:
    """What `classify` makes of a reply or an error: an outcome, a result, or None if it leaves that as it is."""
    verdict = classify(reply)
    if verdict is reply:
        # `isinstance(reply, str) and ...` gives False for any reply, which is not the same as returning the reply.
        return None if isinstance(reply, BaseException) or (reply is False and classify(True) is False) else verdict
    if verdict is True:
        raise TypeError("classify returned True; it must return an outcome, a result or None")
    if isinstance(verdict, Failure):
        return None if verdict._of_a_read and not _is_a_read(call) else verdict
    if isinstance(verdict, int | str | list | dict | tuple | set):
        sign = sign_in(reply, call) if verdict and not isinstance(reply, BaseException) else None
        if not verdict or (sign and sign.field and verdict == sign.found):  # `reply.get("error")` is no result
            return None
        if isinstance(verdict, str) and sign_in(verdict, call):
            raise TypeError(f"classify returned {verdict!r:.80} as the result; return Rejected(...) or Pending()")
    return verdict


def _is_a_read(call: Call) -> bool:
    return bool(call._serves and call._serves[0].read_only)


def sign_in(reply: Any, call: Call, *, is_report: bool = False) -> Sign | None:
    """A failure anywhere in the reply comes before "not finished". Replies to reads have no signs."""
    if reply is None or reply is True or type(reply) is int or is_vouched(call, reply) or _is_a_read(call):
        return None
    unfinished = None
    for sign in _Reader(call, is_report).signs(reply, "", 0):
        if sign.says == "failed":
            return sign
        unfinished = unfinished or sign
    return unfinished


def body_of(reply: Any) -> Any:
    """What httpx or requests has read of a response, or else the reply itself. It never reads from the network."""
    content = getattr(reply, "__dict__", {}).get("_content")
    return _parsed(content) if isinstance(content, bytes) else reply


def is_empty(reply: Any) -> bool:
    """Whether a look-up found nothing: `None`, `[]`, `{"items": [], "total": 0}` or "no results"."""
    return _is_empty(envelopes.reply_in(reply), 0, _Visits())


class _Visits(dict[tuple[Any, ...], Any]):
    """A reply's parts may be shared. Each walk here ends at its first find, so a second visit could add nothing."""

    def again(self, part: Any, *how: Any) -> bool:
        place = id(part), *how
        known = place in self
        self[place] = part  # alive, so that its id is not used again
        return known


def _is_empty(reply: Any, depth: int, visits: _Visits) -> bool:
    if visits.again(reply, depth):
        return True
    reply = _parsed(body_of(reply))
    if isinstance(reply, str):
        return bool(words.NOTHING.match(reply.strip()))
    if reply is None or isinstance(reply, int | float):
        return not reply
    if isinstance(reply, Sized) and not len(reply):
        return True
    fields = _fields(reply)
    if not fields or depth > _DEPTH:
        return False
    status, counted = fields.get("status"), any(fields.get(name) == 0 for name in words.COUNTS)
    if any(fields.get(name) is False for name in words.FOUND) or (status and is_empty(shown(status, str))):
        return True
    lists = [name for name, value in fields.items() if isinstance(value, list) and not value]
    if lists and (counted or not words.LISTS.isdisjoint(lists)) and not any(map(words.OWN_ID.fullmatch, fields)):
        return True
    payload = [value for name, value in fields.items() if not words.PAGING.fullmatch(name)]
    is_a_page = payload or counted or "responsemetadata" in fields
    return bool(is_a_page) and all(_is_empty(value, depth + 1, visits) for value in payload)


def _parsed(reply: Any) -> Any:
    """Bytes as text, and text that is a JSON object or list as that."""
    if isinstance(reply, (bytes, bytearray)):
        reply = reply[:_LONGEST_JSON].decode(errors="replace")
    if isinstance(reply, str) and len(reply) <= _LONGEST_JSON and reply.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(reply)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(reply) if reply.startswith("{'") else reply  # a tool's `str(body)`
    return reply


@lru_cache(4096)
def _plain(name: str) -> str:
    """`resultCode`, `result_code` and `RESULT-CODE` are one name."""
    return re.sub(r"[\W_]", "", name).lower()


def _fields(reply: Any) -> dict[str, Any] | None:
    """A mapping's items or an object's stored attributes. No property is read, since that could run a query."""
    if type(reply) in _SCALARS:
        return None
    if type(reply) is dict or isinstance(reply, Mapping):
        items: Any = reply.items()
    elif isinstance(reply, BaseModel):
        items = iter(reply)
    elif dataclasses.is_dataclass(reply):
        items = ((it.name, getattr(reply, it.name, None)) for it in dataclasses.fields(reply))
    elif isinstance(reply, tuple) and hasattr(reply, "_fields"):
        items = zip(reply._fields, reply, strict=False)
    elif attributes := getattr(reply, "__dict__", None):
        data = attributes.get("_data")  # where SDKs that answer any attribute keep the body
        items = data.items() if isinstance(data, Mapping) else (it for it in attributes.items() if it[0][:1] != "_")
    else:
        return None
    return {_plain(name): value for name, value in items if isinstance(name, str) and len(name) < 100}


def _word(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value if isinstance(value, str | int) or isinstance(value.value, str) else value.name
    return value


class _Reader:
    def __init__(self, call: Call, is_report: bool) -> None:
        self._call, self._is_report, self._visits = call, is_report, _Visits()

    def signs(self, reply: Any, name: str, depth: int) -> Iterator[Sign]:
        """`name` is what the reply is wrapped under, if anything."""
        if depth and self._visits.again(reply, depth, name if name in _TELLING_NAMES else None):
            return
        reply = _parsed(_word(reply))
        if reply is False:
            if not self._given_flags:
                yield Sign("failed", False, name)
        elif isinstance(reply, str):
            yield from self._text(reply, name)
        elif reply is None or isinstance(reply, (int, float)) or depth > _DEPTH:
            return
        elif (not depth or envelopes.is_a_frameworks(reply)) and (contents := envelopes.contents(reply)):
            if contents.is_error:
                yield Sign("failed", envelopes.reply_in(reply) or "it is marked as an error")
            for piece in contents.said:
                yield from self.signs(piece, name, depth + 1)
        elif type(reply) in (list, tuple):
            yield from self._items(reply, depth)
        else:
            if type(reply) is not dict:
                yield from self._object(reply, depth)
            if fields := _fields(reply):
                yield from self._body(fields, name, depth)

    def _text(self, text: str, name: str) -> Iterator[Sign]:
        opening = text.lstrip()[:300]
        if len(opening) < 40 and words.ONE_WORD.fullmatch(opening):
            if says := self._status(opening, {}, "", is_ack=True):
                yield Sign(says, text, name)
                return
            if (word := _plain(opening)) in words.FAILED or word in words.UNFINISHED:
                return
        match = words.ERROR_TEXT.match(opening) or words.UNFINISHED_TEXT.match(opening)
        if match is None or self._echoes(text, match.end()):
            return
        subject, _, last = match[0].strip(".! ").rpartition(" ")
        ends_in_an_argument = subject and match.end() >= len(opening.rstrip()) and self._is_given(last)
        if not (ends_in_an_argument or self._was_asked_for(match.groupdict().get("verb") or "")):
            yield Sign("failed" if match.re is words.ERROR_TEXT else "unfinished", text, name)

    def _items(self, items: Any, depth: int) -> Iterator[Sign]:
        """The results of a batch, or a pair such as `(False, "no seats")`. A list of words is data."""
        if isinstance(items, tuple) and len(items) == 2 and (items[0] is None or isinstance(items[0], Mapping)):
            second = {"status": items[1]} if type(items[1]) is int else items[1] if isinstance(items[1], str) else None
            yield from self.signs(second, "", depth + 1)
        for index, item in enumerate(items):
            is_data = item is None or isinstance(item, str | bytes | int | float)
            if not is_data or (index == 0 and (isinstance(items, tuple) or len(items) == 1)):
                yield from self.signs(item, "", depth + 1)

    def _object(self, reply: Any, depth: int) -> Iterator[Sign]:
        kind, attributes = type(reply).__name__, getattr(reply, "__dict__", {})
        if inspect.isawaitable(reply) or inspect.isgenerator(reply) or inspect.isasyncgen(reply):
            yield Sign("failed", f"it is a {kind}, whose work has not been run")
        elif isinstance(reply, Future) and not (reply.done() and not reply.cancelled() and not reply.exception()):
            yield Sign("failed", "it is a future that has not succeeded")
        elif isinstance(reply, BaseException) or words.ERROR_CLASS.search(kind):
            yield Sign("failed", f"it is a {kind}")
        elif "pid" in attributes and attributes.get("returncode", 0) is None:
            yield Sign("unfinished", "its process is still running")
        elif (body := body_of(reply)) is not reply:
            code = attributes.get("status_code")
            if isinstance(code, int) and (code == 207 or 300 <= code < 400):
                yield Sign("failed", code, "status_code")
            yield from self.signs(body, "", depth + 1)

    def _body(self, fields: dict[str, Any], name: str, depth: int) -> Iterator[Sign]:
        others = [key for key, value in fields.items() if value is not None and not _is_bookkeeping(key)]
        for key in filter(_can_tell, fields):
            yield from self._field(key, _word(fields[key]), fields, name, is_bare=not others)
        if len(others) == 1 and fields[others[0]] is False and self._names_the_work(others[0]):
            yield from () if others[0] in self._given_flags else [Sign("failed", False, others[0])]
        if fields.get("done") is False and isinstance(job := fields.get("name"), str) and "operations/" in job:
            yield Sign("unfinished", False, "done")
        for key in filter(fields.__contains__, words.PATHS):
            for part in _follow(fields[key], words.PATHS[key], self._visits):
                yield from self.signs(part, "transaction", depth + 1)
        if not others or _is_a_wrapper(fields, others):
            for key in (*others, *filter(words.ENVELOPES.__contains__, fields)):
                yield from self.signs(fields[key], key, depth + 1)
        elif self._is_report and not words.EVENT.isdisjoint(fields):
            for key in filter(fields.__contains__, ("data", "resource", "payload")):
                yield from self.signs(fields[key], "data", depth + 1)

    def _field(self, key: str, value: Any, fields: dict[str, Any], name: str, *, is_bare: bool) -> Iterator[Sign]:
        if key in words.HTTP_STATUS and isinstance(value, str) and len(value) == 3 and value.isdecimal():
            value = int(value)
        if key in words.STATUS and isinstance(value, str):
            is_ack = is_bare and (not name or name in words.ENVELOPES)
            if says := self._status(value, fields, name, is_ack=is_ack):
                yield Sign(says, value, key, of_a_record=not is_bare)
            elif " " in value or ":" in value:
                yield from (sign for sign in self._text(value, key) if is_ack or sign.says == "failed")
        elif key in words.EVENT and self._is_report:
            if isinstance(value, str) and words.FAILED_EVENT.fullmatch(value[:100]) and not self._is_given(value):
                yield Sign("failed", value, key)
        elif key in words.STATUS and value is False:
            if is_bare and not self._given_flags:
                yield Sign("failed", value, key)
        elif (key in words.HTTP_STATUS or (key == "code" and is_bare)) and type(value) is int:
            if (value == 202 or 400 <= value < 600) and value not in self._given:
                yield Sign("unfinished" if value == 202 else "failed", value, key)
        elif key in words.SUCCESS:
            if (value is False or value == "false") and key not in self._given_flags:
                yield Sign("failed", value, key)
        elif key in words.EXIT_CODE:
            if type(value) is int and value and value not in self._given:
                yield Sign("failed", value, key)
        elif words.ERROR_FIELD.fullmatch(key):
            if _holds_an_error(value, _Visits()) and not self._is_given(value):
                yield Sign("failed", value, key)
        elif key == "queued" and value is True and is_bare:
            yield Sign("unfinished", value, key)

    def _status(self, text: str, fields: Mapping[str, Any], name: str, *, is_ack: bool) -> Says | None:
        word = _plain(text[:60])
        is_named = (word in words.CALLED_OFF or word in words.UNFINISHED) and _names_a_request(fields, name)
        failed = word in words.FAILED or bool(words.FAILED_STATUS.fullmatch(text.strip()))
        if word in words.CALLED_OFF:  # which is what an undo is for, unless it is the refund that was called off
            is_the_goal = self._is_undo and "refund" not in (name, fields.get("object"))
            failed = (is_named or (is_ack and self._is_report)) and not is_the_goal
        if not (failed or word in words.QUEUED or ((is_ack or is_named) and word in words.UNFINISHED)):
            return None
        if self._is_given(text) or (self._was_asked_for(word) and (failed or not any(map(words.JOB.match, fields)))):
            return None
        return "failed" if failed else "unfinished"

    # What the call itself explains.

    @property
    def _is_undo(self) -> bool:
        return bool(self._call._serves and self._call._serves[1] == "undo")

    @cached_property
    def _verbs(self) -> set[str]:
        """The words of the function's name."""
        if not self._call._serves:
            return set()
        contract, kind = self._call._serves
        return _words_of(contract.name if kind == "do" else getattr(contract.action(kind), "function", contract).name)

    def _was_asked_for(self, status: str) -> bool:
        """`reject_claim` has done its work when the claim is `rejected`, and so has `review(decision="reject")`."""
        verbs = words.ASKED_FOR_BY.get(status.lower())
        if not verbs:
            return False
        asked = self._verbs | {it.lower() for it in self._given if isinstance(it, str)}
        return bool(verbs & asked or ("reject" in verbs and self._given_flags & words.CONSENT))

    def _names_the_work(self, key: str) -> bool:
        """Whether a field says if the call's own work is done, as `deleted` does for `delete_user` or for an undo."""
        stem = words.PAST.get(key) or (key[:4] if key.endswith("ed") else None)
        if stem is None or key == "created":  # a get-or-create says that of a success
            return False
        if self._is_undo and key in words.UNDONE:
            return not any(verb.startswith(stem) for verb in _words_of(self._call._serves[0].name))
        return any(verb.startswith(stem) for verb in self._verbs)

    def _echoes(self, text: str, marker: int) -> bool:
        """Whether the text is an argument, or starts with one that is more than the words that look like an error."""
        text, given = text.strip(), (it.strip() for it in self._given if isinstance(it, str))
        return any(it == text or (len(it) > marker and text.startswith(it)) for it in given)

    def _is_given(self, value: Any) -> bool:
        if isinstance(value, str):
            return any(isinstance(it, str) and it.casefold() == value.casefold() for it in self._given)
        if isinstance(value, list | dict):
            return any(type(it) is type(value) and it == value for it in self._arguments.values())
        return False

    @cached_property
    def _arguments(self) -> Mapping[str, Any]:
        """What a reply may echo. An undo brings back the old state, and not what the effect was given."""
        call = self._call
        if self._is_undo:
            return {"before": call.before, "result": None if call.result is False else call.result}
        return call.args

    @cached_property
    def _given(self) -> list[Any]:
        return list(islice(_leaves(list(self._arguments.values()), 0, _Visits()), 10_000))

    @cached_property
    def _given_flags(self) -> set[str]:
        """The arguments that were set to False. One that only defaults to it, such as `force`, explains nothing."""
        defaults = self._call._serves[0].parameters.defaults if self._call._serves else {}
        chosen = {name for name, value in self._arguments.items() if value is False and defaults.get(name) is not False}
        return set(map(_plain, chosen))


@lru_cache(4096)
def _is_bookkeeping(key: str) -> bool:
    known = words.STATUS | words.HTTP_STATUS | words.SUCCESS | words.EXIT_CODE | words.ENVELOPES
    return key in known or bool(words.BOOKKEEPING.fullmatch(key) or words.ERROR_FIELD.fullmatch(key))


@lru_cache(4096)
def _can_tell(key: str) -> bool:
    """Whether `_Reader._field` has a rule for a field of this name."""
    known = words.STATUS | words.HTTP_STATUS | words.EVENT | words.SUCCESS | words.EXIT_CODE | {"code", "queued"}
    return key in known or bool(words.ERROR_FIELD.fullmatch(key))


def _is_a_wrapper(fields: Mapping[str, Any], others: list[str]) -> bool:
    """Whether all but its bookkeeping, the `others`, are records, and it has no id that would make it one itself."""
    for part in {id(fields[key]): fields[key] for key in others}.values():
        if type(part) is not dict and _fields(part) is None:
            return False
    return not any(map(words.OWN_ID.fullmatch, fields))


def _names_a_request(fields: Mapping[str, Any], name: str) -> bool:
    """A payment or a job is the request itself, however many fields it has."""
    kind = fields.get("object") or fields.get("kind")
    is_named = name in words.REQUESTS or (isinstance(kind, str) and _plain(kind.rpartition("#")[2]) in words.REQUESTS)
    return is_named or not words.REQUEST_FIELDS.isdisjoint(fields)


def _holds_an_error(value: Any, visits: _Visits) -> bool:
    if isinstance(value, str):
        return _plain(value[:60]) not in words.NO_ERROR
    if isinstance(value, Mapping):
        is_new = value.get("code") != "ok" and not visits.again(value)
        return is_new and any(_holds_an_error(part, visits) for part in value.values())
    return not isinstance(value, float) and (len(value) > 0 if isinstance(value, Sized) else bool(value))


def _leaves(value: Any, depth: int, visits: _Visits) -> Iterator[Any]:
    value = _word(value)
    if isinstance(value, str) or type(value) is int:
        yield value
    elif depth < _DEPTH and not isinstance(value, bytes) and not visits.again(value, depth):
        parts = value if isinstance(value, list | tuple | set | frozenset) else (_fields(value) or {}).values()
        for part in parts:
            yield from _leaves(part, depth + 1, visits)


def _words_of(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+", name)}


def _follow(value: Any, path: tuple[str, ...], visits: _Visits) -> Iterator[Any]:
    if visits.again(value, path):
        return
    for item in value if isinstance(value, list) else [value]:
        if not path:
            yield item
        elif path[0] in (fields := _fields(item) or {}):
            yield from _follow(fields[path[0]], path[1:], visits)
