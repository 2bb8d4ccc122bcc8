"""One connection to an SMTP server, and what its replies prove (RFC 5321)."""

from __future__ import annotations

import contextlib
import re
import smtplib
import ssl
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

from .mail_format import ascii_domain, parse
from .outcomes import Denied, Failure, NotSent, Refusal, Unknown, describe, raw

_PORTS = {"starttls": 587, "implicit": 465, "none": 25}
_FINAL_DOT_TIMEOUT = 600.0  # section 4.5.3.2.6
_BLOCK = 64 * 1024  # the timeout is for each block of a message, not for the whole
_MAX_LINE = 8192
_MAX_LINES = 100
_REPLY_LINE = re.compile(rb"(?P<code>[2-5]\d\d)(?:(?P<mark>[ -])(?P<text>.*?))?\r?\n")
_LIMIT = re.compile(r"^[45]\.5\.3\b|too many (recip|rcpt)|recipients? limit|(number of|max\w*) recip", re.IGNORECASE)
_FULL_MAILBOX = re.compile(r"[45]\.2\.2\b")
_CLOSING = (421, 521)
_ABOUT_THE_SESSION = (*_CLOSING, 503, 530)  # also: commands out of order, and no login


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
    timeout: float = 300
    """Seconds for each reply. That to the final dot gets at least 10 minutes, since without it nothing is known."""

    def __post_init__(self) -> None:
        parse(self.sender)
        if not self.host or re.search(r"[/\s]", self.host) or self.host.count(":") == 1:
            raise ValueError("host must be a name or an address, such as smtp.example.com, with no port, and not a URL")
        ascii_domain(self.host)
        if self.tls not in _PORTS:
            raise ValueError(f'tls must be "starttls", "implicit" or "none", not {self.tls!r}')
        if (str(self.port), self.tls) in (("465", "starttls"), ("587", "implicit")):
            raise ValueError('port 465 goes with tls="implicit", and 587 with tls="starttls"')
        if (self.user is None) != (self.password is None) or not f"{self.user}{self.password}".isascii():
            raise ValueError("user and password go together, and must be ASCII")
        if self.user is not None and self.tls == "none":
            raise ValueError('with tls="none" the password would travel in the clear; use "starttls" or "implicit"')


class Reply(NamedTuple):
    code: int
    text: str

    def __str__(self) -> str:
        return describe(f"{self.code} {self.text[:300]}")

    @property
    def is_yes(self) -> bool:
        return 200 <= self.code < 300 and self.code not in (220, 221)  # those open and close a connection

    @property
    def may_be_a_limit(self) -> bool:
        """Of a reply to RCPT. A bare 452 or 552 can mean either "too many recipients" or "this mailbox is full"."""
        if self.code < 400 or self.code in _ABOUT_THE_SESSION:
            return False
        return self.names_a_limit or (self.code in (452, 552) and not _FULL_MAILBOX.match(self.text))

    @property
    def refuses_the_recipient(self) -> bool:
        return self.code >= 500 and self.code not in _ABOUT_THE_SESSION and not self.names_a_limit

    @property
    def names_a_limit(self) -> bool:
        return self.code >= 400 and bool(_LIMIT.search(self.text))

    @property
    def hangs_up_at_a_limit(self) -> bool:
        return self.code in _CLOSING and self.names_a_limit

    def failure(self, what: str) -> Failure:
        """A 5xx is final for this attempt, and says nothing of an earlier one whose reply was lost."""
        return raw((Refusal if self.code >= 500 else NotSent)(f"the server refused {what}: {self}"))


@contextlib.contextmanager
def before_the_dot() -> Iterator[None]:
    """Whatever goes wrong here, the server has no message to deliver."""
    try:
        yield
    except Failure:
        raise
    except smtplib.SMTPAuthenticationError as error:  # its text may repeat what was sent
        refused = f"the server refused the login: {error.smtp_code}"
        raise (Denied if error.smtp_code >= 500 else NotSent)(refused) from error
    except Exception as error:
        lasting = isinstance(error, ssl.SSLCertVerificationError | smtplib.SMTPNotSupportedError)
        refused_for_good = isinstance(error, smtplib.SMTPResponseException) and error.smtp_code >= 500
        raise (Denied if lasting or refused_for_good else NotSent)(describe(error)) from error


class Connection:
    """Each method raises a `Failure` if nothing was handed over. Only `send` can raise `Unknown`."""

    def __init__(self, server: Server) -> None:
        self._origin, self._timeout = parse(server.sender).address, server.timeout
        self._has_envelope = False
        self.is_new = True  # no transaction has begun on it
        where = ascii_domain(server.host), server.port or _PORTS[server.tls], self._origin.partition("@")[2]
        with before_the_dot(), contextlib.ExitStack() as on_failure:
            context = None if server.tls == "none" else server.context or ssl.create_default_context()
            if server.tls == "implicit":
                self._smtp: smtplib.SMTP = smtplib.SMTP_SSL(*where, timeout=server.timeout, context=context)
            else:
                self._smtp = smtplib.SMTP(*where, timeout=server.timeout)
            on_failure.callback(self.close)
            if server.tls == "starttls":
                self._smtp.starttls(context=context)
            self._smtp.ehlo_or_helo_if_needed()
            if server.user is not None and server.password is not None:
                self._smtp.login(server.user, server.password)
            on_failure.pop_all()

    @property
    def takes_utf8(self) -> bool:
        """Whether an address may have more than ASCII before its @ (RFC 6531)."""
        return self._smtp.has_extn("smtputf8")

    def begin(self, size: int, *, utf8: bool) -> None:
        """Start a transaction, in place of any that is open."""
        if self._has_envelope and not (reply := self._ask("RSET")).is_yes:
            raise reply.failure("to start again")
        self.is_new, self._has_envelope = False, True
        words = [f"MAIL FROM:<{self._origin}>"]
        if self._smtp.has_extn("size"):  # or a server may hang up on a large message, which would be sent again
            words.append(f"SIZE={size}")
        if utf8:
            words += ["BODY=8BITMIME", "SMTPUTF8"] if self._smtp.has_extn("8bitmime") else ["SMTPUTF8"]
        if not (reply := self._ask(" ".join(words))).is_yes:
            raise reply.failure(f"the sender {self._origin}")

    def offer(self, recipient: str) -> Reply:
        return self._ask(f"RCPT TO:<{recipient}>")

    def send(self, message: bytes) -> Reply | None:
        """Hand the message over, for this transaction's recipients. Returns the refusal if they are too many."""
        if (reply := self._ask("DATA")).names_a_limit:
            return reply
        if reply.code != 354:
            raise reply.failure("the message")
        with before_the_dot():
            for start in range(0, len(message), _BLOCK):
                self._smtp.send(message[start : start + _BLOCK])
            assert self._smtp.sock
            self._smtp.sock.settimeout(self._timeout and max(self._timeout, _FINAL_DOT_TIMEOUT))
        try:
            self._smtp.send(b".\r\n")
            reply = self._reply()
        except OSError as error:
            raise Unknown(f"the server did not answer the final dot, and may deliver it: {describe(error)}") from error
        self._has_envelope = False
        with contextlib.suppress(OSError):
            self._smtp.sock.settimeout(self._timeout)
        if reply.names_a_limit:
            return reply
        if reply.code >= 400:
            raise reply.failure("the message")
        if not reply.is_yes:
            raise Unknown(f"the server's answer to the final dot means neither yes nor no: {reply}")
        return None

    def close(self) -> None:
        """The answer to QUIT changes nothing, so it is not waited for."""
        with contextlib.suppress(OSError):
            self._smtp.putcmd("QUIT")
        with contextlib.suppress(OSError):
            self._smtp.close()

    def _ask(self, command: str) -> Reply:
        with before_the_dot():
            self._smtp.send(f"{command}\r\n".encode())
            return self._reply()

    def _reply(self) -> Reply:
        """smtplib would take any line that starts with three digits for a verdict, even one that was cut short."""
        assert self._smtp.file
        lines: list[re.Match[bytes]] = []
        while not lines or lines[-1]["mark"] == b"-":
            if not (line := self._smtp.file.readline(_MAX_LINE)):
                raise ConnectionError("the connection was closed")
            parts = _REPLY_LINE.fullmatch(line)
            if not parts or (lines and parts["code"] != lines[0]["code"]) or len(lines) == _MAX_LINES:
                raise ConnectionError(f"its reply is not well formed: {line[:80]!r}")
            lines.append(parts)
        return Reply(int(lines[0]["code"]), b" ".join(it["text"] or b"" for it in lines).decode(errors="replace"))
