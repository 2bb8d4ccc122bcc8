import asyncio
import ssl
import time
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from saga import Aborted, Absent, Call, Denied, NotSent, Pending, Rejected, Retry, SagaError, Unresolved, effect
from tests.ready_made.keyed import Shop, as_json
from tests.ready_made.services import LossyProxy, Reply, Server
from tests.settling.world import recovered

QUICK = {"retry": Retry(backoff=0.002, max_backoff=0.02), "wait": 20}
TOKEN = "t0ps3cr3t"
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it trusts nobody, and spares each client from loading certificates


def service(url, client=(), **options):
    import httpx

    from saga.effects.http import Service

    settings = {"headers": {"X-Api-Key": TOKEN}, "follow_redirects": True, "trust_env": False, "verify": NO_TLS}
    return Service(httpx.Client(base_url=url, **settings | dict(client)), **options)


def ordering(shop, **options):
    @effect(**{**QUICK, "stageable": False, **options})
    def order(call: Call, item: str) -> Any:
        return shop.send(call, "POST", "/orders", json={"item": item})

    return order


def scripted(*replies):
    """A server that gives these replies in turn, and then the last one for ever."""
    left = list(replies)
    return Server(lambda request: left.pop(0) if len(left) > 1 else left[0])


def attempt(make, order, *args):
    """The state of one call, with its value or the kind of its error."""
    with make([order]).saga() as s:
        s.suspend(60)
        try:
            return "confirmed", order(*(args or ["tea"])).value
        except (Rejected, Denied, NotSent, Unresolved) as error:
            return error.operation.state, error


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_an_order_and_its_undo_each_land_once(make, enter, tmp_path, journal, fault):
    shop = enter(Shop(tmp_path))
    proxy = enter(LossyProxy(shop.url))
    api = service(proxy.url)
    order = ordering(api, idempotent=True)
    order.compensate(idempotent=True, **QUICK)(lambda call, result: api.send(call, "DELETE", "/orders/{result.id}"))
    getattr(proxy, fault)("POST")
    getattr(proxy, fault)("DELETE")
    with pytest.raises(ZeroDivisionError), make([order]).saga() as s:
        placed = order("tea").value
        assert list(shop.orders.values()) == [placed]
        raise ZeroDivisionError
    assert (s.receipt.state, shop.orders, proxy.count("POST"), proxy.count("DELETE")) == ("aborted", {}, 2, 2)
    assert b"tea" in journal() and TOKEN.encode() not in journal()


def test_an_async_client_from_deps_sends_and_polls(make, enter, closed_port):
    import httpx

    from saga.effects.http import Service

    server = enter(scripted(None, Reply(202, headers={"Location": "/jobs/1"}), as_json(200, {"status": "done"})))
    api = Service(lambda call: call.deps, key="bare")

    @effect(idempotent=True, stageable=False, **QUICK)
    async def order(call: Call) -> dict | Pending:
        return await api.asend(call, "POST", "/orders")

    order.probe(api.apoll)

    async def main(url):
        async with (
            httpx.AsyncClient(base_url=url, trust_env=False, verify=NO_TLS) as client,
            make([order], deps=lambda: client).saga(),
        ):
            return await order()

    done = asyncio.run(main(server.url))
    assert done.value == {"status": "done"}
    sent = [(it.path, it.headers["Idempotency-Key"]) for it in server.requests]
    assert sent == [("/orders", done.key), ("/orders", done.key), ("/jobs/1", None)]
    with pytest.raises(NotSent):
        asyncio.run(main(f"http://127.0.0.1:{closed_port}"))


def test_a_refused_connection_is_not_sent(make, closed_port):
    state, error = attempt(make, ordering(service(f"http://127.0.0.1:{closed_port}")))
    assert (state, type(error)) == ("failed", NotSent)


@pytest.mark.parametrize(
    ("reply", "kind", "requests"),
    [
        (None, Unresolved, 1),
        (Reply(500), Unresolved, 1),
        (Reply(503, headers={"Retry-After": "0"}), Unresolved, 1),
        (Reply(303, headers={"Location": "/elsewhere"}), Unresolved, 1),
        (Reply(307, headers={"Location": "/elsewhere"}), Denied, 1),
        (Reply(207), Unresolved, 1),
        (as_json(200, {"ok": False}), Unresolved, 1),
        (Reply(200, b'{"error": "no"}', {"Content-Type": "text/html"}), Unresolved, 1),
        (as_json(200, {"data": None, "errors": ["no"]}), Unresolved, 1),
        (Reply(200, b"{", {"Content-Type": "application/json"}), Unresolved, 1),
        (Reply(401, f"bad key {TOKEN}".encode()), Denied, 1),
        (as_json(200, {"data": {"pay": {"userErrors": [{"message": "no"}]}}}), Unresolved, 1),
        (Reply(406), Unresolved, 1),
        (Reply(408), Unresolved, 1),
        (Reply(402), Rejected, 1),
        (Reply(403, headers={"Retry-After": "0"}), NotSent, 5),
        (Reply(403, headers={"X-RateLimit-Remaining": "0"}), NotSent, 5),
        (Reply(403, headers={"X-RateLimit-Remaining": "59"}), Denied, 1),
        (Reply(409), Rejected, 1),
        (Reply(422), Rejected, 1),
        (Reply(429, headers={"Retry-After": "soon"}), NotSent, 5),
    ],
    ids=lambda it: str(it.status) if isinstance(it, Reply) else "",
)
def test_without_a_key_only_what_had_no_effect_is_sent_again(make, enter, reply, kind, requests):
    server = enter(scripted(reply))
    state, error = attempt(make, ordering(service(server.url)))
    assert (type(error), len(server.requests)) == (kind, requests)
    assert state == ("unknown" if kind is Unresolved else "failed")
    assert TOKEN not in str(error)


@pytest.mark.parametrize(
    ("then", "state"),
    [
        ([Reply(409), Reply(409), as_json(201, {})], "confirmed"),
        ([Reply(422)], "unknown"),
        ([Reply(404)], "unknown"),
        ([Reply(402)], "unknown"),
        ([Reply(400, headers={"Idempotent-Replayed": "true"})], "failed"),
    ],
)
def test_a_refused_resend_does_not_write_off_the_first_attempt(make, enter, then, state):
    server = enter(scripted(None, *then))
    assert attempt(make, ordering(service(server.url), idempotent=True))[0] == state


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "1"}),
        (503, {"Retry-After": "Sun, 06 Nov 1994 08:49:38 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}),
        (202, {"Retry-After": "1", "Location": "/jobs/1"}),
    ],
)
def test_retry_after_is_waited_for(make, enter, status, headers):
    times, replies = [], [Reply(status, headers=headers), as_json(200, {"status": "done"})]
    api = service(enter(Server(lambda request: (times.append(time.time()), replies.pop(0))[1])).url)
    order = ordering(api, idempotent=True)
    if status == 202:
        order.probe(every=0.2)(api.poll)
    assert attempt(make, order)[0] == "confirmed"
    assert times[1] - times[0] >= 0.95


def test_a_probe_that_is_refused_or_finds_nothing_yet_does_not_fail_the_write(make, enter):
    server = enter(scripted(None, Reply(400), Reply(404), as_json(200, {"id": 1})))
    order = ordering(api := service(server.url))
    order.probe(settles_within=60)(lambda call: api.find(call, "/orders/{call.key}"))
    assert attempt(make, order) == ("confirmed", {"id": 1})
    key = server.requests[0].headers["Idempotency-Key"].strip('"')
    assert [it.path for it in server.requests] == ["/orders", *[f"/orders/{key}"] * 3]
    assert service(enter(scripted(Reply(404))).url).find(Call("k"), "/orders/{call.key}") == Absent()


def test_a_search_with_no_match_is_not_taken_for_the_result(enter):
    from saga.effects.outcomes import Unknown

    match, misses = {"data": [{"ref": "k3y"}]}, [{"data": [], "self": "/orders?ref=k3y"}, [{"ref": "another"}], None]
    replies = [as_json(200, body) for body in ([], match, *misses)]
    api = service(enter(scripted(*replies, as_json(200, {}))).url)
    assert [api.find(Call("k3y"), "/orders?ref={call.key}") for _ in range(2)] == [Absent(), match]
    for path in ["/orders?ref={call.key}"] * len(misses) + ["/orders/{call.key}"]:
        with pytest.raises(Unknown, match="nothing was found"):
            api.find(Call("k3y"), path)


def test_classify_names_the_errors_inside_a_200(make, enter):
    server = enter(scripted(as_json(200, {"ok": False, "error": "sold_out"})))
    api = service(server.url, classify=lambda reply: None if reply.json()["ok"] else Rejected(reply.json()["error"]))
    state, error = attempt(make, ordering(api))
    assert (state, error.reason) == ("failed", "sold_out")


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ({"status": "queued"}, "pending"),
        ({"refund": {"id": "r1", "status": "PENDING", "order_id": "o1", "source": "card"}}, "pending"),
        ({"pspReference": "P1", "resultCode": "Refused"}, "unknown"),
        ({"id": "o1", "status": "pending", "address": "1 High St"}, "confirmed"),
    ],
)
def test_a_200_is_read_by_the_table_of_replies(make, enter, body, state):
    assert attempt(make, ordering(service(enter(scripted(as_json(200, body))).url), wait=0.05))[0] == state


def test_a_200_that_classify_passes_is_not_judged_again(make, enter):
    api = service(enter(scripted(as_json(200, {"status": "queued"}))).url, classify=lambda response: response)
    assert attempt(make, ordering(api)) == ("confirmed", {"status": "queued"})


def test_refuses_sees_the_body_of_a_200(make, enter):
    api = service(enter(scripted(as_json(200, {"ok": False, "error": "sold_out"}))).url)
    state, error = attempt(make, ordering(api, refuses=lambda body: body["error"] == "sold_out"))
    assert (state, type(error)) == ("failed", Rejected)


def test_a_read_may_return_a_failed_record(make, enter):
    api = service(enter(scripted(as_json(200, {"status": "failed"}))).url)
    assert attempt(make, ordering(api, read_only=True)) == ("confirmed", {"status": "failed"})


def test_a_token_in_the_base_url_is_in_no_reason(make, enter, journal):
    server = enter(Server(lambda request: Reply(404, f"Cannot POST {request.path}".encode())))
    state, error = attempt(make, ordering(service(f"{server.url}/bot{TOKEN}")))
    assert state == "failed" and "got 404: Cannot POST" in error.reason
    assert TOKEN not in str(error) and TOKEN.encode() not in journal()


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize("raises", [True, False], ids=["raised", "returned"])
@pytest.mark.parametrize(
    ("replies", "kind", "requests"),
    [
        ([Reply(422, b"no such item")], Rejected, 1),
        ([Reply(403)], Denied, 1),
        ([Reply(429)], NotSent, 5),
        ([Reply(500), Reply(500)], Unresolved, 5),
        ([None, Reply(404)], Unresolved, 5),  # the 404 may be the first attempt's work
        ([Reply(303, headers={"Location": "/orders/1"}), Reply(404)], Unresolved, 6),
    ],
)
def test_classify_reads_the_status_errors_of_a_tools_own_client(make, enter, library, raises, replies, kind, requests):
    from saga.effects.http import classify

    server = enter(scripted(*replies))

    @effect(classify=classify, idempotent=True, stageable=False, **QUICK)
    def order(item: str):
        response = own_client(library).post(f"{server.url}/hooks/{TOKEN}")
        return response.raise_for_status() if raises else response

    _, error = attempt(make, order)
    assert (type(error), len(server.requests)) == (kind, requests)
    assert TOKEN not in str(error)


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_classify_knows_a_refused_connection_and_a_later_get(make, enter, closed_port, library):
    from saga.effects.http import classify

    server, nobody = enter(scripted(as_json(201, {}))), f"http://127.0.0.1:{closed_port}/hooks/{TOKEN}"

    @effect(classify=classify, stageable=False, **QUICK)
    def order(url: str):
        own_client(library).post(url)
        own_client(library).get(nobody)

    assert type(attempt(make, order, nobody)[1]) is NotSent
    _, error = attempt(make, order, server.url)
    assert (type(error), len(server.requests)) == (Unresolved, 1)
    assert TOKEN not in str(error)


def own_client(library):
    import httpx
    import requests

    if library == "httpx":
        return httpx.Client(follow_redirects=True, trust_env=False, verify=NO_TLS)
    session = requests.Session()
    session.trust_env = False
    return session


def test_a_hook_that_raises_for_status_changes_nothing(make, enter):
    hooks = {"event_hooks": {"response": [lambda response: response.raise_for_status()]}}
    assert type(attempt(make, ordering(service(enter(scripted(Reply(404, b"no"))).url, hooks)))[1]) is Rejected


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ([as_json(200, {"state": "SUCCEEDED"}, {"Retry-After": "60"})], "confirmed"),
        ([Reply(303, headers={"Location": "/orders/1"}), as_json(200, {"id": 1})], "confirmed"),
        ([as_json(200, {"status": "rejected"})], "failed"),
        ([as_json(200, {"status": "failed", "imported": 40, "total": 100})], "unknown"),
        ([as_json(200, {"done": False})], "pending"),
        ([Reply(404)], "pending"),
    ],
)
def test_a_202_is_polled_to_its_end(make, enter, journal, ending, state):
    accepted = Reply(202, headers={"Location": "jobs/1?view=full"})
    server = enter(scripted(accepted, Reply(202), as_json(200, {"status": "in_progress"}), Reply(500), *ending))
    api = service(server.url.replace("//", f"//me:{TOKEN}@") + "/v2", {"params": {"sig": TOKEN}})
    order = ordering(api, idempotent=True, retry=Retry(attempts=3, backoff=0.002))
    order.probe(every=0.01)(api.poll)
    coordinator = make([order])
    with coordinator.saga("s") as s:
        s.start(order, "tea")
        s.commit_later(60)
    receipt = recovered(coordinator, "s", {"confirmed": "committed", "failed": "aborted"}.get(state, "flagged"))
    assert (receipt.operations[0].state, server.count("POST")) == (state, 1)
    poll = server.requests[1]
    assert (poll.path, "Authorization" in poll.headers) == (f"/v2/jobs/1?view=full&sig={TOKEN}", True)
    assert TOKEN.encode() not in journal()


def test_a_staged_202_that_ends_in_a_declared_refusal_aborts_the_saga(make, enter):
    server = enter(scripted(Reply(202, headers={"Location": "/jobs/1"}), as_json(200, {"status": "failed"})))
    order = ordering(api := service(server.url), stageable=True, refuses=lambda job: job["status"] == "failed")
    order.probe(api.poll)
    with pytest.raises(Aborted), make([order]).saga():
        order("tea")


@pytest.mark.parametrize("hop", [202, 303])
def test_credentials_never_follow_a_status_url_to_another_origin(enter, hop):
    other = enter(scripted(as_json(200, {"status": "done"})))
    first = [Reply(202, headers={"Location": "/jobs/1"})] if hop == 303 else []
    server = enter(scripted(*first, Reply(hop, headers={"Location": f"{other.url}/jobs/1"})))
    api = service(server.url)
    pending = api.send(Call("k"), "POST", "/orders")
    with pytest.raises(SagaError, match="another origin"):
        api.poll(Call("k", handle=pending.handle))
    assert other.requests == []


def test_a_service_for_the_other_origin_polls_it_with_its_own_credentials(make, enter):
    other = enter(scripted(as_json(200, {"status": "done"})))
    order = ordering(service(enter(scripted(Reply(202, headers={"Location": f"{other.url}/jobs/1"}))).url))
    order.probe(service(other.url, {"headers": {}}).poll)
    assert attempt(make, order)[0] == "confirmed"
    assert "X-Api-Key" not in other.requests[0].headers


def test_arguments_stay_text(make, enter):
    server = enter(scripted(Reply(204)))
    api = service(server.url + "/v1")

    @effect(stageable=False)
    def tag(call: Call, name: str, note: str = "fine") -> None:
        return api.send(call, "PUT", "/tags/{name}/x?a={name}", params={"b": name}, headers={"X-Note": note})

    for name in "../../admin", "a?b=c&d#e", "//127.0.0.1/", "%2e%2e", "{name} +é\r\n":
        assert attempt(make, tag, name) == ("confirmed", None)
        url = urlsplit(server.requests.pop().path)
        assert [unquote(part) for part in url.path.split("/")] == ["", "v1", "tags", name, "x"]
        assert parse_qsl(url.query) == [("a", name), ("b", name)]
    for arguments in [".."], ["."], [""], ["a", f"{TOKEN}\r\nX-Admin: 1"], ["a", "é"]:
        state, error = attempt(make, tag, *arguments)
        assert (state, type(error), TOKEN in str(error)) == ("failed", Denied, False)
    assert server.requests == []


def test_mistakes_in_a_request_are_named_before_it_is_sent(enter):
    server = enter(scripted(Reply(204)))
    for path, problem in ("/a/{nope}", "uses {nope}"), (f"{server.url}/a", "relative"):
        with pytest.raises(Denied, match=problem):
            service(server.url).send(Call("k"), "POST", path)
    with pytest.raises(Denied, match=r"not auth\. Set anything else on the httpx client"):
        service(server.url).send(Call("k"), "POST", "/a", auth=("me", TOKEN))
    with pytest.raises(Denied, match="base_url"):
        service("").send(Call("k"), "POST", "/a")
    with pytest.raises(Denied, match="AsyncClient"):
        asyncio.run(service(server.url).asend(Call("k"), "POST", "/a"))
    assert server.requests == []
