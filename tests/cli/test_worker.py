"""`saga worker` as real processes under real signals, judged by the ledger of a stand-in service."""

import os
import runpy
import signal
import sys
from collections import Counter

import pytest

from benchmarks import service
from saga._cli import app
from tests.settling.children import Children, exit_code
from tests.settling.world import until

# The lease is far longer than any wait here, so a saga that moves between workers was released.
APP = """
import os, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.service import Client
from saga import Call, Coordinator, effect

here = Path(__file__).parent


@effect(open_world=True)
def send(call: Call, name: str, gate: str = "") -> str:
    Client({port}).write(name, "send", dict(pid=os.getpid()))
    while gate and not (here / gate).exists():
        if gate == "pool":
            ThreadPoolExecutor().submit(time.sleep, 600).result()
        time.sleep(0.01)
    return name


if __name__ == "shop":
    coordinator = Coordinator({url!r}, [send], lease=600, background={background})
"""


def serve(folder, log, words):
    os.chdir(folder)
    sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    app(["worker", "shop:coordinator", *words])


class Shop:
    def __init__(self, folder, url, make, client, children):
        self.folder, self.url, self.client, self.children, self.logs = folder, url, client, children, {}
        self.write(background=False)
        self.send = runpy.run_path(str(folder / "shop.py"))["send"]
        self.coordinator = make([self.send])

    def write(self, background):
        (self.folder / "shop.py").write_text(APP.format(port=self.client.port, url=self.url, background=background))

    def order(self, id, *sends):
        with self.coordinator.saga(id) as s:
            for arguments in sends or [(id,)]:
                self.send(*arguments)
            s.commit_later(600)

    def worker(self, *words):
        log = self.folder / f"worker-{len(self.logs)}.log"
        log.touch()
        process = self.children.start(serve, self.folder, log, words)
        self.logs[process] = log
        return process

    def said(self, process):
        return self.logs[process].read_text()

    def sent(self):
        return [entry.intention for entry in self.client.ledger()]

    def senders(self):
        return [entry.args["pid"] for entry in self.client.ledger()]

    def open(self, gate):
        (self.folder / gate).touch()

    def committed(self, *ids):
        return all(self.coordinator.receipt(id).state == "committed" for id in ids)

    def drain(self, process, number=signal.SIGTERM):
        os.kill(process.pid, number)
        until(lambda: "draining" in self.said(process))


@pytest.fixture
def shop(tmp_path, url, make):
    with service.start() as client, Children() as children:
        yield Shop(tmp_path, url, make, client, children)


on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def test_two_workers_share_the_work_and_repeat_none(shop):
    shop.write(background=True)  # the coordinator's own worker would take 64 at once
    ids = [f"order-{n}" for n in range(30)]
    for id in ids:
        shop.order(id, (id, "gate"))
    first, second = shop.worker("--concurrency", "3"), shop.worker("--concurrency", "2")
    until(lambda: len(shop.sent()) >= 5)
    assert Counter(shop.senders()) == {first.pid: 3, second.pid: 2}
    shop.open("gate")
    until(lambda: shop.committed(*ids))
    assert sorted(shop.sent()) == sorted(ids)


@on_sqlite
def test_a_slow_tool_holds_up_no_others(shop):
    shop.order("slow", ("slow", "never"))
    shop.worker("--concurrency", "2")
    until(shop.sent)
    ids = [f"quick-{n}" for n in range(5)]
    for id in ids:
        shop.order(id)
    until(lambda: shop.committed(*ids))
    assert shop.coordinator.receipt("slow").state == "committing"
    assert sorted(shop.sent()) == [*ids, "slow"]


def test_sigterm_finishes_the_call_in_flight_and_hands_over_the_rest(shop):
    names = [f"part-{n}" for n in range(20)]
    shop.order("long", *[(name, "gate" * (name == "part-2")) for name in names])
    first = shop.worker()
    until(lambda: len(shop.sent()) == 3)
    shop.drain(first)
    shop.order("new")
    assert first.is_alive()
    shop.open("gate")
    assert exit_code(first) == 0
    assert shop.sent() == names[:3]
    assert [op.state for op in shop.coordinator.receipt("long").operations] == ["confirmed"] * 3 + ["staged"] * 17

    second = shop.worker()
    until(lambda: shop.committed("long", "new"))
    assert sorted(shop.sent()) == sorted([*names, "new"])
    assert shop.senders()[3:] == [second.pid] * 18
    shop.drain(second, signal.SIGINT)
    assert exit_code(second) == 0
    assert "Traceback" not in shop.said(first) + shop.said(second)


@on_sqlite
def test_a_call_that_outlasts_the_drain_is_named_and_keeps_its_lease(shop):
    shop.order("stuck", ("stuck", "pool"))
    worker = shop.worker("--drain", "0.1")
    until(shop.sent)
    shop.drain(worker)
    assert exit_code(worker) == 1
    assert "still at work after 0.1 s on 'stuck'" in shop.said(worker)
    assert shop.coordinator.recover() == 0
    assert shop.sent() == ["stuck"]


@on_sqlite
def test_a_second_signal_exits_at_once(shop):
    shop.order("stuck", ("stuck", "never"))
    worker = shop.worker("--drain", "1h")
    until(shop.sent)
    shop.drain(worker, signal.SIGINT)
    os.kill(worker.pid, signal.SIGINT)
    assert exit_code(worker) == 130


@on_sqlite
def test_it_waits_for_a_journal_and_creates_none(shop):
    stopped, patient = shop.worker(), shop.worker()
    until(lambda: all("there is no journal" in shop.said(it) for it in (stopped, patient)))
    stopped.terminate()
    assert exit_code(stopped) == 0
    assert not (shop.folder / "saga.db").exists()
    shop.order("first")
    until(lambda: shop.committed("first"))
    assert shop.senders() == [patient.pid]
