"""A probe says "absent" or "found" only when its reply shows that."""

import pytest

from saga import Absent, Call, effect
from saga.effects.outcomes import Unknown
from tests.ready_made.keyed import as_json
from tests.ready_made.services import Reply, Server
from tests.ready_made.test_http import QUICK, attempt, ordering, scripted, service

CALL = Call("k3y")
SEARCH, BY_KEY = "/orders?ref={call.key}", "/orders/{call.key}"


def test_a_search_that_answers_204_has_found_nothing(make, enter):
    server = enter(scripted(Reply(503), Reply(204), Reply(201)))
    api = service(server.url)

    @effect(stageable=False, **QUICK)
    def subscribe(call: Call, item: str) -> None:
        api.send(call, "POST", "/subscriptions")

    @subscribe.probe(settles_within=0)
    def find(call: Call) -> Absent | None:
        return api.find(call, SEARCH)

    assert (attempt(make, subscribe)[0], server.count("POST")) == ("confirmed", 2)


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        (BY_KEY, Reply(204)),
        (BY_KEY, Reply(200)),
        ("/orders?email=ann", Reply(204)),
        (BY_KEY, Reply(200, b"<h1>Sign in to see /orders/k3y</h1>", {"Content-Type": "text/html"})),
        (SEARCH, Reply(202)),
        (SEARCH, as_json(206, [{"ref": "another"}])),
        (SEARCH, as_json(200, [], {"Link": '</orders?page=2>; rel="next"'})),
    ],
)
def test_a_reply_that_could_mean_either_settles_nothing(enter, path, reply):
    with pytest.raises(Unknown, match="nothing was found"):
        service(enter(scripted(reply)).url).find(CALL, path)


def test_a_204_at_a_plain_path_is_left_to_the_probes_annotation(enter):
    assert service(enter(scripted(Reply(204))).url).find(CALL, "/members/ann") is None


def test_every_get_asks_past_caches(enter):
    server = enter(scripted(as_json(200, {"status": "done"})))
    api = service(server.url, {"headers": {"Cache-Control": "max-age=60"}})
    api.find(CALL, BY_KEY)
    api.poll(Call("k", handle={"url": f"{server.url}/jobs/1"}))
    api.send(CALL, "GET", "/orders")
    api.send(CALL, "GET", "/orders", headers={"cache-control": "max-age=5"})
    assert [it.headers["Cache-Control"] for it in server.requests] == [*["no-cache"] * 3, "max-age=5"]


@pytest.mark.parametrize(
    ("headers", "counts"),
    [
        ({"Age": "30"}, False),
        ({"Age": "0", "X-Cache": "MISS, HIT"}, False),
        ({"CF-Cache-Status": "STALE"}, False),
        ({"Cache-Status": "edge; hit"}, False),
        ({"Warning": '110 - "Response is Stale"'}, False),
        ({"Age": "0", "X-Cache": "Miss from the edge"}, True),
        ({"X-Cache": "RefreshHit from the edge", "Cache-Status": "edge; fwd=stale"}, True),
    ],
)
def test_a_cached_404_is_not_absent(enter, headers, counts):
    api = service(enter(scripted(Reply(404, headers=headers))).url)
    if counts:
        assert api.find(CALL, BY_KEY) == Absent()
    else:
        with pytest.raises(Unknown, match="a cache answered"):
            api.find(CALL, BY_KEY)


@pytest.mark.parametrize("by", ["find", "where", "send"])
def test_a_cached_list_does_not_lead_to_a_second_write(make, enter, by):
    made, old = {"id": 1}, {"Age": "30"}
    server = enter(scripted(None, as_json(200, [], old), as_json(200, [], old), as_json(200, [made])))
    order = ordering(api := service(server.url))
    probes = {
        "find": lambda call: api.find(call, "/orders"),
        "where": lambda call: api.find(call, "/orders", where=bool),
        "send": lambda call: api.send(call, "GET", "/orders") or Absent(),
    }
    order.probe(settles_within=0)(probes[by])
    assert (attempt(make, order)[0], server.count("POST")) == ("confirmed", 1)


def test_a_cached_reply_serves_a_read_and_shows_a_key_but_does_not_end_a_job(make, enter):
    job = {"ref": "k3y", "status": "rejected"}
    server = enter(scripted(as_json(200, job, {"Age": "30"})))
    api = service(server.url)
    assert (
        attempt(make, effect(lambda call, item: api.send(call, "GET", "/job"), name="read", read_only=True))[1] == job
    )
    assert api.find(CALL, SEARCH) == job
    with pytest.raises(Unknown, match="a cache answered"):
        api.poll(Call("another", handle={"url": f"{server.url}/job"}))


def test_a_probe_whose_post_is_refused_does_not_fail_the_write(make, enter):
    order = ordering(api := service(enter(scripted(None, Reply(400), as_json(200, {"id": 1}))).url, key=None))
    order.probe(lambda call: api.send(call, "POST", "/orders/search", json={"ref": call.key}))
    assert attempt(make, order) == ("confirmed", {"id": 1})


def page(items, following=None, **headers):
    return as_json(200, items, headers | ({"Link": f'<{following}>; rel="next"'} if following else {}))


def test_pages_are_asked_of_our_own_origin_alone(enter):
    other = enter(scripted(page([3])))
    pages = {
        "/v1/orders?sig=s": page([1], "/v1/more?at=2"),
        "/v1/more?at=2&sig=s": page([2], f"{other.url}/orders?at=3"),
        "/v1/orders?at=3&sig=s": page([3]),
    }
    api = service(enter(Server(lambda request: pages[request.path])).url + "/v1", {"params": {"sig": "s"}})
    assert [api.find(CALL, "/orders", where=wanted.__eq__) for wanted in (3, 4)] == [3, Absent()]
    assert other.requests == []


@pytest.mark.parametrize(
    ("replies", "problem"),
    [
        ([Reply(404)], "not a JSON list"),
        ([as_json(200, {"items": []})], "not a JSON list"),
        ([page([1], "?page=2"), Reply(500)], "not a JSON list"),
        ([page([1], **{"X-Total-Count": "2"})], "1 of its 2 items"),
        ([page([1], "?page=2"), page([]), page([2], "?page=2")], "changed"),
        ([page([1], "?page=2")], "more than 200 pages"),
    ],
)
def test_a_list_that_was_not_read_whole_does_not_show_absence(enter, replies, problem):
    with pytest.raises(Unknown, match=problem):
        service(enter(scripted(*replies)).url).find(CALL, "/orders", where=lambda item: False)


@pytest.mark.parametrize("how", ["one record", "a list", "taken by the probe"])
def test_the_one_match_of_a_search_is_the_result_of_an_effect_that_returns_one_record(make, enter, how):
    def answer(request):
        return as_json(200, [{"ref": request.path.partition("=")[2]}]) if request.method == "GET" else None

    api, returns = service(enter(Server(answer)).url), list if how == "a list" else dict

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> returns:
        return api.send(call, "POST", "/orders")

    order.probe(lambda call: api.find(call, SEARCH)[0] if how == "taken by the probe" else api.find(call, SEARCH))
    state, value = attempt(make, order)
    assert (state, type(value)) == ("confirmed", returns)
