"""One call of a client can make many requests. The failure of a later one says nothing of a write before it."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import httpx
import httpx2
import pytest
import requests
from urllib3 import Retry

from saga import Absent, Call, Denied, NotSent, Rejected, Unresolved, effect
from saga.effects.http import Service, classify
from saga.effects.outcomes import Unknown
from tests.ready_made.keyed import as_json
from tests.ready_made.services import Reply
from tests.ready_made.test_http import NO_TLS, QUICK, attempt, ordering, own_client, scripted, service

MADE = as_json(201, {"id": 1})
PLAIN = {"trust_env": False, "verify": NO_TLS}


@pytest.fixture
def nobody(closed_port):
    return f"http://127.0.0.1:{closed_port}"


def audit(url, library=httpx):
    return lambda response, **_: library.post(f"{url}/audit", **PLAIN).raise_for_status()


class Flow(httpx.Auth):
    def __init__(self, flow):
        self.auth_flow = flow


class Twice(httpx.HTTPTransport):
    """After a lost reply or a 5xx it tries once more, at `port` if one is given."""

    def __init__(self, port=None):
        super().__init__(verify=NO_TLS)
        self.port = port

    def handle_request(self, request):
        with suppress(httpx.TransportError):
            if (response := super().handle_request(request)).status_code < 500:
                return response
            response.close()
            del response
        request.url = request.url.copy_with(port=self.port or request.url.port)
        return super().handle_request(request)


def kind_of(make, order):
    state, error = attempt(make, order)
    return state if state == "confirmed" else type(error)


def by_own_client(post):
    @effect(classify=classify, stageable=False, **QUICK)
    def order(item: str) -> None:
        post()

    return order


@pytest.fixture(params=["Service", "classify"])
def order_with(request):
    """The same write on the same client, made through a `Service` or by the tool itself."""

    def build(url, **settings):
        if request.param == "Service":
            return ordering(service(url, settings))
        client = httpx.Client(base_url=url, **PLAIN, **settings)
        return by_own_client(lambda: client.post("/orders").raise_for_status())

    return build


@pytest.mark.parametrize("sink_says", [None, 429, 404])
def test_a_response_hook_that_fails_does_not_refute_the_write(make, enter, nobody, order_with, sink_says):
    server, sink = enter(scripted(MADE)), enter(scripted(Reply(sink_says))).url if sink_says else nobody
    order = order_with(server.url, event_hooks={"response": [audit(sink)]})
    assert (kind_of(make, order), len(server.requests)) == (Unresolved, 1)


def test_a_request_hook_that_cannot_connect_has_sent_nothing(make, enter, nobody, order_with):
    server = enter(scripted(MADE))
    order = order_with(server.url, event_hooks={"request": [audit(nobody)]})
    assert (kind_of(make, order), server.requests) == (NotSent, [])


def test_a_hook_behind_a_mock_transport_or_on_an_async_client(enter, nobody):
    mocked = {"transport": httpx.MockTransport(lambda request: httpx.Response(201))}
    with pytest.raises(Unknown, match="another request"):
        service(nobody, mocked | {"event_hooks": {"response": [audit(nobody)]}}).send(Call("k"), "POST", "/orders")

    async def hook(response):
        audit(nobody)(response)

    async def main():
        async with httpx.AsyncClient(
            base_url=enter(scripted(MADE)).url, event_hooks={"response": [hook]}, **PLAIN
        ) as it:
            await Service(it).asend(Call("k"), "POST", "/orders")

    with pytest.raises(Unknown, match="another request"):
        asyncio.run(main())


@pytest.mark.parametrize(("first", "kind"), [(MADE, Unresolved), (Reply(401), NotSent)])
def test_a_token_refresh_that_cannot_connect(make, enter, nobody, order_with, first, kind):
    def flow(request):
        yield httpx.Request(request.method, request.url)
        yield httpx.Request("POST", f"{nobody}/token")

    server = enter(scripted(first))
    assert kind_of(make, order_with(server.url, auth=Flow(flow))) is kind
    assert len(server.requests) == (5 if kind is NotSent else 1)


@pytest.mark.parametrize(
    ("replies", "kind"),
    [([Reply(401), MADE], "confirmed"), ([Reply(401), Reply(422)], Rejected), ([Reply(500), Reply(422)], Unresolved)],
)
def test_an_auth_flow_that_sends_the_write_again(make, enter, order_with, replies, kind):
    def flow(request):
        yield request
        yield request

    assert kind_of(make, order_with(enter(scripted(*replies)).url, auth=Flow(flow))) == kind


def test_the_requests_for_a_token_are_not_taken_for_the_write(make, enter, nobody):
    tokens = enter(scripted(as_json(200, {"token": "t"}), Reply(400), as_json(200, {"token": "t"})))

    def flow(request):
        yield httpx.Request("POST", f"{tokens.url}/token")
        yield request
        yield httpx.Request("POST", f"{tokens.url}/token")

    assert attempt(make, ordering(service(enter(scripted(MADE)).url, {"auth": Flow(flow)}))) == ("confirmed", {"id": 1})
    assert kind_of(make, ordering(service(nobody, {"auth": Flow(flow)}))) is NotSent


@pytest.mark.parametrize("first", [None, Reply(502)])
def test_a_transport_whose_second_try_cannot_connect(make, enter, closed_port, order_with, first):
    server = enter(scripted(first))
    order = order_with(server.url, mounts={"http://": Twice(closed_port)})
    assert (kind_of(make, order), len(server.requests)) == (Unresolved, 1)


@pytest.mark.parametrize("second", [409, 422, 429, 403])
def test_a_transport_whose_second_try_is_refused(make, enter, second):
    server = enter(scripted(None, Reply(second)))
    order = ordering(service(server.url, {"transport": Twice()}))
    assert (kind_of(make, order), len(server.requests)) == (Unresolved, 2)


def test_a_transport_that_never_connects_has_sent_nothing(make, nobody):
    assert kind_of(make, ordering(service(nobody, {"transport": Twice()}))) is NotSent


def oauth(url, *, by_itself=False):
    def flow(request):
        grant = {"grant_type": "client_credentials"}
        if by_itself:
            httpx.post(f"{url}/token", data=grant, **PLAIN).raise_for_status()
        else:
            (yield httpx.Request("POST", f"{url}/token", data=grant)).raise_for_status()
        yield request

    return Flow(flow)


@pytest.mark.parametrize("by_itself", [False, True])
@pytest.mark.parametrize(("reply", "kind"), [(Reply(503), NotSent), (None, NotSent), (Reply(401), Denied)])
def test_a_write_that_got_no_token_was_not_sent(make, enter, reply, kind, by_itself):
    server, auth = enter(scripted(MADE)), oauth(enter(scripted(reply)).url, by_itself=by_itself)
    assert (kind_of(make, ordering(service(server.url, {"auth": auth}))), server.requests) == (kind, [])


def test_a_token_does_not_hide_the_refusal_of_the_write(make, enter, order_with):
    server = enter(scripted(as_json(200, {"access_token": "t"}), Reply(422)))
    assert kind_of(make, order_with(server.url, auth=oauth(server.url))) is Rejected


@pytest.mark.parametrize("first", [MADE, Reply(503), None])
def test_a_write_that_an_auth_flow_has_moved_is_not_taken_for_a_sign_in(make, enter, first):
    def flow(request):
        (yield httpx.Request("POST", f"{server.url}/signed")).raise_for_status()
        (yield httpx.Request("POST", f"{server.url}/token")).raise_for_status()

    server = enter(scripted(first, Reply(401)))
    assert (kind_of(make, ordering(service(server.url, {"auth": Flow(flow)}))), server.count("signed")) == (
        Unresolved,
        1,
    )


class ApiError(Exception):
    pass


def fail(it):
    raise ApiError


@pytest.mark.parametrize(
    ("hook", "status", "kind", "requests"),
    [
        ("request", 201, NotSent, 0),
        ("response", 422, Rejected, 1),
        ("response", 503, Unresolved, 1),
        ("response", 201, Unresolved, 1),
    ],
)
def test_a_hook_that_raises_an_error_of_its_own(make, enter, hook, status, kind, requests):
    server = enter(scripted(Reply(status)))
    order = ordering(service(server.url, {"event_hooks": {hook: [fail]}}))
    assert (kind_of(make, order), len(server.requests)) == (kind, requests)


def test_find_sees_the_404_behind_a_hooks_own_error(enter):
    api = service(enter(scripted(Reply(404))).url, {"event_hooks": {"response": [fail]}})
    assert api.find(Call("k"), "/orders/{call.key}") == Absent()


@pytest.mark.parametrize("how", ["own error", "token", "no connection"])
def test_an_error_of_an_application_in_this_process_refutes_nothing(make, enter, nobody, how):
    def handler(request):
        if how != "own error":
            httpx.post(f"{enter(scripted(None)).url if how == 'token' else nobody}/token", **PLAIN)
        raise ApiError

    assert kind_of(make, ordering(service(nobody, {"transport": httpx.MockTransport(handler)}))) is Unresolved


@pytest.mark.parametrize("by", ["Service", "httpx", "requests"])
def test_a_proxy_that_refuses_the_tunnel_has_sent_nothing(make, enter, nobody, by):
    proxy, url = enter(scripted(Reply(407))), nobody.replace("http", "https")
    handler = proxy._server.RequestHandlerClass
    handler.do_CONNECT = handler.handle_any
    orders = {
        "Service": lambda: ordering(service(url, {"proxy": proxy.url})),
        "httpx": lambda: by_own_client(lambda: httpx.post(url, proxy=proxy.url, **PLAIN)),
        "requests": lambda: by_own_client(lambda: own_client("requests").post(url, proxies={"https": proxy.url})),
    }
    assert (kind_of(make, orders[by]()), proxy.count("CONNECT")) == (NotSent, 5)


def test_the_callers_own_trace_still_runs(enter):
    events = []
    trace = {"trace": lambda event, info: events.append(event)}
    service(enter(scripted(MADE)).url).send(Call("k"), "POST", "/orders", extensions=trace)
    assert "http11.send_request_body.complete" in events


@pytest.mark.parametrize("then", [None, Reply(404), Reply(429)], ids=["no connection", "404", "429"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_later_request_of_the_same_function(make, enter, nobody, method, then):
    server = enter(scripted(MADE))
    shop, other = service(server.url), service(enter(scripted(then)).url if then else nobody)

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> None:
        shop.send(call, "POST", "/orders")
        other.send(call, method, "/receipts")

    assert (kind_of(make, order), len(server.requests)) == (Unresolved, 1)


def test_a_read_before_the_write_changes_nothing(make, enter):
    shop = service(enter(scripted(as_json(200, {}), Reply(422))).url)

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> None:
        shop.send(call, "GET", "/stock")
        shop.send(call, "POST", "/orders")

    assert kind_of(make, order) is Rejected


@pytest.mark.parametrize("how", ["hook", "later post", "redirect", "own retry"])
@pytest.mark.parametrize("library", ["httpx", "httpx2", "requests"])
def test_classify_sees_the_write_behind_a_failed_connection(make, enter, nobody, library, how):
    replies = {"redirect": Reply(301, headers={"Location": f"{nobody}/orders"}), "own retry": None}
    server = enter(scripted(replies.get(how, MADE)))
    client = httpx2.Client(follow_redirects=True, **PLAIN) if library == "httpx2" else own_client(library)
    if how == "hook":
        hooks = client.hooks if library == "requests" else client.event_hooks
        hooks["response"].append(lambda response, **_: own_client(library.rstrip("2")).post(nobody))

    def write():
        try:
            response = client.put(server.url)
        except Exception:
            if how != "own retry":
                raise
            client.put(nobody)
        client.post(nobody, json={"status": response.status_code})

    assert (kind_of(make, by_own_client(write)), len(server.requests)) == (Unresolved, 1)


@pytest.mark.parametrize(("first", "kind"), [(None, Unresolved), (Reply(502), Unresolved), (Reply(429), Rejected)])
def test_classify_sees_the_retries_of_requests(make, enter, first, kind):
    server, session = enter(scripted(first, Reply(404))), own_client("requests")
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=Retry(1, status_forcelist=[429, 502])))
    assert kind_of(make, by_own_client(lambda: session.put(server.url).raise_for_status())) is kind


def test_classify_ignores_an_error_that_the_sagas_caller_is_handling(make, enter, nobody):
    try:
        own_client("httpx").post(enter(scripted(None)).url)
    except httpx.TransportError:
        kind = kind_of(make, by_own_client(lambda: own_client("httpx").post(nobody)))
    assert kind is NotSent


def test_classify_can_be_imported_without_httpx():
    script = "import sys; sys.modules['httpx'] = None; from saga.effects.http_status import classify"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
