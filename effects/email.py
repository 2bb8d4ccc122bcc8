"""Email over SMTP. It cannot be taken back or looked up, so all rests on knowing whether the final dot went out."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Unpack

from pydantic import AfterValidator, Field

from . import mail_format
from .call import Call
from .clients import Source, client_for
from .contract import DEFAULT_WAIT, Retry
from .declare import EffectOptions, SyncEffect, effect
from .durations import seconds
from .mail_batches import Batches
from .mail_format import Mailbox
from .outcomes import Failure, Partial, Unknown
from .smtp import Server, before_the_dot

__all__ = ["Sent", "Server", "sender"]


def _parsed(given: list[str] | str) -> list[Mailbox]:
    return [mail_format.parse(mailbox) for mailbox in ([given] if isinstance(given, str) else given)]


def _mailboxes(given: list[str] | str) -> list[str]:
    _parsed(given)
    return [given] if isinstance(given, str) else given


def _some(mailboxes: list[str]) -> list[str]:
    if not mailboxes:
        raise ValueError("it needs at least one address")
    return mailboxes


_Mailboxes = Annotated[list[str] | str, AfterValidator(_mailboxes)]
_Recipients = Annotated[_Mailboxes, AfterValidator(_some)]
_Subject = Annotated[str, Field(max_length=998), AfterValidator(mail_format.one_line)]
_Body = Annotated[str, AfterValidator(mail_format.encodable)]


@dataclass(frozen=True)
class Sent:
    """The server has accepted the message, which does not mean that it was delivered."""

    message_id: str
    accepted: list[str]
    refused: dict[str, str]
    """Everyone else, with the reason."""


def sender(
    server: Source[Server], *, skip_refused: bool = False, **options: Unpack[EffectOptions]
) -> SyncEffect[..., Sent]:
    """The effect `send_email(to, subject, body, cc=(), bcc=())`. `options` are those of `@effect`.

    If the server refuses one recipient nobody gets the message, unless `skip_refused`.
    """
    if options.get("idempotent"):
        raise ValueError("SMTP has no keys, and a message that is sent twice arrives twice; drop idempotent=")
    if not (callable(server) or isinstance(server, Server)):
        raise TypeError("server must be a Server, or a function from a call to one")
    retry, wait = options.get("retry") or Retry(), seconds(options.get("wait", DEFAULT_WAIT), "wait")

    def send_email(
        call: Call,
        to: _Recipients,
        subject: _Subject,
        body: _Body,
        cc: _Mailboxes = Field(default_factory=list),  # noqa: B008
        bcc: _Mailboxes = Field(default_factory=list),  # noqa: B008
    ) -> Sent | Partial[Sent]:
        """Send a plain-text email."""
        earlier = call.result if isinstance(call.result, Sent) else None  # a person is retrying a partial result
        try:
            with before_the_dot():
                account: Server = client_for(call, server)
                origin = mail_format.parse(account.sender)
                people = {"From": [origin], "To": _parsed(to), "Cc": _parsed(cc)}
                everyone = mail_format.distinct([*people["To"], *people["Cc"], *_parsed(bcc)])
        except Failure:
            if earlier:
                return Partial(earlier)
            raise
        message_id = f"<{call.key}@{origin.address.partition('@')[2]}>"

        @functools.cache
        def compose(utf8: bool) -> bytes:
            shown = {name: [it for it in group if utf8 or it.address.isascii()] for name, group in people.items()}
            return mail_format.compose(message_id, shown, subject, body)

        batches = Batches(account, origin.address, compose, everyone, skip_refused, retry, wait)
        batches.accepted.update(earlier.accepted if earlier else ())
        batches.send()
        return _outcome(message_id, batches)

    terms: EffectOptions = {"open_world": True, **options}
    return effect(send_email, **terms)


def _outcome(message_id: str, batches: Batches) -> Sent | Partial[Sent]:
    accepted = [address for address in batches.recipients if address in batches.accepted]
    left_out = batches.refused | batches.unsent
    if batches.in_doubt:
        why = next(iter(batches.in_doubt.values()))
        if not (accepted or batches.unsent):
            raise Unknown(f"{why}. Look in the server's log for {message_id}")
        raise Unknown(
            f"{why}. It went in batches. Accepted: {_listed(accepted)}. In doubt: {_listed(batches.in_doubt)}. Not"
            f" sent: {_listed(left_out)}. Look in the server's log for {message_id}, and resolve it as done or partial,"
            " since a retry now would send some a second copy"
        )
    sent = Sent(message_id, accepted, left_out)
    return Partial(sent) if batches.unsent or (batches.refused and not batches.skip_refused) else sent


def _listed(addresses: Collection[str]) -> str:
    if len(addresses) <= 2:
        return " and ".join(addresses) or "none"
    first, *_, last = addresses
    return f"{len(addresses)}, from {first} to {last}"
