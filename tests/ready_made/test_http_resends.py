"""A re-send has the same bytes as the first attempt, and its reply is read in the light of that attempt."""

import asyncio
import email
import io

import pytest

from saga import Call, Denied, Rejected, Unresolved, effect
from tests.ready_made.keyed import as_json
from tests.ready_made.services import Reply
from tests.ready_made.test_http import NO_TLS, QUICK, attempt, ordering, scripted, service

MADE = as_json(201, {"id": 1})


@pytest.mark.parametrize(
    ("replies", "state"),
    [
        ([None, Reply(404)], "aborted"),
        ([Reply(504), Reply(429), Reply(410)], "aborted"),
        ([Reply(410)], "aborted"),
        ([Reply(404)], "aborting"),
        ([Reply(429), Reply(404)], "aborting"),
        ([None, Reply(404, headers={"Idempotent-Replayed": "true"})], "aborting"),
    ],
)
def test_a_404_finishes_an_undo_only_if_an_earlier_attempt_explains_it(make, enter, replies, state):
    order = ordering(api := service(enter(scripted(MADE, *replies)).url))
    order.compensate(idempotent=True, **QUICK)(lambda call, result: api.send(call, "DELETE", "/orders/{result.id}"))
    with pytest.raises(ZeroDivisionError), make([order]).saga() as s:
        order("tea")
        raise ZeroDivisionError
    assert (s.receipt.state, s.receipt.needs_attention) == (state, state == "aborting")


@pytest.mark.parametrize(
    ("replies", "state"),
    [([None, Reply(404)], "confirmed"), ([Reply(410)], "failed"), ([Reply(429), Reply(404)], "failed")],
)
def test_a_delete_that_is_the_effect(make, enter, replies, state):
    api = service(enter(scripted(*replies)).url)

    @effect(idempotent=True, stageable=False, **QUICK)
    def remove(call: Call, item: str) -> None:
        api.send(call, "DELETE", "/items/{item}")

    assert attempt(make, remove)[0] == state


@pytest.mark.parametrize("status", [409, 412, 422])
def test_a_refusal_is_final_if_no_earlier_attempt_got_through(make, enter, status):
    assert type(attempt(make, ordering(service(enter(scripted(Reply(429), Reply(status))).url)))[1]) is Rejected


def test_a_409_about_the_key_is_no_refusal_even_on_the_first_attempt(make, enter):
    server = enter(scripted(as_json(409, {"title": "This Idempotency-Key is in use"}), MADE))
    assert attempt(make, ordering(service(server.url), idempotent=True)) == ("confirmed", {"id": 1})


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


def uploading(url, request):
    api = service(url)

    @effect(idempotent=True, stageable=False, **QUICK)
    def upload(call: Call, item: str) -> dict:
        return api.send(call, "POST", "/files", **request())

    return upload


@pytest.mark.parametrize("headers", [{}, {"content-type": "multipart/form-data"}])
@pytest.mark.parametrize("source", [bytes, io.BytesIO, Pipe])
def test_a_multipart_upload_is_sent_again_as_it_was(make, enter, source, headers):
    server = enter(scripted(None, MADE))
    form = {"data": {"to": "inbox"}, "headers": headers}
    assert (
        attempt(make, uploading(server.url, lambda: {"files": {"f": ("a", source(b"hello"))}, **form}))[0]
        == "confirmed"
    )
    first, second = (f"Content-Type: {it.headers['Content-Type']}\n\n".encode() + it.body for it in server.requests)
    assert first == second
    assert [part.get_payload() for part in email.message_from_bytes(first).get_payload()] == ["inbox", "hello"]


def test_a_part_cannot_hold_the_boundary_of_its_own_upload(enter):
    server = enter(scripted(MADE))
    service(server.url).send(Call("k"), "POST", "/files", files={"f": b"hello"})
    service(server.url).send(Call("k"), "POST", "/files", files={"f": server.requests[0].body})
    assert len({it.headers["Content-Type"] for it in server.requests}) == 2


@pytest.mark.parametrize("offset", [0, 2])
def test_a_file_that_outlives_the_attempt_is_sent_from_the_same_place(make, enter, offset):
    server, file = enter(scripted(None, MADE)), io.BytesIO(content := b"0123456789" * 20_000)
    file.seek(offset)
    assert attempt(make, uploading(server.url, lambda: {"content": file}))[0] == "confirmed"
    assert [it.body for it in server.requests] == [content[offset:]] * 2


@pytest.mark.parametrize(
    "make_request",
    [
        lambda: {"content": iter([b"hel", b"lo"])},
        lambda: {"content": (chunk for chunk in [b"hel", b"lo"])},
        lambda: {"files": {"f": Pipe(b"hello")}},
    ],
)
def test_a_stream_that_is_used_up_is_not_sent_empty(make, enter, make_request):
    server, shared = enter(scripted(None, MADE)), make_request()
    _, error = attempt(make, uploading(server.url, lambda: shared))
    assert (type(error), "used up" in str(error)) == (Unresolved, True)
    assert attempt(make, uploading(server.url, make_request))[0] == "confirmed"
    assert [b"hello" in it.body for it in server.requests] == [True, True]


def test_an_async_stream_is_sent_whole_or_not_at_all(enter):
    import httpx

    from saga.effects.http import Service

    server = enter(scripted(MADE))

    async def chunks(then=None):
        yield b"hel"
        yield then() if then else b"lo"

    async def main():
        async with httpx.AsyncClient(base_url=server.url, trust_env=False, verify=NO_TLS) as client:
            api, stream = Service(client), chunks()
            await api.asend(Call("k"), "PUT", "/file", content=stream)
            with pytest.raises(Denied, match="used up"):
                await api.asend(Call("k", attempt=2), "PUT", "/file", content=stream)
            with pytest.raises(Denied, match="could not be read"):
                await api.asend(Call("k"), "PUT", "/file", content=chunks(lambda: 1 / 0))

    asyncio.run(main())
    assert [it.body for it in server.requests] == [b"hello"]


def test_a_mapping_keeps_its_order_when_another_coordinator_sends_it_again(make, enter):
    from saga import Retry
    from tests.settling.world import recovered

    server = enter(scripted(None, MADE))
    api = service(server.url)

    @effect(idempotent=True, stageable=False, wait=0, retry=Retry(backoff=0.05))
    def order(call: Call, fields: dict) -> dict:
        return api.send(call, "POST", "/orders", json=fields)

    with make([order]).saga("s") as s:
        with pytest.raises(Unresolved):
            order({"zebra": 1, "a": {"y": 1.0, "b": None}})
        s.commit_later(60)
    recovered(make([order]), "s", "committed")
    assert [it.body for it in server.requests] == [b'{"zebra":1,"a":{"y":1.0,"b":null}}'] * 2


@pytest.mark.parametrize(("first", "state"), [(None, "confirmed"), (Reply(429), "failed")])
def test_classify_finishes_a_delete_that_was_sent_again(make, enter, first, state):
    from saga.effects.http import classify
    from tests.ready_made.test_http import own_client

    server = enter(scripted(first, Reply(404)))

    @effect(classify=classify, idempotent=True, stageable=False, **QUICK)
    def remove(item: str) -> None:
        own_client("requests").delete(server.url).raise_for_status()

    assert attempt(make, remove)[0] == state
