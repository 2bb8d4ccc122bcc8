"""What the reply from a status URL says of a write that was accepted, and the handle by which that is asked."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from .. import reply_words as words
from ..call import Call
from ..outcomes import Pending
from ..retry_after import retry_after
from .attempt import is_an_undo
from .response import json_of, link_in

UNFINISHED = words.UNFINISHED | {"waiting", "scheduled"}


def accepted(response: httpx.Response, call: Call) -> Pending:
    """For the reply to the write. `is_new`: the URL is of something that the write made, not of what it changes."""
    if not (url := link_in(response, "Operation-Location", "Location", "Content-Location")):
        return Pending()
    request, path = response.request, httpx.URL(url).path.rstrip("/")
    is_new = request.method == "POST" and not is_an_undo(call) and not f"{request.url.path}/".startswith(f"{path}/")
    return pending(response, {"url": url, "is_new": is_new})


def pending(response: httpx.Response, handle: Mapping[str, Any]) -> Pending:
    wait = retry_after(response.headers)
    return Pending({**handle, "not_before": time.time() + wait if wait else 0.0})


def status_of(response: httpx.Response, handle: Mapping[str, Any]) -> str:
    """A booking that was `confirmed` before the write still is, so that word counts only for a new one."""
    fields = data if isinstance(data := json_of(response), dict) else {}
    status = _plain(fields.get("status", fields.get("state")))
    done = words.DONE | {"confirmed"} if handle.get("is_new") else words.DONE
    # An envelope says `success` of the request for the status. What it wraps can hold the job back, but not refute it.
    if status == "success" and (open_ := [it for it in _statuses_in(fields) if it not in done]):
        return "pending" if UNFINISHED.issuperset(open_) else ""
    return "done" if status in done else status


def _statuses_in(data: Any) -> Iterator[str]:
    for name, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from _statuses_in(value)
        elif isinstance(value, str) and _plain(name) in (*words.STATUS, "phase"):
            yield _plain(value)
        elif value is False and _plain(name).removeprefix("is") in (*words.DONE, "finished", "ready"):
            yield "pending"


def _plain(word: object) -> str:
    return re.sub(r"[ _-]", "", str(word)).lower()
