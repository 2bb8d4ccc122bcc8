"""A request's body has the same bytes on every attempt, since a service may compare those that share a key."""

from __future__ import annotations

import hashlib
import io
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import httpx

from ..call import Call
from ..outcomes import Denied, describe

_CHUNK = 1 << 16
_IN_MEMORY = 1 << 23


class Bodies(ExitStack):
    """Builds one attempt's request, and holds the temporary files that it needs.

    What can be read only once is read to its end before anything is sent. So if a later attempt is given the same
    stream, it finds nothing there, and never a remainder that could pass for the whole.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._is_first = call.attempt <= 1

    async def without_async_content(self, options: dict[str, Any]) -> dict[str, Any]:
        content = options.get("content")
        if not isinstance(content, AsyncIterable) or isinstance(content, Iterable):
            return options
        copy = self._temporary_file()
        try:
            async for chunk in content:
                copy.write(chunk)
        except Exception as error:
            raise _unreadable(error) from error
        return options | {"content": self._filled(copy)}

    def request(self, build: Callable[..., httpx.Request], options: dict[str, Any]) -> httpx.Request:
        options = dict(options)
        if not isinstance(options.get("data"), Mapping | None):  # httpx takes it for content
            options["content"] = options.pop("data")
        content = options.get("content")
        if content is None and options.get("files"):
            return self._multipart(build, options)
        request = build(**options)
        if isinstance(content, bytes | str | None):
            return request
        body = _FileBody(self._seekable(content))
        request.headers.pop("Transfer-Encoding", None)
        request.headers["Content-Length"] = str(body.length)
        request.stream = body
        return request

    def _multipart(self, build: Callable[..., httpx.Request], options: dict[str, Any]) -> httpx.Request:
        """httpx rewinds each file, but draws its boundary at random. A digest of the parts cannot occur in one."""
        files, headers = options["files"], httpx.Headers(options.get("headers"))
        pairs = files.items() if isinstance(files, Mapping) else files
        parts = [(name, self._part(value)) for name, value in pairs]
        kind = headers.get("Content-Type", "multipart/form-data")
        if "boundary=" not in kind and kind.startswith("multipart/form-data"):
            headers["Content-Type"], digest = f"{kind}; boundary=0", hashlib.sha256()
            for chunk in build(**options | {"files": parts, "headers": headers}).stream:  # type: ignore[union-attr]
                digest.update(chunk)
            headers["Content-Type"] = f"{kind}; boundary={digest.hexdigest()[:32]}"
        return build(**options | {"files": parts, "headers": headers})

    def _part(self, value: Any) -> Any:
        source = value[1] if isinstance(value, tuple) else value
        if isinstance(source, bytes | str | io.TextIOBase) or (file := self._seekable(source)) is source:
            return value
        if isinstance(value, tuple):
            return (value[0], file, *value[2:])
        return str(getattr(source, "name", "upload")).rpartition("/")[2], file

    def _seekable(self, source: Any) -> IO[bytes]:
        try:
            if hasattr(source, "seekable") and source.seekable() and source.read(0) == b"":
                return source  # type: ignore[no-any-return]
            copy = self._temporary_file()
            for chunk in _chunks(source):
                copy.write(chunk)
        except Exception as error:
            raise _unreadable(error) from error
        return self._filled(copy)

    def _temporary_file(self) -> IO[bytes]:
        return self.enter_context(SpooledTemporaryFile(_IN_MEMORY))

    def _filled(self, copy: IO[bytes]) -> IO[bytes]:
        if not (copy.tell() or self._is_first):
            raise Denied(
                "its body is a stream that an earlier attempt has used up. Open the stream inside the effect, or pass"
                " bytes or a file"
            )
        copy.seek(0)
        return copy


def _chunks(source: Any) -> Iterator[bytes]:
    if not hasattr(source, "read"):
        yield from source
        return
    while chunk := source.read(_CHUNK):
        yield chunk


def _unreadable(error: Exception) -> Denied:
    return Denied(f"its body could not be read: {describe(error)}")


class _FileBody(httpx.SyncByteStream, httpx.AsyncByteStream):
    """The rest of a file. Its position is left as it was found, for the next attempt."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, file.tell()
        file.seek(0, io.SEEK_END)
        self.length = max(file.tell() - self._start, 0)
        file.seek(self._start)

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        while sent < self.length:
            self._file.seek(self._start + sent)
            chunk = self._file.read(min(_CHUNK, self.length - sent))
            self._file.seek(self._start)
            if not chunk:
                raise OSError("the file became shorter while it was being sent")
            sent += len(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
