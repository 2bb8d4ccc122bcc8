"""Real Django views and transactions around sagas. Run as a program, since Django's settings are global.

Prints how each case ended, as a line of JSON. The outside service is the table `notes`.
"""

import asyncio
import gc
import json
import os
import sys
import threading
import traceback
import weakref
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar, copy_context

import django
import httpx
import psycopg
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from sqlalchemy import make_url

from saga import Call, Coordinator, SagaError, effect, workflow
from tests.frameworks.django_shop import FreshConnections, insert
from tests.settling.world import until

CASES, urlpatterns = {}, []
URL = JOURNAL = None


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def copy_note(name, suffix):
    """Leaves nothing if it cannot see the note."""
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO notes SELECT name || %s FROM notes WHERE name = %s", [suffix, name])


async def acopy_note(name, suffix):
    await sync_to_async(lambda: None)()  # asgiref may route a second call differently
    await sync_to_async(copy_note)(name, suffix)


def notes(name):
    """What has been committed about a note."""
    with psycopg.connect(URL) as other:
        rows = other.execute("SELECT name FROM notes WHERE starts_with(name, %s)", [f"{name}:"])
        return sorted(it.partition(":")[2] for (it,) in rows)


@effect(stageable=False)
def plain(name: str) -> None:
    copy_note(name, ":plain")


@effect(stageable=False, timeout=60)
def timed(name: str) -> None:
    with transaction.atomic():
        copy_note(name, ":timed")
        transaction.on_commit(lambda: insert(f"{name}:on_commit"))


@effect(stageable=False, timeout=60)
def own_loop(name: str) -> None:
    asyncio.run(acopy_note(name, ":own_loop"))


@effect
async def awaited(name: str) -> None:
    await acopy_note(name, ":awaited")


@awaited.compensate
async def undo_awaited(call: Call) -> None:
    await acopy_note(call.args["name"], ":undone")


@effect
def hold(name: str) -> None: ...


@hold.compensate
def release(call: Call) -> None:
    copy_note(call.args["name"], ":released")


@effect(open_world=True)
async def staged(name: str) -> None:
    await acopy_note(name, ":staged")


@effect(open_world=True)
async def reply_lost(name: str) -> bool:
    raise ConnectionError


@reply_lost.probe
async def find(call: Call) -> bool:
    await acopy_note(call.args["name"], ":probed")
    return True


@workflow
async def flow(name: str) -> None:
    await acopy_note(name, ":body")
    await awaited(name)


@workflow
async def mixed_flow(name: str) -> None:
    own_loop(name)


def coordinator(name, *more, **options):
    effects = [plain, timed, own_loop, awaited, hold, staged, reply_lost, *more]
    options = {"around_call": FreshConnections, "background": False} | options
    return Coordinator(f"{JOURNAL}-{name}", effects, workflows=[flow, mixed_flow], **options)


def route(view):
    """The name of a new note, which is also the view's path."""
    urlpatterns.append(path(name := f"view{len(urlpatterns)}", view))
    insert(name)
    return name


def under_asgi(body, **options):
    def view(request):
        body(c, name)
        return HttpResponse()

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(get_asgi_application())) as client:
            return await client.get(f"http://testserver/{name}")

    name = route(view)
    with coordinator(name, **options) as c:
        assert asyncio.run(get()).status_code == 200
    return notes(name)


def in_atomic(name, body, *more):
    with coordinator(name, *more) as c, transaction.atomic():
        insert(name)
        body(c, name)
        assert notes(name) == []
        insert(f"{name}:after")
    assert not (connection.allow_thread_sharing or connection.execute_wrappers)
    return [it for it in notes(name) if it != "after"] if "after" in notes(name) else "the caller's rows were lost"


def calling(*effects, then_abort=False):
    def body(c, name):
        with suppress(KeyError), c.saga() as s:
            for it in effects:
                s.call(it, name)
            if then_abort:
                raise KeyError

    return body


def running(it):
    return lambda c, name: c.saga().run(it, name)


@case
def a_sync_view_under_asgi_calls_async_effects():
    assert under_asgi(calling(awaited, staged)) == ["awaited", "staged"]
    assert under_asgi(calling(awaited, hold, then_abort=True)) == ["awaited", "released", "undone"]


@case
def a_sync_view_under_asgi_runs_an_async_workflow():
    assert under_asgi(running(flow)) == ["awaited", "body"]


@case
def a_sync_view_under_asgi_has_an_async_manager_around_a_sync_effect():
    @asynccontextmanager
    async def around(call):
        await acopy_note(call.args["name"], ":around")
        yield

    assert under_asgi(calling(plain), around_call=around) == ["around", "plain"]


@case
def sync_code_on_asgirefs_one_thread_calls_an_async_effect():
    insert("single")
    with coordinator("single") as c:
        asyncio.run(sync_to_async(calling(awaited))(c, "single"))
    assert notes("single") == ["awaited"]


def after_a_wsgi_request(body):
    """What a worker does for an async view that has answered, with a check and a listener that use the ORM."""
    seen = set()

    async def view(request):
        await body(c, name)
        return HttpResponse()

    def noting(what):
        async def note(_):
            await acopy_note("nothing", "")
            seen.add(what)

        return note

    name = route(view)
    with coordinator(name, on_event=noting("event"), checks=[noting("check")]) as c:
        assert Client().get(f"/{name}").status_code == 200
        seen.clear()
        until(lambda: "event" in seen, step=c.recover, within=15)
        return c.receipt(name).state, notes(name), sorted(seen)


@case
def a_worker_releases_and_probes_after_a_wsgi_request():
    async def body(c, name):
        async with c.saga(name) as s:
            await staged(name)
            await reply_lost(name)
            s.commit_later(600)

    assert after_a_wsgi_request(body) == ("committed", ["probed", "staged"], ["check", "event"])


@case
def a_worker_undoes_after_a_wsgi_request():
    async def body(c, name):
        async with c.saga(name) as s:
            await awaited(name)
            s.suspend(0.01)

    assert after_a_wsgi_request(body) == ("aborted", ["awaited", "undone"], ["event"])


@case
def a_worker_runs_what_a_wsgi_request_enqueued():
    def enqueue():
        with transaction.atomic():
            c.saga("call").enqueue(connection, staged, name)
            c.saga("flow").enqueue(connection, flow, name)

    async def view(request):
        await sync_to_async(enqueue)()
        return HttpResponse()

    name = route(view)
    with Coordinator(URL, [staged, awaited], workflows=[flow], background=False) as c:
        assert Client().get(f"/{name}").status_code == 200
        c.recover()
    assert notes(name) == ["awaited", "body", "staged"]


@case
def async_effects_are_in_their_callers_transaction():
    assert in_atomic("async", calling(awaited, staged)) == ["awaited", "staged"]


@case
def a_requests_variables_are_freed():
    user, alive = ContextVar("user"), weakref.WeakSet()

    def request():
        user.set(it := threading.Event())
        alive.add(it)
        assert in_atomic("freed", calling(timed)) == ["on_commit", "timed"]

    copy_context().run(request)
    until(lambda: not alive, step=gc.collect, within=15)


@case
def effects_with_a_timeout_are_in_their_callers_transaction():
    assert in_atomic("timed", calling(timed, own_loop)) == ["on_commit", "own_loop", "timed"]


@case
def undos_are_in_their_callers_transaction():
    def body(c, name):
        with suppress(KeyError), c.saga() as s:
            with s.branch("a"):
                hold(name)
            with s.branch("b"):
                s.call(awaited, name)
            raise KeyError

    assert in_atomic("undos", body) == ["awaited", "released", "undone"]


@case
def so_are_releases_that_could_go_side_by_side():
    @effect(writes="inbox:{to}")
    def send(name: str, to: str) -> None:
        copy_note(name, f":{to}")
        sent.append(to)

    sent = []
    with coordinator("releases", send) as c, transaction.atomic():
        insert("releases")
        with c.saga():
            for to in "abcd":
                send("releases", to)
    assert sent == notes("releases") == list("abcd")


@case
def an_interrupted_undo_in_a_transaction_leaves_the_rest_to_workers():
    undone, interruptions = [], [KeyboardInterrupt()]

    @effect
    def book(name: str) -> None: ...

    @book.compensate(idempotent=True)
    def cancel(call: Call) -> None:
        if interruptions:
            raise interruptions.pop()
        undone.append(call.args["name"])

    with coordinator("interrupted", book) as c:
        with transaction.atomic(), suppress(KeyboardInterrupt), c.saga("it") as s:
            for name in "ab":
                with s.branch(name):
                    book(name)
            raise KeyError
        until(lambda: c.receipt("it").state == "aborted", step=c.recover, within=15)
    assert sorted(undone) == ["a", "b"]


@case
def async_workflows_are_in_their_callers_transaction():
    assert in_atomic("flow", running(flow)) == ["awaited", "body"]
    assert in_atomic("mixed", running(mixed_flow)) == ["own_loop"]


@case
def a_call_that_times_out_loses_the_transaction():
    inside, go_on, ended = threading.Event(), threading.Event(), Future()

    @effect(stageable=False, timeout=1, wait=0)
    def hangs(name: str) -> None:
        try:
            with transaction.atomic():
                copy_note(name, ":half")
                inside.set()
                go_on.wait(60)
                insert(f"{name}:late")
        except Exception as error:
            ended.set_result(str(error))
            raise
        ended.set_result("it went on")

    def body(c, name):
        with suppress(SagaError), c.saga() as s:
            s.call(hangs, name)
        assert inside.is_set()
        go_on.set()
        assert "lost that connection" in ended.result(60)

    assert in_atomic("hangs", body, hangs) == []


def outcome(fn):
    """A case that hangs is left on its thread."""
    ended = Future()

    def run():
        try:
            ended.set_result(fn())
        except Exception:
            ended.set_result(traceback.format_exc())

    threading.Thread(target=run, daemon=True).start()
    try:
        return ended.result(30)
    except TimeoutError:
        return "it hung"


if __name__ == "__main__":
    URL, JOURNAL = sys.argv[1:3]
    parts = make_url(URL)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database, "USER": parts.username}
    database |= {"PASSWORD": parts.password, "HOST": parts.host, "PORT": parts.port}
    settings.configure(DATABASES={"default": database}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["testserver"])
    django.setup()
    connection.cursor().execute("CREATE TABLE notes (name text)")
    print(json.dumps({name: outcome(CASES[name]) for name in sys.argv[3:] or CASES}), flush=True)
    os._exit(0)
