"""One function can make several requests, at once or in turn, and on more than one event loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from saga import Call, Rejected, Unresolved, effect
from saga.effects.http import Service
from tests.ready_made.keyed import as_json
from tests.ready_made.services import Reply, Server
from tests.ready_made.test_http import NO_TLS, QUICK, scripted, service
from tests.ready_made.test_http_clients import MADE, PLAIN, kind_of
from tests.settling.world import recovered


@pytest.mark.parametrize("status", [422, 429])
@pytest.mark.parametrize("by", ["threads", "tasks"])
def test_a_refusal_does_not_speak_for_a_write_beside_it(make, enter, by, status):
    arrived, refused = threading.Event(), threading.Event()

    def answer(request):
        if request.path == "/a":
            arrived.set()
        assert (refused if request.path == "/a" else arrived).wait(20)
        return MADE if request.path == "/a" else Reply(status)

    server = enter(Server(answer))

    def in_threads(call: Call, item: str) -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(service(server.url).send, call, "POST", "/a")
            try:
                service(server.url).send(call, "POST", "/b")
            finally:
                refused.set()

    async def in_tasks(call):
        async with httpx.AsyncClient(base_url=server.url, **PLAIN) as client:
            other = asyncio.ensure_future(Service(client).asend(call, "POST", "/a"))
            try:
                await Service(client).asend(call, "POST", "/b")
            finally:
                refused.set()
                await other

    def in_a_loop(call: Call, item: str) -> None:
        asyncio.run(in_tasks(call))

    order = effect(in_threads if by == "threads" else in_a_loop, stageable=False, **QUICK)
    assert (kind_of(make, order), server.count("/a")) == (Unresolved, 1)


def test_a_write_that_was_refused_leaves_the_next_refusal_final(make, enter):
    shop = service(enter(scripted(Reply(404), Reply(422))).url)

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> None:
        try:
            shop.send(call, "PUT", "/orders/1")
        except Rejected:
            shop.send(call, "POST", "/orders")

    assert kind_of(make, order) is Rejected


@pytest.mark.parametrize(
    ("reads", "kind", "writes"),
    [
        ([Reply(503), None, as_json(200, {})], "confirmed", 1),
        ([Reply(503)], Unresolved, 0),
        ([Reply(503, headers={"Retry-After": "60"}), as_json(200, {})], Unresolved, 0),
    ],
)
def test_a_read_that_fails_is_repeated_and_the_function_is_not(make, enter, monkeypatch, reads, kind, writes):
    monkeypatch.setattr("saga.effects.http._PAUSES", (0.0, 0.0))
    stock, orders, runs = service(enter(scripted(*reads)).url), enter(scripted(MADE)), []

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> None:
        runs.append(item)
        stock.send(call, "GET", "/stock")
        service(orders.url).send(call, "POST", "/orders")

    assert (kind_of(make, order), len(orders.requests), runs) == (kind, writes, ["tea"])


class Wrapping(httpx.AsyncBaseTransport):
    def __init__(self):
        self.inner = httpx.AsyncHTTPTransport(verify=NO_TLS)

    async def handle_async_request(self, request):
        return await self.inner.handle_async_request(request)

    async def aclose(self):
        await self.inner.aclose()


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("ending", ["abort in a thread", "abort on the loop", "commit later", "only staged"])
def test_a_shared_async_client_serves_a_saga_that_ends_on_another_loop(make, enter, ending, wrapped):
    server = enter(scripted(MADE))
    server._server.RequestHandlerClass.protocol_version = "HTTP/1.1"  # so that connections are kept
    client = httpx.AsyncClient(base_url=server.url, mounts={"http://": Wrapping()} if wrapped else None, **PLAIN)
    api = Service(client)

    @effect(**QUICK)
    async def book(call: Call) -> dict:
        return await api.asend(call, "POST", "/bookings")

    @book.compensate(**QUICK)
    async def unbook(call: Call, result: dict) -> dict:
        return await api.asend(call, "DELETE", "/bookings/{result.id}")

    @effect(**QUICK)
    async def mail(call: Call) -> dict:
        return await api.asend(call, "POST", "/mail")

    coordinator, aborts = make([book, mail]), ending.startswith("abort")

    async def main():
        async with client:
            await client.get("/before")
            async with coordinator.saga("s") as s:
                if ending != "only staged":
                    await book()
                await mail()
                (s.suspend if aborts else s.commit_later)(60)
            if ending == "abort on the loop":
                coordinator.abort("s")
            elif aborts:
                await asyncio.to_thread(coordinator.abort, "s")
            await asyncio.to_thread(recovered, coordinator, "s", "aborted" if aborts else "committed")
            await client.get("/after")

    asyncio.run(main())
    assert [it.path for it in server.requests[-2:]] == ["/bookings/1" if aborts else "/mail", "/after"]


def test_a_refusal_does_not_speak_for_a_write_that_began_after_it(make, enter):
    shop = service(enter(scripted(Reply(422), MADE)).url)

    @effect(stageable=False, **QUICK)
    def order(call: Call, item: str) -> None:
        with ThreadPoolExecutor(1) as pool:
            sent = [pool.submit(shop.send, call, "POST", path) for path in ("/a", "/b")]
        sent[0].result()

    assert kind_of(make, order) is Unresolved
