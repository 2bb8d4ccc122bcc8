"""A 2xx confirms a write only if it is the service's word on that write."""

import httpx
import pytest

from saga import Call, Pending, Unresolved, effect
from saga.effects.http import classify
from saga.effects.outcomes import Unknown
from tests.ready_made.keyed import as_json
from tests.ready_made.services import Reply
from tests.ready_made.test_http import QUICK, attempt, ordering, own_client, scripted, service
from tests.ready_made.test_http_clients import MADE, kind_of

HTML = {"Content-Type": "text/html"}
PAGE = Reply(200, b"\n<!-- v2 -->\n<!DOCTYPE html><title>Sign in</title>", HTML)
RECORD = as_json(200, {"id": 1})


def to(status, location="/elsewhere"):
    return Reply(status, headers={"Location": location})


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize(
    ("method", "replies", "kind"),
    [
        ("POST", [to(301), RECORD], Unresolved),
        ("POST", [to(307), to(302), RECORD], Unresolved),
        ("POST", [to(303), PAGE], Unresolved),
        ("POST", [PAGE], Unresolved),
        ("POST", [to(303), to(301), RECORD], "confirmed"),
        ("POST", [to(308), RECORD], "confirmed"),
        ("DELETE", [to(301), RECORD], "confirmed"),
    ],
)
def test_classify_does_not_confirm_a_write_that_was_only_redirected(make, enter, library, method, replies, kind):
    server = enter(scripted(*replies))
    order = effect(lambda item: own_client(library).request(method, server.url), name="order", classify=classify,
                   stageable=False, **QUICK)  # fmt: skip
    assert kind_of(make, order) == kind


def test_classify_sees_that_a_redirect_dropped_the_body(enter):
    server = enter(scripted(to(301), RECORD))
    assert isinstance(classify(own_client("requests").put(server.url, json={"a": 1})), Unknown)
    assert server.requests[1].body == b""


@pytest.mark.parametrize(
    ("reply", "client", "options", "state"),
    [
        (PAGE, {}, {}, "unknown"),
        (Reply(200, b"<html><body>Maintenance</body></html>"), {}, {}, "unknown"),
        (PAGE, {"headers": {"Accept": "text/html"}}, {}, "confirmed"),
        (PAGE, {}, {"read_only": True}, "confirmed"),
        (Reply(201, PAGE.body, HTML), {}, {}, "confirmed"),
        (Reply(200, b"ok", HTML), {}, {}, "confirmed"),
        (Reply(200, b"<?xml version='1.0'?><order id='1'/>", HTML), {}, {}, "confirmed"),
    ],
)
def test_a_web_page_confirms_no_write_unless_one_was_asked_for(make, enter, reply, client, options, state):
    assert attempt(make, ordering(service(enter(scripted(reply)).url, client), **options))[0] == state


def test_a_web_page_finishes_no_undo(make, enter):
    order = ordering(api := service(enter(scripted(MADE, PAGE)).url))
    order.compensate(**QUICK)(lambda call, result: api.send(call, "DELETE", "/orders/{result.id}"))
    with pytest.raises(ZeroDivisionError), make([order]).saga() as s:
        order("tea")
        raise ZeroDivisionError
    assert (s.receipt.state, s.receipt.needs_attention) == ("aborting", True)


def polled(enter, *replies, method="POST", path="/bookings"):
    api = service(enter(scripted(to(202, "/bookings/7"), Reply(202), *replies)).url)
    handle = api.poll(Call("k", handle=api.send(Call("k"), method, path).handle)).handle
    try:
        return "pending" if isinstance(api.poll(Call("k", handle=handle)), Pending) else "done"
    except Unknown:
        return "unknown"


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ({"status": "success", "data": {"status": "waiting", "name": "booking"}}, "pending"),
        ({"status": "success", "data": {"job": {"done": False}}}, "pending"),
        ({"status": "success", "data": [{"jobStatus": "parked"}]}, "unknown"),
        ({"status": "success", "data": {"status": "completed"}}, "done"),
        ({"status": "success", "data": {"id": 7}}, "done"),
        ({"status": "succeeded", "result": {"id": 7, "status": "active"}}, "done"),
        ({"id": 7, "status": "confirmed"}, "done"),
    ],
)
def test_poll_reads_the_job_and_not_its_envelope(enter, body, outcome):
    assert polled(enter, as_json(200, body)) == outcome


@pytest.mark.parametrize(
    ("path", "reply"), [("/sso/start", PAGE), ("/users/sign_in?next=1", Reply(200, b"Who is it?"))]
)
def test_poll_does_not_take_a_sign_in_page_for_the_result(enter, path, reply):
    assert polled(enter, to(303, path), reply) == "unknown"


@pytest.mark.parametrize(("method", "path"), [("POST", "/bookings/7/cancel"), ("PATCH", "/stays/3")])
def test_a_booking_that_is_still_confirmed_does_not_show_that_it_was_changed(enter, method, path):
    assert polled(enter, as_json(200, {"status": "confirmed"}), method=method, path=path) == "unknown"


@pytest.mark.parametrize(
    ("returns", "then", "outcome", "reads"),
    [(dict, RECORD, {"id": 1}, 1), (dict | None, RECORD, None, 0), (dict, Reply(404), Unresolved, 1)],
)
def test_an_empty_201_is_filled_from_its_location_if_a_result_is_declared(make, enter, returns, then, outcome, reads):
    server = enter(scripted(to(201, "/orders/1"), then))

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> returns:
        return service(server.url).send(call, "POST", "/orders")

    state, value = attempt(make, order)
    assert (value if state == "confirmed" else type(value)) == outcome
    assert (server.count("POST"), server.count("GET /orders/1")) == (1, reads)


@pytest.mark.parametrize(
    ("kind", "body", "result"),
    [
        ("application/pdf", b"%PDF\xff\x00", b"%PDF\xff\x00"),
        ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", b"PK\xff", b"PK\xff"),
        ("", b"\xff\xfe", b"\xff\xfe"),
        ("", b"fine", "fine"),
        ("application/soap+xml", b"<a/>", "<a/>"),
        ("text/plain; charset=latin-1", b"caf\xe9", "café"),
    ],
)
def test_a_reply_that_is_not_text_keeps_its_bytes(make, enter, kind, body, result):
    server = enter(scripted(Reply(200, body, {"Content-Type": kind} if kind else {})))
    assert attempt(make, ordering(service(server.url))) == ("confirmed", result)


def test_classify_leaves_a_page_that_was_only_read(enter):
    assert classify(httpx.Response(200, content=PAGE.body, request=httpx.Request("GET", "http://127.0.0.1"))) is None
