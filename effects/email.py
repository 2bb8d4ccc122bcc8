"""Email over SMTP. It cannot be taken back or looked up, so all rests on knowing whether the final dot went out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Unpack

from pydantic import AfterValidator, BeforeValidator, Field

from . import mail_format, names
from .call import Call
from .clients import Source, client_for
from .contract import DEFAULT_WAIT, Retry
from .declare import EffectOptions, SyncEffect, effect
from .durations import seconds
from .mail_batches import Batches
from .mail_format import Mailbox
from .outcomes import Denied, Partial, Rejected, Unknown
from .smtp import Server, before_the_dot

__all__ = ["Sent", "Server", "sender"]

_MAX_LIST = 600  # characters. A reason has two lists, and is cut at 2000.


def _parsed(given: list[str] | str) -> list[Mailbox]:
    return [mail_format.parse(mailbox) for mailbox in ([given] if isinstance(given, str) else given)]


def _or_empty(given: object) -> object:
    return [] if given is None else given


def _mailboxes(given: list[str] | str) -> list[str]:
    _parsed(given)
    return [given] if isinstance(given, str) else given


def _require_a_recipient(to: object, cc: object, bcc: object) -> list[str]:
    if to == cc == bcc == []:
        raise ValueError("it needs at least one address, in to, cc or bcc")
    return []


_Mailboxes = Annotated[list[str] | str, BeforeValidator(_or_empty), AfterValidator(_mailboxes)]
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
        to: _Mailboxes,
        subject: _Subject,
        body: _Body,
        cc: _Mailboxes = Field(default_factory=list),  # noqa: B008
        bcc: _Mailboxes = Field(default_factory=list),  # noqa: B008
    ) -> Sent | Partial[Sent]:
        """Send a plain-text email."""
        with before_the_dot():
            account: Server = client_for(call, server)
            origin = mail_format.parse(account.sender)
            people = {"From": [origin], "To": _parsed(to), "Cc": _parsed(cc)}
            everyone = mail_format.distinct([*people["To"], *people["Cc"], *_parsed(bcc)])
        if not everyone:  # they came from a ref
            raise Rejected("it has no recipient")
        message_id = f"<{call.key}@{origin.address.partition('@')[2]}>"

        @functools.cache
        def compose(utf8: bool) -> bytes:
            shown = {name: [it for it in group if utf8 or it.address.isascii()] for name, group in people.items()}
            return mail_format.compose(message_id, shown, subject, body)

        batches = Batches(account, origin.address, compose, list(everyone.values()), skip_refused, retry, wait)
        if call.result is not None:  # a person is retrying a partial result
            batches.accepted.update(_already_sent(call.result, everyone))
        batches.send()
        return _outcome(message_id, batches)

    terms: EffectOptions = {"open_world": True, **options}
    declared = effect(send_email, **terms)
    # It names no resource. Naming is the one step of a call that sees several arguments and can refuse them.
    declared._contract.reads += (names.Name(_require_a_recipient),)
    return declared


def _already_sent(partial: object, everyone: Mapping[str, str]) -> list[str]:
    """A person may have typed it. Passing over what cannot be understood would send someone a second copy."""
    try:
        if not isinstance(partial, Sent):
            raise ValueError("it cannot be read as a Sent")
        accepted = _parsed(partial.accepted)
        if strangers := [mailbox.address for mailbox in accepted if mailbox.identity not in everyone]:
            raise ValueError(f"{strangers[0]} is not a recipient (case counts before the @)")
    except ValueError as error:
        raise Denied(
            f"the retry sent nothing, as the partial result does not say who has the message: {error}. Resolve it"
            " again as Partial(Sent(message_id, accepted=[...], refused={})), and then retry"
        ) from None
    return [everyone[mailbox.identity] for mailbox in accepted]


def _outcome(message_id: str, batches: Batches) -> Sent | Partial[Sent]:
    accepted = [address for address in batches.recipients if address in batches.accepted]
    left_out = batches.refused | batches.unsent
    if batches.in_doubt:
        why = next(iter(batches.in_doubt.values()))
        if len(batches.in_doubt) == len(batches.recipients):
            raise Unknown(f"{why}. Look in the server's log for {message_id}")
        raise Unknown(
            f"{why}. In doubt: {_listed(batches.in_doubt, batches.recipients)}. Not sent:"
            f" {_listed(left_out, batches.recipients)}. Accepted: the other {len(accepted)}. Look in the server's"
            f" log for {message_id}, and resolve it as done or partial, since a retry now could send a second copy"
        )
    sent = Sent(message_id, accepted, left_out)
    return Partial(sent) if batches.unsent or (batches.refused and not batches.skip_refused) else sent


def _listed(some: Collection[str], everyone: list[str]) -> str:
    """By name, or if that is too long, as unbroken runs of `everyone`."""
    runs = [list(run) for is_listed, run in itertools.groupby(everyone, some.__contains__) if is_listed]
    whole = ", ".join(itertools.chain(*runs))
    if len(whole) <= _MAX_LIST:
        return whole or "none"
    spans = ", ".join(f"{run[0]} through {run[-1]}" if run[1:] else run[0] for run in runs)
    if len(spans) > _MAX_LIST:
        spans = spans[:_MAX_LIST].rpartition(", ")[0] + " and more"
    return f"{len(some)}, in the order of to, cc and bcc: {spans}"
