"""Email addresses and messages, in the form in which they go to a server."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from email import base64mime
from email.header import Header
from email.utils import formatdate, quote
from typing import NamedTuple

import idna

_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~\x80-\U0010ffff-]+"
_USER = re.compile(rf"{_ATOM}(\.{_ATOM})*")
_DOMAIN = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
_NAMED = re.compile(r'(?:"(?P<quoted>[^"]*)"|(?P<name>[^<>"]*?)) *<(?P<address>[^<>]*)>')
_MAX_TYPED = 400
_MAX_ADDRESS = 254  # bytes
_MAX_NAME_LINE = 700  # with an address after it, a line stays within SMTP's 998 bytes


class Mailbox(NamedTuple):
    name: str
    address: str  # its domain is ASCII

    @property
    def identity(self) -> str:
        """Case makes no difference in a domain, but may before the @."""
        user, _, domain = self.address.partition("@")
        return f"{user}@{domain.lower()}"


def encodable(text: str) -> str:
    text.encode()
    return text


def one_line(text: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("it goes in a header, so it must be one line, with no control characters")
    return encodable(text)


def ascii_domain(domain: str) -> str:
    """By IDNA 2008. Python's codec, which sockets and TLS also use, would turn straße.example into strasse.example."""
    if domain.isascii():
        return domain
    try:
        return idna.encode(domain, uts46=True).decode()
    except idna.IDNAError as error:
        raise ValueError(f"{domain!r:.80} is not a valid international domain ({error})") from None


def parse(mailbox: str) -> Mailbox:
    text = one_line(mailbox).strip()
    if len(text) <= _MAX_TYPED and "=?" not in text:
        named = _NAMED.fullmatch(text)
        user, _, domain = (named["address"].strip() if named else text).partition("@")
        user = unicodedata.normalize("NFC", user)
        # A name with an @ could be a second address, unless it only repeats this one.
        name = (named["name"] or "") if named else ""
        is_one = "@" not in name or name.lower() == f"{user}@{domain}".lower()
        is_legible = all(c.isascii() or unicodedata.category(c)[0] in "LMN" for c in user)
        if is_one and is_legible and _USER.fullmatch(user) and "@" not in domain:
            domain = ascii_domain(domain)
            if _DOMAIN.fullmatch(domain) and len(f"{user}@{domain}".encode()) <= _MAX_ADDRESS:
                return Mailbox((named["quoted"] or name) if named else "", f"{user}@{domain}")
    raise ValueError(
        f"{mailbox!r:.80} is not one address, such as ann@example.com or Ann <ann@example.com>. Give several as a list"
    )


def distinct(mailboxes: Iterable[Mailbox]) -> dict[str, str]:
    """Each address as it was first given, by its identity."""
    found: dict[str, str] = {}
    for mailbox in mailboxes:
        found.setdefault(mailbox.identity, mailbox.address)
    return found


def compose(message_id: str, people: Mapping[str, list[Mailbox]], subject: str, body: str) -> bytes:
    """It is ASCII, unless an address is not. The body is in base64, so no line starts with a dot."""
    headers = {name: ",\r\n ".join(map(_in_header, mailboxes)) for name, mailboxes in people.items() if mailboxes}
    headers.setdefault("To", "undisclosed-recipients:;")
    # Text that looks like an encoded word is encoded itself, or a reader would decode it.
    plain = subject.isascii() and "=?" not in subject and len(subject) < 69
    headers |= {
        "Subject": subject if plain else Header(subject, "utf-8", 76, "Subject").encode(linesep="\r\n"),
        "Date": formatdate(usegmt=True),
        "Message-ID": message_id,
        "MIME-Version": "1.0",
        "Content-Type": 'text/plain; charset="utf-8"',
        "Content-Transfer-Encoding": "base64",
    }
    text = base64mime.body_encode(re.sub(r"\r\n?|\n", "\r\n", body).encode(), eol="\r\n")
    return "\r\n".join([*(f"{name}: {value}" for name, value in headers.items()), "", text]).encode()


def _in_header(mailbox: Mailbox) -> str:
    name, address = mailbox
    if not name.isascii():
        name = Header(name, "utf-8", _MAX_NAME_LINE).encode(linesep="\r\n")
    elif re.search(r"[^\w ]", name):
        name = f'"{quote(name)}"'
    return f"{name} <{address}>" if name else address
