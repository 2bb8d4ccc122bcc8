"""A server's limits and faults. Each saga is judged by the copies that the server took."""

import os
import signal
import socket
import socketserver
import threading
from collections import Counter

import pytest

from saga import Aborted, Call, Coordinator, Denied, Partial, Retry, Unsettled
from saga.effects.email import Sent, Server, sender
from tests.settling.children import Children
from tests.settling.world import recovered, until

PEOPLE = [f"p{n}@example.com" for n in range(7)]
OK = b"250 OK\r\n"


class Relay(socketserver.ThreadingTCPServer):
    """Our stand-in, since aiosmtpd sends only well-formed replies. It takes three recipients a message.

    `dots` maps a final dot's number to the bytes to answer with before hanging up, or to a function that gives them.
    It keeps the message unless they are a whole refusal.
    """

    daemon_threads = True
    too_many, counts_by_connection, messages_a_connection = "452 4.5.3 Too many recipients", False, 99
    limit_at = b"RCPT"  # or b"DATA", or b"."

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Session)
        self.port, self.batches, self.refusals, self.dots, self.dot = self.server_address[1], [], {}, {}, 0

    @property
    def copies(self):
        return Counter(address for batch in self.batches for address in batch)

    def take(self, envelope):
        self.dot += 1
        answer = self.dots.get(self.dot, OK)
        if not (isinstance(answer, bytes) and answer[:4] in (b"421 ", b"451 ", b"554 ") and answer.endswith(b"\n")):
            self.batches.append(envelope)
        return answer() if callable(answer) else answer


class Session(socketserver.StreamRequestHandler):
    def handle(self):
        relay, envelope, taken, begun = self.server, None, 0, 0
        self.wfile.write(b"220 Ready\r\n")
        for line in self.rfile:
            reply = "250 OK"
            match line[:4].upper():
                case b"MAIL" if envelope is not None:
                    reply = "503 Nested MAIL"
                case b"MAIL" if (begun := begun + 1) > relay.messages_a_connection:
                    reply = "421 Too many messages"
                case b"MAIL":
                    envelope, taken = [], taken if relay.counts_by_connection else 0
                case b"RSET":
                    envelope = None
                case b"RCPT":
                    address = line.decode().strip().removeprefix("RCPT TO:<").removesuffix(">")
                    reply = (
                        relay.too_many
                        if taken >= 3 and relay.limit_at == b"RCPT"
                        else relay.refusals.get(address, reply)
                    )
                    if reply.startswith("250"):
                        envelope.append(address)
                        taken += 1
                case b"DATA" if taken > 3 and relay.limit_at == b"DATA":
                    reply = relay.too_many
                case b"DATA":
                    self.wfile.write(b"354 Go on\r\n")
                    if b".\r\n" not in self.rfile:
                        return
                    if taken > 3:
                        return self.wfile.write(f"{relay.too_many}\r\n".encode())
                    answer, envelope = relay.take(envelope), None
                    if answer is not OK:
                        return self.wfile.write(answer)
                case b"QUIT":
                    return
            self.wfile.write(f"{reply}\r\n".encode())
            if reply.startswith("421"):
                return


@pytest.fixture
def relay():
    with Relay() as relay:
        threading.Thread(target=relay.serve_forever, args=[0.005], daemon=True).start()
        yield relay
        relay.shutdown()


def mailer(port, server_timeout=300, **options):
    server = Server("127.0.0.1", port, sender="shop@example.com", tls="none", timeout=server_timeout)
    return sender(server, **{"retry": Retry(attempts=3, backoff=0.002), "wait": 20, **options})


def run(coordinator, send, to=PEOPLE):
    try:
        with coordinator.saga("s"):
            send(to[:1], "News", "Text", bcc=to[1:])
    except (Aborted, Unsettled):
        coordinator.recover()
    return coordinator.receipt("s")


@pytest.fixture
def send_to(make, relay):
    def send_to(to=PEOPLE, **options):
        send = mailer(relay.port, **options)
        return run(make([send]), send, to)

    return send_to


@pytest.mark.parametrize("skip_refused", [False, True])
@pytest.mark.parametrize("reply", ["452 4.5.3 Too many", "452 No", "552 5.5.3 No", "552", "550 Too many recipients"])
def test_past_a_limit_the_rest_are_sent_separately(make, relay, reply, skip_refused):
    relay.too_many = reply
    with make([send := mailer(relay.port, skip_refused=skip_refused)]).saga():
        sent = send(PEOPLE, "News", "Text")
    assert relay.batches == [PEOPLE[:3], PEOPLE[3:6], PEOPLE[6:]]
    assert (sent.value.accepted, sent.value.refused) == (PEOPLE, {})


@pytest.mark.parametrize(("step", "code"), [(b"RCPT", 421), (b"DATA", 452), (b"DATA", 421), (b".", 452), (b".", 552)])
def test_a_limit_that_costs_the_whole_transaction_is_met_with_smaller_ones(relay, send_to, step, code):
    relay.limit_at, relay.too_many, relay.refusals[PEOPLE[6]] = step, f"{code} Too many recipients", "550 Gone"
    receipt = send_to(skip_refused=True, retry=Retry(attempts=1))
    assert (receipt.state, relay.copies) == ("committed", Counter(PEOPLE[:6]))


def test_a_limit_that_even_one_recipient_is_past_is_a_refusal(relay, send_to):
    relay.dots = dict.fromkeys(range(99), b"554 Too many recipients\r\n")
    assert (send_to().state, relay.batches) == ("aborted", [])


@pytest.mark.parametrize("limit", [{"counts_by_connection": True}, {"messages_a_connection": 1}])
def test_a_limit_on_the_connection_is_met_with_a_new_one(relay, send_to, limit):
    vars(relay).update(limit, too_many="552 No")
    assert (send_to(skip_refused=True, retry=Retry(attempts=1)).state, relay.copies) == ("committed", Counter(PEOPLE))


@pytest.mark.parametrize("who", [0, 1, 6])
@pytest.mark.parametrize("reply", ["550 No such user", "552 5.2.2 Mailbox full", "552 Over quota"])
def test_one_refusal_in_any_batch_stops_all_unless_it_may_be_skipped(make, relay, who, reply):
    relay.refusals[PEOPLE[who]] = reply
    strict, lenient = mailer(relay.port), mailer(relay.port, skip_refused=True, name="lenient")
    coordinator = make([strict, lenient])
    assert (run(coordinator, strict).state, relay.batches) == ("aborted", [])
    with coordinator.saga():
        sent = lenient(PEOPLE, "News", "Text")
    assert (sent.value.refused, relay.copies) == ({PEOPLE[who]: reply}, Counter(PEOPLE[:who] + PEOPLE[who + 1 :]))


@pytest.mark.parametrize("reply", ["452 4.2.2 Mailbox full", "452 Full", "552 Too many recipients", "530 Log in"])
def test_only_a_final_word_on_the_recipient_is_skipped(relay, send_to, reply):
    relay.refusals[PEOPLE[5]] = reply
    assert (send_to(PEOPLE[4:], skip_refused=True).state, relay.batches) == ("aborted", [])


@pytest.mark.parametrize("dot", [1, 2])
@pytest.mark.parametrize("answer", [b"451 Later\r\n", b"421 Closing\r\n", b"250 Bye\r\n", b"250-Two\r\n250 lines\r\n"])
def test_a_passing_fault_or_a_hang_up_after_an_answer_costs_nobody_their_one_copy(relay, send_to, dot, answer):
    relay.dots[dot] = answer
    assert (send_to().state, relay.copies) == ("committed", Counter(PEOPLE))


@pytest.mark.parametrize("answer", [b"554 Spam\r\n", b"451 Later\r\n"])
def test_a_lasting_fault_after_the_first_batch_is_partial(relay, send_to, answer):
    relay.dots = dict.fromkeys(range(2, 99), answer)
    receipt = send_to(skip_refused=True)
    (operation,) = receipt.operations
    assert (receipt.state, receipt.needs_attention, operation.state) == ("committing", True, "partial")
    assert relay.batches == [PEOPLE[:3]]


def test_a_refusal_that_comes_after_the_first_batch_is_partial(relay, send_to):
    relay.dots[1] = lambda: relay.refusals.update({PEOPLE[3]: "550 Gone"}) or OK
    assert (send_to().operations[0].state, relay.copies) == ("partial", Counter(PEOPLE[:3] + PEOPLE[4:]))


def test_given_a_partial_result_it_sends_only_to_the_rest(relay, closed_port):
    relay.dots[2] = b"554 Spam\r\n"
    first = mailer(relay.port).fn(Call("key"), PEOPLE, "News", "Text", [], [])
    assert (first.value.accepted, list(first.value.refused)) == (PEOPLE[:3], PEOPLE[3:])
    again = Call("key", attempt=2, result=first.value), PEOPLE, "News", "Text", [], []
    assert isinstance(mailer(closed_port).fn(*again), Partial)
    with pytest.raises(Denied, match="cannot be read"):
        mailer(relay.port).fn(Call("key", result={"accepted": "some"}), *again[1:])
    assert (mailer(relay.port).fn(*again), relay.copies) == (Sent("<key@example.com>", PEOPLE, {}), Counter(PEOPLE))


@pytest.mark.parametrize("dot", [1, 2, 3])
def test_a_lost_answer_leaves_one_batch_in_doubt_and_the_others_go(relay, send_to, dot):
    relay.dots[dot] = b""
    receipt = send_to()
    (operation,) = receipt.operations
    assert (operation.state, receipt.needs_attention, relay.copies) == ("unknown", True, Counter(PEOPLE))
    assert PEOPLE[3 * dot - 3] in operation.reason.partition("In doubt")[2]


def test_the_reason_names_exactly_those_in_doubt(relay, send_to):
    relay.dots[2], relay.refusals[PEOPLE[4]] = b"", "550 Gone"
    doubted = ", ".join(PEOPLE[n] for n in (3, 5, 6))
    reason = send_to(skip_refused=True).operations[0].reason
    assert f"In doubt: {doubted}. Not sent: {PEOPLE[4]}. Accepted: the other 3." in reason


def test_a_list_too_long_for_a_reason_is_given_as_unbroken_runs(relay, send_to):
    many = [f"p{n}@example.com" for n in range(90)]
    relay.dots = {1: b""} | dict.fromkeys(range(2, 99), b"554 Spam\r\n")
    relay.refusals[many[1]] = "550 Gone"
    reason = send_to(many, skip_refused=True).operations[0].reason
    assert f"Not sent: 87, in the order of to, cc and bcc: {many[1]}, {many[4]} through {many[89]}. " in reason


@pytest.mark.parametrize(
    "answer",
    [b"451", b"5500 x\r\n", b"250-OK\r\n451 No\r\n", b"550-No\r\n", b"OK\r\n", b"354 More\r\n", b"221 Bye\r\n"],
)
def test_an_answer_to_the_dot_that_is_no_clear_yes_or_no_settles_nothing(relay, send_to, answer):
    relay.dots[1] = answer
    assert (send_to(PEOPLE[:1]).operations[0].state, relay.batches) == ("unknown", [PEOPLE[:1]])


def test_a_refusal_of_a_persons_retry_says_nothing_of_the_first_copy(make, relay):
    relay.dots = {1: b"", 2: b"554 Duplicate\r\n"}
    coordinator = make([send := mailer(relay.port)])
    coordinator.retry(run(coordinator, send, PEOPLE[:1]).operations[0].key, by="me", why="try")
    until(lambda: relay.dot == 2, step=coordinator.recover)
    assert recovered(coordinator, "s", "flagged").operations[0].state == "unknown"


def send_and_die(url, port):
    def sendall(self, data, real=socket.socket.sendall, seen=[]):  # noqa: B006
        if data == b"DATA\r\n" and seen.append(data) is None and len(seen) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, data)

    socket.socket.sendall = sendall
    run(Coordinator(url, effects=[send := mailer(port)], lease=0.5, background=False), send)


def test_a_crash_between_batches_is_left_to_a_person(make, url, relay):
    with Children() as children:
        assert children.run(send_and_die, url, relay.port) == -signal.SIGKILL
    receipt = recovered(make([mailer(relay.port)]), "s", "flagged")
    assert (receipt.operations[0].state, relay.batches) == ("unknown", [PEOPLE[:3]])


def test_the_final_dot_gets_ten_minutes_whatever_the_other_replies_get(relay, send_to, monkeypatch):
    allowed = {}

    def sendall(self, data, real=socket.socket.sendall):
        if self.getpeername()[1] == relay.port:
            allowed.setdefault(data[:4], set()).add(self.gettimeout())
        real(self, data)

    monkeypatch.setattr(socket.socket, "sendall", sendall)
    assert send_to(server_timeout=20).state == "committed"
    assert (allowed[b".\r\n"], allowed[b"MAIL"]) == ({600}, {20})


def test_an_answer_that_comes_after_the_effects_timeout_still_commits(make, relay):
    answer = threading.Event()
    relay.dots[2] = lambda: answer.wait() and OK
    coordinator = make([send := mailer(relay.port, timeout=0.05, wait=0)])
    assert run(coordinator, send).operations[0].state == "unknown"
    answer.set()
    recovered(coordinator, "s", "committed")
    assert relay.copies == Counter(PEOPLE)


@pytest.mark.parametrize("answer", [b"554 Spam\r\n", b""])
def test_a_persons_retry_of_a_partial_result_sends_only_to_the_rest(make, relay, answer):
    relay.dots[2] = answer
    coordinator = make([send := mailer(relay.port, retry=Retry(attempts=1))])
    (operation,) = run(coordinator, send).operations
    if operation.state == "unknown":
        coordinator.resolve(operation.key, Partial(Sent("", list(relay.copies), {})), by="me", why="its log")
        coordinator.recover()
    coordinator.retry(operation.key, by="me", why="fixed")
    recovered(coordinator, "s", "committed")
    assert relay.copies == Counter(PEOPLE)


def test_a_retry_waits_for_a_partial_result_that_names_only_recipients(make, relay):
    relay.dots = {1: b"", 2: b"554 Spam\r\n"}
    coordinator = make([send := mailer(relay.port)])
    to = ["A <a@Example.com>", "B <b@straße.example>", "c@example.com", "d@example.com"]
    key = run(coordinator, send, to).operations[0].key

    def retried(accepted):
        coordinator.resolve(key, Partial(Sent("", accepted, {})), by="me", why="its log")
        coordinator.recover()
        coordinator.retry(key, by="me", why="fixed")
        coordinator.recover()
        return coordinator.receipt("s").operations[0]

    for accepted in ["a@example.com, c@example.com"], ["A@example.com"], ["e@example.com"]:
        operation = retried(accepted)
        assert (operation.state, operation.needs_attention, len(relay.batches)) == ("partial", True, 1)
        assert "Resolve it again" in operation.reason
    assert retried(["a@example.com", to[1], " c@EXAMPLE.com"]).state == "confirmed"
    assert relay.batches[1:] == [["d@example.com"]]


@pytest.mark.parametrize("typed", [None, {"accepted": PEOPLE[:3]}])
def test_a_partial_result_that_cannot_be_read_stops_the_retry(make, relay, typed):
    relay.dots = {1: b"", 2: b"554 Spam\r\n"}
    coordinator = make([send := mailer(relay.port)])
    key = run(coordinator, send).operations[0].key
    make([]).resolve(key, Partial(typed), by="me", why="its log")  # like the command, it has no type to check it by
    coordinator.recover()
    coordinator.retry(key, by="me", why="fixed")
    coordinator.recover()
    (operation,) = coordinator.receipt("s").operations
    assert (operation.state, relay.batches) == ("partial", [PEOPLE[:3]])
    assert "cannot be read" in operation.reason


def test_a_retry_that_is_refused_too_leaves_it_partial(make, relay):
    relay.dots[2] = relay.dots[3] = b"554 Spam\r\n"
    coordinator = make([send := mailer(relay.port, retry=Retry(attempts=1))])
    (operation,) = run(coordinator, send).operations
    coordinator.retry(operation.key, by="me", why="fixed")
    coordinator.recover()
    (again,) = coordinator.receipt("s").operations
    assert (again.state, again.needs_attention, again.result["accepted"]) == ("partial", True, list(relay.copies))
