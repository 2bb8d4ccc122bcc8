"""A task runner's time limit is an interruption. It is raised here by Celery's own handler, from a real signal."""

import asyncio
import signal
import threading
from contextlib import suppress
from itertools import count

import pytest
from billiard.pool import soft_timeout_sighandler
from celery.exceptions import SoftTimeLimitExceeded
from sqlalchemy import text

from saga import Call, NotSent, Pending, Retry, effect
from saga._engine.core.execution import Execution
from tests.settling.world import raises, recovered, states, until


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGUSR1, soft_timeout_sighandler)
    yield
    signal.signal(signal.SIGUSR1, before)


def strike():
    """The limit, at this very point if this is the main thread, and otherwise wherever that is."""
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def once(action=strike):
    calls = count()
    return lambda *_: None if next(calls) else action()


def wrapped():
    try:
        strike()
    except Exception:
        raise NotSent("any trouble is taken for a failure to connect") from None


def as_text():
    try:
        strike()
    except Exception as error:
        return f"Error: {error}"


class JobTimeoutException(Exception):
    """Our stand-in for RQ's, which is known by its name."""


def as_rq():
    raise JobTimeoutException


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("how", [strike, wrapped, as_text, as_rq])
def test_in_a_tool_it_is_not_retried_and_reaches_the_task(make, world, how, staged, awaited):
    def mail(call: Call):
        return world.serve("mail", call, None, keeps_keys=True)

    async def amail(call: Call):
        return mail(call)

    retry = Retry(backoff=0.2)
    tool = effect(amail if awaited else mail, name="mail", idempotent=True, stageable=staged, wait=1, retry=retry)
    world.after["mail"] = once(how)
    coordinator = make([tool])

    async def plan():
        async with coordinator.saga("s"):
            await tool()

    with pytest.raises(JobTimeoutException if how is as_rq else SoftTimeLimitExceeded):
        if awaited:
            asyncio.run(plan())
        else:
            with coordinator.saga("s"):
                tool()
    assert world.requests == ["mail"]
    assert states(coordinator.receipt("s")) == {"mail": "unknown"}
    if staged:  # past the point of no return, so a worker finishes it
        recovered(coordinator, "s", "committed")
        assert world.ledger == ["mail"]


def test_a_tool_sees_it_as_it_is_and_may_go_on(make):
    @effect(stageable=False)
    def crawl() -> str:
        try:
            strike()
        except SoftTimeLimitExceeded:
            return "as far as it got"

    with make([crawl]).saga():
        assert crawl().value == "as far as it got"


@pytest.mark.parametrize("where", ["probe", "snapshot", "preview", "classify", "pause", "on_event", "check", "invoke"])
def test_wherever_it_lands_it_reaches_the_task(make, world, monkeypatch, where):
    striking = once()

    def at(place, answer=None):
        return lambda *_: (striking() if place == where else None) or answer

    pay = world.tool("pay", idempotent=True, undo={"idempotent": True}, probe=True, classify=at("classify"))
    pay.snapshot(lambda call: at("snapshot")())
    pay.preview(lambda call: at("preview")())
    world.before["pay"], world.before["probe pay"] = at("invoke"), at("probe")
    world.after["pay"] = once(lambda: Pending("job"))
    if where == "pause":
        wait, main, paused = threading.Event.wait, threading.current_thread(), []
        world.before["probe pay"] = lambda call: None if paused else Pending()

        def waiting(event, timeout=None):
            if timeout is not None and threading.current_thread() is main:
                paused.append(striking())
            return wait(event, timeout)

        monkeypatch.setattr(threading.Event, "wait", waiting)
    coordinator = make([pay], on_event=lambda event: at("on_event")(), checks=[lambda plan: at("check")()])
    with pytest.raises(SoftTimeLimitExceeded), coordinator.saga("s") as s:
        s.invoke("pay", {}) if where == "invoke" else pay()
    recovered(coordinator, "s", "committed" if where == "on_event" else "aborted")
    assert world.ledger == {"on_event": ["pay"], "snapshot": [], "preview": []}.get(where, ["pay", "undo pay"])


def test_in_a_transactional_effect_it_rolls_back(make):
    @effect(transactional=True, stageable=False)
    def save(call: Call) -> None:
        call.connection.execute(text("CREATE TABLE orders (id int)"))
        strike()

    @effect(transactional=True, read_only=True)
    def tables(call: Call) -> int:
        return call.connection.scalar(text("SELECT count(*) FROM sqlite_master WHERE name = 'orders'"))

    coordinator = make([save, tables])
    with pytest.raises(SoftTimeLimitExceeded), coordinator.saga("s"):
        save()
    with coordinator.saga():
        assert tables().value == 0


@pytest.mark.parametrize("point", ["record", "write"])
def test_at_each_event_and_each_write_the_saga_still_settles(make, world, monkeypatch, point):
    pay = world.tool("pay", idempotent=True, undo={"idempotent": True})
    mail = world.tool("mail", idempotent=True, open_world=True)
    coordinator = make([pay, mail], lease=600)
    runtime = coordinator._runtime
    owner, left = Execution if point == "record" else type(runtime.store), [-1]
    real = getattr(owner, point)

    def counted(*args, **kwargs):
        answer = real(*args, **kwargs)
        if threading.current_thread() is threading.main_thread():
            left[0] -= 1
            if left[0] == 0:
                strike()
        return answer

    monkeypatch.setattr(owner, point, counted)
    for n in count(1):
        id, left[0], struck = f"s{n}", n, True
        with suppress(SoftTimeLimitExceeded):
            with coordinator.saga(id, resume_within=0.01):
                pay(), mail()
            struck = False
        assert struck == (left[0] <= 0), "the limit was swallowed"
        left[0] = -1
        until(lambda: coordinator.receipt(id).state in ("committed", "aborted"), 10, coordinator.recover)  # noqa: B023
        ends = [["pay", "mail"]] if coordinator.receipt(id).state == "committed" else [[], ["pay", "undo pay"]]
        assert world.of(id) in ends
        if not struck:
            break
    assert n > 3
    until(lambda: not runtime.live)


def test_a_write_is_interrupted_only_once_it_is_blocked(make, world, monkeypatch):
    pay = world.tool("pay", stageable=False)
    coordinator, steps = make([pay]), []
    store = type(coordinator._runtime.store)
    write = store.write

    def hanging(*args):
        if not steps and threading.current_thread() is threading.main_thread():
            strike()
            steps.append("not at once")
            threading.Event().wait(60)
            steps.append("never interrupted")
        return write(*args)

    with pytest.raises(SoftTimeLimitExceeded), coordinator.saga("s"):
        monkeypatch.setattr(store, "write", hanging)
        pay()
    assert steps == ["not at once"] and world.requests == []
    recovered(coordinator, "s", "aborted")


def test_a_saga_that_it_meets_on_entry_is_not_left_held(make, monkeypatch):
    coordinator, begin = make(), Execution.begin
    monkeypatch.setattr(Execution, "begin", lambda *args: (begin(*args), strike())[0])
    with pytest.raises(SoftTimeLimitExceeded), coordinator.saga():
        pytest.fail("the block was entered")
    until(lambda: not coordinator._runtime.live, 10)


def test_a_task_may_clean_up_with_another_saga(make, world):
    tidy = world.tool("tidy", idempotent=True, stageable=False)
    world.after["tidy"] = raises(ConnectionError("lost"), times=1)
    try:
        strike()
    except SoftTimeLimitExceeded:
        with make([tidy]).saga():
            tidy()
    assert world.requests == ["tidy", "tidy"]


def test_on_a_workers_thread_it_is_another_tasks_and_an_ordinary_error(make, world, caplog):
    mail = world.tool("mail", idempotent=True)
    world.after["mail"] = raises(SoftTimeLimitExceeded(), times=1)  # as `AsyncResult.get` does
    coordinator = make([mail], background=True)
    with coordinator.saga("s") as s:
        mail()
        s.commit_later(60)
    until(lambda: coordinator.receipt("s").state == "committed")
    assert "stopped" not in caplog.text
