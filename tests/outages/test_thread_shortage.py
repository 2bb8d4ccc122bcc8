"""The process is at its limit on threads."""

import asyncio
import threading

import pytest

from saga import NotSent, Retry, effect
from saga._threads import NoThread, Threads
from tests.settling.world import until


class Limit:
    def __init__(self):
        self.names, self.refused = (), []


@pytest.fixture
def limit(monkeypatch):
    """No thread starts whose name begins with one of `limit.names`."""
    limit, start = Limit(), threading.Thread.start

    def limited(thread):
        if thread.name.startswith(limit.names):
            limit.refused.append(thread.name)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    return limit


def test_a_job_that_was_refused_never_runs_and_one_that_was_kept_does(limit):
    threads, ran = Threads(), []
    limit.names = ("saga",)
    with pytest.raises(NoThread):
        threads.submit(lambda: ran.append("refused"))
    kept = threads.submit_or_keep(lambda: ran.append("kept"))
    threads.retry()
    limit.names = ()
    threads.retry()
    kept.result(45)
    threads.submit(lambda: ran.append("next")).result(45)
    assert ran == ["kept", "next"]


def test_a_limited_pool_runs_every_job_on_its_few_threads():
    threads, go = Threads(3), threading.Event()
    futures = [threads.submit(lambda: go.wait() and threading.get_ident()) for _ in range(50)]
    go.set()
    assert len({future.result(45) for future in futures}) <= 3


def test_a_burst_of_async_queries_shares_a_few_threads(make, monkeypatch):
    coordinator, threads, go = make(), set(), threading.Event()
    with coordinator.saga("s"):
        pass
    store = coordinator._runtime.store
    load = store.load
    monkeypatch.setattr(store, "load", lambda *args: (threads.add(threading.get_ident()), go.wait(45), load(*args))[2])

    async def again():
        async with coordinator.saga("s") as s:
            pass
        return s.receipt

    async def burst():
        asyncio.get_running_loop().call_later(0.1, go.set)
        return await asyncio.gather(*(again() for _ in range(100)))

    assert {receipt.state for receipt in asyncio.run(burst())} == {"committed"}
    assert 1 <= len(threads) <= 16


@pytest.mark.parametrize("missing", ["saga-thread", "saga-loop", "saga-heartbeat"])
def test_a_tool_that_could_not_be_started_was_not_sent(make, limit, missing):
    sent = []

    def blocking() -> None:
        sent.append(1)

    async def awaited() -> None:
        sent.append(1)

    once = Retry(attempts=1)
    wire = effect(awaited if missing == "saga-loop" else blocking, stageable=False, timeout=45, retry=once)
    coordinator = make([wire])
    limit.names = (missing,)
    with pytest.raises(NotSent, match="cannot start a thread"), coordinator.saga() as s:
        s.call(wire)
    assert (s.receipt.state, s.receipt.needs_attention) == ("aborted", False)
    limit.names = ()
    with coordinator.saga() as s:
        s.call(wire)
    assert sent == [1]


def test_the_worker_gives_back_what_it_claimed_and_goes_on(make, limit):
    mails = []
    mail = effect(lambda to: mails.append(to), name="mail")
    front, worker = make([mail]), make([mail], lease=600, background=True)
    limit.names = ("saga",)
    with front.saga("s") as s:
        mail("ann")
        s.commit_later(600)
    until(lambda: (it := front._runtime.store.load("s")).epoch > 1 and not it.held)
    assert not mails
    limit.names = ()
    until(lambda: worker.receipt("s").state == "committed")
    assert mails == ["ann"]


def test_recover_works_in_its_callers_thread(make, limit):
    mails = []
    mail = effect(lambda to: mails.append(to), name="mail")
    coordinator = make([mail])
    for to in "abc":
        with coordinator.saga() as s:
            mail(to)
            s.commit_later(600)
    limit.names = ("saga-thread",)
    assert (coordinator.recover(), sorted(mails)) == (3, ["a", "b", "c"])


def test_undos_that_got_no_thread_go_out_when_there_is_one(make, limit):
    seats = set()
    take = effect(lambda seat: seats.add(seat), name="take")
    take.compensate(lambda call, result: seats.remove(call.args["seat"]))
    coordinator = make([take])

    def lift():
        until(lambda: len(limit.refused) > 3)
        limit.names = ()

    async def book():
        async with coordinator.saga() as s:
            await asyncio.gather(s.acall(take, "a"), s.acall(take, "b"))
            s.suspend(600)
        return s.id

    id = asyncio.run(book())
    threading.Thread(target=lift, daemon=True).start()
    limit.names = ("saga-thread",)
    assert (make([take]).abort(id).state, seats) == ("aborted", set())
    assert limit.refused
