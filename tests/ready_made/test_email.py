import asyncio
import email
import email.policy
import socket
import ssl
import threading
from contextlib import contextmanager

import pytest

from saga import Aborted, InvalidCall, Retry, Unsettled, effect
from saga.effects.email import Server, sender

PASSWORD = "c0rrect-h0rse"
QUICK = {"retry": Retry(attempts=3, backoff=0.002), "wait": 20}


class Inbox:
    """aiosmtpd's handler. `faults` holds, by command, the next replies to give. None hangs up."""

    def __init__(self):
        self.mail, self.faults, self.port = [], {"RCPT": [], "DATA": []}, None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.faults["RCPT"]:
            return self.faults["RCPT"].pop(0) or server.transport.abort() or "250 OK"
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        reply = self.faults["DATA"].pop(0) if self.faults["DATA"] else "250 OK"
        if reply in ("250 OK", None):
            self.envelope = envelope
            self.mail.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.SMTP)))
        return reply or server.transport.abort() or "250 OK"


@contextmanager
def smtp_server(implicit=None, **options):
    from aiosmtpd.smtp import SMTP

    inbox, loop, listener = Inbox(), asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    inbox.port = listener.getsockname()[1]
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(inbox, hostname="test", loop=loop, **options), sock=listener, ssl=implicit)
    )
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield inbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0.001))
        loop.close()


@pytest.fixture
def inbox(enter):
    return enter(smtp_server())


def mailer(port, *, host="127.0.0.1", skip_refused=False, **settings):
    server = Server(host, port, **{"sender": "Shop <shop@example.com>", "tls": "none", **settings})
    return sender(server, skip_refused=skip_refused, **QUICK)


def commit(make, send, to="ann@example.com", subject="Hello", body="Hi", **more):
    with make([send]).saga():
        sent = send(to, subject, body, **more)
    return sent.value


def test_mail_waits_for_the_commit_and_an_abort_sends_none(make, inbox):
    send = mailer(inbox.port)
    with pytest.raises(ZeroDivisionError), make([send]).saga():
        send("ann@example.com", "No", "No")
        raise ZeroDivisionError
    with make([send]).saga() as s:
        staged = s.invoke("send_email", '{"to": "ann@example.com", "subject": "Yes", "body": "Yes"}')
        assert (staged.state, staged.operation.open_world, inbox.mail) == ("staged", True, [])
    ((_, message),) = inbox.mail
    assert (message["Subject"], message["Message-ID"]) == ("Yes", staged.operation.value.message_id)


@pytest.mark.parametrize("subject", ["Grüße " * 30 + "!", "=?utf-8?q?a=0D=0ABcc:_eve@example.com?=", "x" * 998, ""])
def test_text_arrives_as_it_was_written(make, inbox, subject):
    body = "one\n.\nMAIL FROM:<x@example.com>\n..two\n" + "é" * 2000
    to = ['"Lee, Zoë" <zoe@bücher.example>', " ann@example.com "]
    commit(make, mailer(inbox.port), to, subject, body, cc="ann@example.com", bcc=["boss@example.com"])
    ((recipients, message),) = inbox.mail
    assert recipients == ["zoe@xn--bcher-kva.example", "ann@example.com", "boss@example.com"]
    assert (message["Subject"], message.get_content()) == (subject, body.replace("\n", "\r\n"))
    assert [it.display_name for it in message["To"].addresses] == ["Lee, Zoë", ""]
    assert "Bcc" not in message and "boss" not in str(message.items())


def test_an_international_domain_is_its_own_a_label_everywhere(make, inbox, monkeypatch):
    spellings = {
        "xn--strae-oqa.example": ["straße.example", "STRA\u1e9eE.Example", "xn--strae-oqa.example"],
        "xn--nxasmm1c.example": ["βόλος.example"],
        "xn--bcher-kva.example": ["BÜCHER.example", "bu\u0308cher\u3002example"],
        "xn--h2brj9c.example": ["भारत.example"],
        "xn--mgba3gch31f060k.example": ["\u0646\u0627\u0645\u0647\u200c\u0627\u06cc.example"],
        "r3--my_host.example": ["r3--my_host.example", "R3--MY_HOST.example"],
    }
    asked, real = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: asked.append(host) or real("127.0.0.1", *rest))
    send = mailer(inbox.port, host="mail.faß.example", sender="Shop <shop@faß.example>")
    sent = commit(make, send, [f"Ann@{domain}" for typed in spellings.values() for domain in typed])
    ((recipients, message),) = inbox.mail
    assert recipients == sent.accepted == [f"Ann@{domain}" for domain in spellings]
    assert {it.domain.lower() for it in message["To"].addresses} == set(spellings)
    assert inbox.envelope.mail_from == message["From"].addresses[0].addr_spec == "shop@xn--fa-hia.example"
    assert (message["Message-ID"].partition("@")[2], asked) == ("xn--fa-hia.example>", ["mail.xn--fa-hia.example"])


def test_an_address_that_could_reach_someone_else_is_refused_at_the_call(make, inbox):
    send = mailer(inbox.port)
    with make([send]).saga():
        for address in (
            "a@pay\u200dpal.example",
            "a@b\uff20c.example",
            "a\u200b@b.example",
            "a@" + "ü" * 60 + ".example",
        ):
            with pytest.raises(InvalidCall, match=r"international domain|not one address"):
                send(address, "Hi", "Hi")
    with pytest.raises(ValueError, match="international domain"):
        mailer(inbox.port, host="pay\u200dpal.example")


def test_more_than_ascii_before_the_at_goes_only_to_a_server_that_offers_it(make, enter, inbox):
    both, modern = ["zoe\u0308@bücher.example", "ann@example.com"], enter(smtp_server(enable_SMTPUTF8=True))
    commit(make, mailer(modern.port), both)
    assert modern.envelope.smtp_utf8 and modern.envelope.rcpt_tos == ["zoë@xn--bcher-kva.example", both[1]]
    assert "To: zoë@xn--bcher-kva.example,".encode() in modern.envelope.content
    for send, to in (mailer(inbox.port), both), (mailer(inbox.port, sender=both[0]), both[1]):
        with pytest.raises(Aborted, match="SMTPUTF8"):
            commit(make, send, to)
    sent = commit(make, mailer(inbox.port, skip_refused=True), both)
    assert (list(sent.refused), [to for to, _ in inbox.mail]) == (["zoë@xn--bcher-kva.example"], [both[1:]])
    assert inbox.envelope.content.isascii()


def test_long_names_and_an_empty_body_fit_the_servers_lines(make, inbox):
    commit(make, mailer(inbox.port), ["語" * 370 + " <a@example.com>", r"A\B (C) <b@example.com>"], body="")
    ((_, message),) = inbox.mail
    assert [it.display_name.replace(" ", "") for it in message["To"].addresses] == ["語" * 370, r"A\B(C)"]
    assert message.get_content() == ""


def test_a_server_is_told_the_size_before_it_gets_the_message(make, enter):
    with pytest.raises(Aborted, match=r"refused the sender .*552"):
        commit(make, mailer(enter(smtp_server(data_size_limit=1000)).port), body="x" * 1000)


def test_an_address_as_its_own_name_and_a_message_for_bcc_alone(make, inbox):
    commit(make, mailer(inbox.port), "Ann@example.com <ann@example.com>", cc=None)
    commit(make, mailer(inbox.port), [], bcc="bob@example.com")
    assert [(list(to), message["To"]) for to, message in inbox.mail] == [
        (["ann@example.com"], '"Ann@example.com" <ann@example.com>'),
        (["bob@example.com"], "undisclosed-recipients:;"),
    ]


def test_recipients_may_come_from_an_operation_that_has_yet_to_run(make, inbox):
    send, look_up = mailer(inbox.port), effect(lambda: ["ann@example.com"], name="look_up")
    with make([send, look_up]).saga():
        send([], "Hi", "Hi", bcc=look_up())
    assert [list(to) for to, _ in inbox.mail] == [["ann@example.com"]]


def test_header_injection_is_refused_at_the_call(make, inbox):
    send = mailer(inbox.port)
    bad = [{"subject": f"Hi{end}Bcc: eve@example.com"} for end in ("\r\n", "\n", "\r", "\u2028", "\0")]
    addresses = "a@example.com\r\nRCPT TO:<e@example.com>", "a@example.com, e@example.com", "a@example.com>", "ann", ""
    bad += [{field: address} for field in ("to", "cc", "bcc") for address in addresses]
    with make([send]).saga():
        for change in [*bad, {"to": []}, {"to": "a@example.com <e@example.com>"}, {"body": "\ud800"}]:
            with pytest.raises(InvalidCall, match=next(iter(change))):
                send(**{"to": "ann@example.com", "subject": "Hi", "body": "Hi", **change})
    assert inbox.mail == []


def test_a_connection_lost_after_the_final_dot_is_never_sent_again(make, inbox):
    inbox.faults["DATA"] = [None]
    send = mailer(inbox.port)
    with pytest.raises(Unsettled) as caught:
        commit(make, send)
    make([send]).recover()
    (operation,) = caught.value.receipt.operations
    assert (operation.state, caught.value.receipt.needs_attention, len(inbox.mail)) == ("unknown", True, 1)
    assert "final dot" in operation.reason


@pytest.mark.parametrize(("command", "reply"), [("RCPT", None), ("RCPT", "450 Greylisted"), ("DATA", "451 Later")])
def test_what_certainly_was_not_accepted_is_sent_again(make, inbox, command, reply):
    inbox.faults[command] = [reply]
    commit(make, mailer(inbox.port))
    assert (len(inbox.mail), inbox.faults[command]) == (1, [])


def test_a_refused_message_or_a_server_that_is_down_aborts(make, inbox, closed_port):
    inbox.faults["DATA"] = ["554 Spam"]
    for port, reason in (inbox.port, "554 Spam"), (closed_port, "refused"):
        with pytest.raises(Aborted, match=reason):
            commit(make, mailer(port))
    assert inbox.mail == []


def test_one_refused_recipient_stops_all_unless_it_may_be_skipped(make, inbox):
    both = ["ann@example.com", "nobody@example.com"]
    for to, skip in (both, False), (both[1:], True):
        with pytest.raises(Aborted, match=r"nobody@example\.com \(550"):
            commit(make, mailer(inbox.port, skip_refused=skip), to)
    assert inbox.mail == []
    sent = commit(make, mailer(inbox.port, skip_refused=True), both)
    assert (sent.accepted, sent.refused) == (both[:1], {both[1]: "550 No such user"})
    assert [recipients for recipients, _ in inbox.mail] == [both[:1]]


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize("tls", ["starttls", "implicit"])
def test_tls_is_verified_and_the_password_stays_out_of_the_journal(make, enter, journal, tls):
    import trustme
    from aiosmtpd.smtp import AuthResult

    authority, theirs, ours = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    options = {"implicit": theirs, "auth_require_tls": False} if tls == "implicit" else {"tls_context": theirs}

    def authenticator(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password == PASSWORD.encode(), handled=False)

    inbox = enter(smtp_server(authenticator=authenticator, **options))
    good = {"tls": tls, "user": "shop", "password": PASSWORD, "context": ours}
    for change, reason in ({"context": None}, "certificate"), ({"password": PASSWORD + "!"}, "refused the login"):
        with pytest.raises(Aborted, match=reason):
            commit(make, mailer(inbox.port, **good | change))
    commit(make, mailer(inbox.port, **good))
    assert len(inbox.mail) == 1
    assert PASSWORD.encode() not in journal()


def test_a_server_that_could_only_time_out_is_refused_when_it_is_made():
    for address, words in [(("127.0.0.1:587",), "no port"), (("127.0.0.1", 465), 'tls="implicit"')]:
        with pytest.raises(ValueError, match=words):
            Server(*address, sender="shop@example.com")


def test_it_never_falls_back_to_the_clear(make, inbox):
    with pytest.raises(Aborted, match="STARTTLS"):
        commit(make, mailer(inbox.port, tls="starttls"))
    with pytest.raises(ValueError, match="in the clear"):
        mailer(inbox.port, user="shop", password=PASSWORD)
    server = Server("127.0.0.1", inbox.port, sender="a@example.com", user="shop", password=PASSWORD)
    with pytest.raises(ValueError, match="arrives twice"):
        sender(server, idempotent=True)
    assert PASSWORD not in repr(server) and inbox.mail == []
