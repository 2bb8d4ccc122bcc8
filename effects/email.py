"""Email over SMTP. It cannot be taken back or looked up, so all rests on knowing whether the final dot went out."""

from __future__ import annotations

import contextlib
import re
import smtplib
import ssl
from dataclasses import KW_ONLY, dataclass, field
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formataddr, formatdate
from typing import Annotated, Literal, Unpack

from pydantic import AfterValidator, Field

from .call import Call
from .clients import Source, client_for
from .declare import EffectOptions, SyncEffect, effect
from .outcomes import Denied, Failure, NotSent, Rejected, Unknown, describe, raw

__all__ = ["Sent", "Server", "sender"]

_PORTS = {"starttls": 587, "implicit": 465, "none": 25}
_ADDRESS = re.compile(r"(?P<user>[\w!#$%&'*+/=?^`{|}~-]+(\.[\w!#$%&'*+/=?^`{|}~-]+)*)@(?P<host>[\w-]+(\.[\w-]+)*)")
_NAMED = re.compile(r'(?:"(?P<quoted>[^"]*)"|(?P<name>[^<>@"]*?)) *<(?P<address>[^<>]*)>')


def _encodable(text: str) -> str:
    text.encode()
    return text


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("it goes in a header, so it must be one line, with no control characters")
    return _encodable(text)


def _split(mailbox: str) -> tuple[str, str]:
    """The display name and the address."""
    text = _one_line(mailbox).strip()
    named = _NAMED.fullmatch(text) if len(text) <= 400 else None
    parts = _ADDRESS.fullmatch(named["address"].strip() if named else text[:401])
    if not (parts and len(parts[0]) <= 254 and parts["user"].isascii()) or "=?" in text:
        raise ValueError(
            f"{mailbox!r:.80} is not one address, such as ann@example.com or Ann <ann@example.com>, with ASCII"
            " before the @. Give several as a list"
        )
    name = (named["quoted"] or named["name"] or "") if named else ""
    return name, f"{parts['user']}@{parts['host'].encode('idna').decode()}"


def _mailboxes(given: list[str] | str) -> list[str]:
    mailboxes = [given] if isinstance(given, str) else given
    for mailbox in mailboxes:
        _split(mailbox)
    return mailboxes


def _some(mailboxes: list[str]) -> list[str]:
    if not mailboxes:
        raise ValueError("it needs at least one address")
    return mailboxes


_Mailboxes = Annotated[list[str] | str, AfterValidator(_mailboxes)]
_Recipients = Annotated[_Mailboxes, AfterValidator(_some)]
_Subject = Annotated[str, Field(max_length=998), AfterValidator(_one_line)]
_Body = Annotated[str, AfterValidator(_encodable)]


@dataclass(frozen=True)
class Server:
    """Where mail is handed over, and as whom. With TLS, the certificate and the host's name are checked."""

    host: str
    port: int | None = None
    _: KW_ONLY
    sender: str
    tls: Literal["starttls", "implicit", "none"] = "starttls"
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    context: ssl.SSLContext | None = None
    timeout: float = 60

    def __post_init__(self) -> None:
        _split(self.sender)
        if not self.host or re.search(r"[/\s]", self.host) or self.host.count(":") == 1:
            raise ValueError("host must be a name or an address, such as smtp.example.com, with no port, and not a URL")
        if self.tls not in _PORTS:
            raise ValueError(f'tls must be "starttls", "implicit" or "none", not {self.tls!r}')
        if (str(self.port), self.tls) in (("465", "starttls"), ("587", "implicit")):
            raise ValueError('port 465 goes with tls="implicit", and 587 with tls="starttls"')
        if (self.user is None) != (self.password is None) or not f"{self.user}{self.password}".isascii():
            raise ValueError("user and password go together, and must be ASCII")
        if self.user is not None and self.tls == "none":
            raise ValueError('with tls="none" the password would travel in the clear; use "starttls" or "implicit"')


@dataclass(frozen=True)
class Sent:
    """The server has accepted the message, which does not mean that it was delivered."""

    message_id: str
    accepted: list[str]
    refused: dict[str, str]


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

    def send_email(
        call: Call,
        to: _Recipients,
        subject: _Subject,
        body: _Body,
        cc: _Mailboxes = Field(default_factory=list),  # noqa: B008
        bcc: _Mailboxes = Field(default_factory=list),  # noqa: B008
    ) -> Sent:
        """Send a plain-text email."""
        smtp = None
        try:
            try:
                account: Server = client_for(call, server)
                origin = _split(account.sender)[1]
                domain = origin.rpartition("@")[2]
                message_id = f"<{call.key}@{domain}>"
                message = _compose(message_id, account.sender, _mailboxes(to), _mailboxes(cc), subject, body)
                everyone = list(dict.fromkeys(_split(it)[1] for group in (to, cc, bcc) for it in _mailboxes(group)))
                smtp = _connect(account, domain)
                _log_in(smtp, account)
                refused = _address(smtp, origin, everyone, skip_refused)
                _expect(354, "the message", *smtp.docmd("DATA"))
                smtp.send(message)
            except Exception as error:
                raise _before_the_dot(error) from (None if isinstance(error, Failure) else error)
            _finish(smtp)
        finally:
            if smtp:
                smtp.close()
        return Sent(message_id, [address for address in everyone if address not in refused], refused)

    terms: EffectOptions = {"open_world": True, **options}
    return effect(send_email, **terms)


def _compose(message_id: str, origin: str, to: list[str], cc: list[str], subject: str, body: str) -> bytes:
    """The body is in base64, so no line of it can be a dot."""
    message = MIMEText(re.sub(r"\r\n?|\n", "\r\n", body), "plain", "utf-8")
    for name, mailboxes in ("From", [origin]), ("To", to), ("Cc", cc):
        if mailboxes:
            message[name] = ", ".join(formataddr(_split(mailbox)) for mailbox in mailboxes)
    # Text that looks like an encoded word is encoded itself, or a reader would decode it.
    plain = subject.isascii() and "=?" not in subject and len(subject) < 69
    message["Subject"] = subject if plain else Header(subject, "utf-8", header_name="Subject")  # type: ignore[assignment]
    message["Date"], message["Message-ID"] = formatdate(usegmt=True), message_id
    return message.as_bytes(policy=message.policy.clone(linesep="\r\n")).removesuffix(b"\r\n") + b"\r\n"


def _connect(server: Server, domain: str) -> smtplib.SMTP:
    port = server.port or _PORTS[server.tls]
    if server.tls == "implicit":
        context = server.context or ssl.create_default_context()
        return smtplib.SMTP_SSL(server.host, port, domain, timeout=server.timeout, context=context)
    return smtplib.SMTP(server.host, port, domain, timeout=server.timeout)


def _log_in(smtp: smtplib.SMTP, server: Server) -> None:
    if server.tls == "starttls":
        smtp.starttls(context=server.context or ssl.create_default_context())
    smtp.ehlo_or_helo_if_needed()
    if server.user is not None and server.password is not None:
        smtp.login(server.user, server.password)


def _address(smtp: smtplib.SMTP, origin: str, recipients: list[str], skip_refused: bool) -> dict[str, str]:
    """Give the envelope, and return who was refused."""
    _expect(250, f"the sender {origin}", *smtp.docmd("MAIL", f"FROM:<{origin}>"))
    refused = {}
    for address in recipients:
        code, text = smtp.docmd("RCPT", f"TO:<{address}>")
        if 500 <= code < 600:
            refused[address] = _said(code, text)
        elif code != 251:
            _expect(250, address, code, text)
    if len(refused) == len(recipients) or (refused and not skip_refused):
        listed = ", ".join(f"{address} ({why})" for address, why in refused.items())
        raise raw(Rejected(f"it was sent to nobody, as the server refused {listed}"))
    return refused


def _finish(smtp: smtplib.SMTP) -> None:
    try:
        smtp.send(b".\r\n")
        code, text = smtp.getreply()
    except OSError as error:
        raise Unknown(f"the server did not answer the final dot, and may deliver it: {describe(error)}") from error
    if code != 250 and not 400 <= code < 600:
        raise Unknown(f"the server's answer to the final dot means neither yes nor no: {_said(code, text)}")
    _expect(250, "the message", code, text)
    with contextlib.suppress(OSError):
        smtp.putcmd("QUIT")


def _expect(wanted: int, what: str, code: int, text: bytes) -> None:
    if code != wanted:
        raise raw((Rejected if 500 <= code < 600 else NotSent)(f"the server refused {what}: {_said(code, text)}"))


def _said(code: int, text: bytes) -> str:
    return describe(f"{code} {text.decode(errors='replace')[:300]}")


def _before_the_dot(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, smtplib.SMTPAuthenticationError):  # its text may repeat what was sent
        return (Denied if error.smtp_code >= 500 else NotSent)(f"the server refused the login: {error.smtp_code}")
    lasting = isinstance(error, ssl.SSLCertVerificationError | smtplib.SMTPNotSupportedError)
    return (Denied if lasting else NotSent)(describe(error))
