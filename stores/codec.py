"""A row of events as text: JSON, or that JSON encrypted by the application's codec."""

from __future__ import annotations

import base64
import json
from typing import Any, Protocol, TypeAlias

from .errors import StoreError, Unreadable

Event: TypeAlias = Any  # a dict, whose keys mean nothing here

ENCRYPTED = "encrypted:"

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class Codec(Protocol):
    """`cryptography`'s `Fernet` and `MultiFernet` fit as they are."""

    def encrypt(self, data: bytes, /) -> bytes: ...

    def decrypt(self, data: bytes, /) -> bytes: ...


class Rows:
    """Packs and unpacks rows. A codec's own errors are named and not quoted, since they may hold a key or a payload."""

    def __init__(self, codec: Codec | None = None) -> None:
        methods = (getattr(codec, name, None) for name in ("encrypt", "decrypt"))
        if codec is not None and (isinstance(codec, type) or not all(map(callable, methods))):
            raise TypeError(
                "codec must be an object with encrypt(bytes) and decrypt(bytes), such as Fernet(key),"
                f" not a {type(codec).__name__}"
            )
        self.codec = codec
        self._proven = False

    def pack(self, events: list[Event]) -> str:
        if self.codec is None:
            return dumps(events)
        plain = dumps(events).encode()
        try:
            sealed = self.codec.encrypt(plain)
            row = ENCRYPTED + base64.b64encode(sealed).decode()
            self._proven = self._proven or self.codec.decrypt(sealed) == plain
        except Exception as error:
            raise StoreError(f"the codec failed with {type(error).__name__}, so nothing was journaled") from None
        if not self._proven:
            raise StoreError("the codec does not decrypt what it encrypts, so nothing was journaled")
        return row

    def unpack(self, row: str) -> list[Event]:
        if not row.startswith(ENCRYPTED):
            return list(json.loads(row))
        if self.codec is None:
            raise Unreadable(
                "its history is encrypted, and there is no codec here. Pass Coordinator(codec=), or give a command"
                " --app module:coordinator"
            )
        try:
            return list(json.loads(self.codec.decrypt(base64.b64decode(row.removeprefix(ENCRYPTED)))))
        except Exception as error:
            raise Unreadable(
                f"its history is encrypted, and this codec cannot open it ({type(error).__name__}). Give the codec"
                " the key that it was written with"
            ) from None


class Borrowed(Rows):
    """With the codec of another journal. It encrypts only once it has opened a row of this one, since a row that the
    journal's own workers cannot open would strand its saga."""

    _fits = False

    def pack(self, events: list[Event]) -> str:
        return super().pack(events) if self._fits else dumps(events)

    def unpack(self, row: str) -> list[Event]:
        events = super().unpack(row)
        self._fits = self._fits or row.startswith(ENCRYPTED)
        return events
