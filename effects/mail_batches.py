"""Handing one message over for all of its recipients, in as many transactions as the server's limit makes it.

Every recipient is offered before the first copy goes, so a refusal can still stop them all. After that copy the attempt
can no longer fail as a whole, and another would start from the top. So it carries on by itself, and keeps count.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .contract import Retry
from .outcomes import Failure, NotSent, Refusal, Unknown, describe, raw
from .smtp import Connection, Server

_NEEDS_UTF8 = "it has more than ASCII before the @, and the server does not offer SMTPUTF8"


@dataclass
class Batches:
    server: Server
    origin: str
    compose: Callable[[bool], bytes]  # given whether the server takes UTF-8 addresses
    recipients: list[str]
    skip_refused: bool
    retry: Retry
    wait: float
    # What became of each recipient. Once `send` has returned, each is in exactly one.
    accepted: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    in_doubt: dict[str, str] = field(default_factory=dict)
    unsent: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._connection: Connection | None = None
        self._message = b""
        self._most = len(self.recipients)  # to offer in a transaction, for a server that drops one with too many

    def send(self) -> None:
        """Raises a `Failure` only if nobody can have got the message."""
        pauses = self._pauses()
        try:
            while waiting := self._waiting():
                try:
                    if self._send_batch(waiting):
                        pauses = self._pauses()
                except (Failure, Unknown) as error:
                    if not self._has_begun:
                        raise
                    self._disconnect()
                    pause = next(pauses, None) if isinstance(error, NotSent | Unknown) else None
                    if pause is None:
                        self.unsent = dict.fromkeys(self._waiting(), f"not sent, as {describe(error)}")
                    elif self._waiting():
                        time.sleep(pause)
        finally:
            self._disconnect()

    @property
    def _has_begun(self) -> bool:
        return bool(self.accepted or self.in_doubt)

    def _waiting(self) -> list[str]:
        decided = {*self.accepted, *self.refused, *self.in_doubt, *self.unsent}
        return [address for address in self.recipients if address not in decided]

    def _pauses(self) -> Iterator[float]:
        """Those between the tries at one batch: by the effect's `retry`, and within its `wait` of the first failure."""
        until, pause, tries = time.monotonic() + self.wait, min(self.retry.backoff, self.retry.max_backoff), 1
        while tries != self.retry.attempts and time.monotonic() + pause < until:
            yield pause
            pause, tries = min(max(pause * 2, 0.001), self.retry.max_backoff), tries + 1

    def _send_batch(self, waiting: list[str]) -> bool:
        envelope = self._fill(waiting)
        if not self._has_begun and self._check_the_rest(envelope):
            envelope = []
            while not envelope:
                envelope = self._fill(self._waiting())
                self._require_consent()
        if not envelope:
            return False
        try:
            too_many = self._connect().send(self._message)
        except Unknown as error:
            self.in_doubt |= dict.fromkeys(envelope, describe(error))
            raise
        if too_many:
            if len(envelope) == 1:
                raise too_many.failure("the message")
            self._most = len(envelope) // 2
            self._disconnect()
            return False
        self.accepted.update(envelope)
        return True

    def _check_the_rest(self, envelope: list[str]) -> bool:
        """Offer those who did not fit in the first envelope. True if there were any, so that it is no longer open."""
        allowed, had_more = set(envelope), False
        while rest := [address for address in self._waiting() if address not in allowed]:
            allowed.update(self._fill(rest))
            had_more = True
        self._require_consent()
        return had_more

    def _require_consent(self) -> None:
        if self.refused and not (self.skip_refused and self._waiting()):
            listed = ", ".join(f"{address} ({why})" for address, why in self.refused.items())
            raise raw(Refusal(f"it was sent to nobody, as the server refused {listed}"))

    def _fill(self, candidates: list[str]) -> list[str]:
        """Open a transaction with as many as the server takes. It is empty if they need a new connection."""
        connection = self._connect()
        is_new = connection.is_new
        try:
            envelope = self._offer(connection, candidates, is_new)
        except Failure:
            if is_new:
                raise
            envelope = []  # servers also limit what one connection may do, and say so in many ways
        if not envelope:
            self._disconnect()
        return envelope

    def _offer(self, connection: Connection, candidates: list[str], is_new: bool) -> list[str]:
        """A 452 or 552 is about its recipient only if that is the first of a connection, when no limit is used up."""
        if not connection.takes_utf8:
            self.refused |= {address: _NEEDS_UTF8 for address in candidates if not address.isascii()}
            candidates = [address for address in candidates if address.isascii()]
        is_ascii = self._message.isascii() and all(map(str.isascii, candidates))
        connection.begin(len(self._message), utf8=not is_ascii)
        envelope = []
        for offered, address in enumerate(candidates[: self._most]):
            reply = connection.offer(address)
            if reply.is_yes:
                envelope.append(address)
            elif reply.hangs_up_at_a_limit and is_new and offered:
                self._most = offered
                return []
            elif reply.may_be_a_limit and (offered or not is_new):
                break
            elif reply.refuses_the_recipient:
                self.refused[address] = str(reply)
            elif reply.code == 552:  # a limit, so it stands for 452
                raise raw(NotSent(f"the server refused {address}: {reply}"))
            elif self.skip_refused and reply.code < 500:
                raise reply.failure(f"{address} for now, and skip_refused skips only a refusal for good")
            else:
                raise reply.failure(address)
        return envelope

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.server)
            if not (self.origin.isascii() or self._connection.takes_utf8):
                raise raw(Refusal(f"the sender {self.origin} cannot be used: {_NEEDS_UTF8}"))
            self._message = self.compose(self._connection.takes_utf8)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
