"""Notes each time that httpx sends a request, since a retrying transport leaves no sign of that on its last response.

httpx has no hook below a transport, so the method with which its own transports send is wrapped, for the whole process.
Every call is passed on unchanged.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from .http_earlier import is_turned_away, never_connected

_statuses: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()  # by request: 0 for a try with no reply


def was_repeated(request: Any) -> bool:
    """Whether a try before its last may have had an effect."""
    return request in _statuses and not all(map(is_turned_away, _statuses[request][:-1]))


@contextmanager
def _one_try(request: Any) -> Iterator[list[int]]:
    statuses = _statuses.setdefault(request, [])
    statuses.append(0)
    try:
        yield statuses
    except Exception as error:
        if never_connected(error):
            statuses.pop()
        raise


def _watch(library: Any) -> None:
    send, asend = library.HTTPTransport.handle_request, library.AsyncHTTPTransport.handle_async_request

    @wraps(send)
    def handle_request(self: Any, request: Any) -> Any:
        with _one_try(request) as statuses:
            response = send(self, request)
            statuses[-1] = response.status_code
            return response

    @wraps(asend)
    async def handle_async_request(self: Any, request: Any) -> Any:
        with _one_try(request) as statuses:
            response = await asend(self, request)
            statuses[-1] = response.status_code
            return response

    library.HTTPTransport.handle_request = handle_request
    library.AsyncHTTPTransport.handle_async_request = handle_async_request


for _name in "httpx", "httpx2":
    with suppress(ImportError):
        _watch(import_module(_name))
