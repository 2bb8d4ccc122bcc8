"""Old and new processes side by side on one journal, with kills. The ledger is the judge."""

import multiprocessing
import time

import pytest

from . import shop
from .versions import both_stores, is_parked


class Process:
    def __init__(self, *args):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([shop.__name__, "saga.stores.postgres", "saga.stores.sqlite"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=shop.serve, args=(*args, theirs))
        self._process.start()
        theirs.close()

    def request(self, *args, **kwargs):
        self._pipe.send((args, kwargs))
        assert self._pipe.poll(60)
        try:
            return self._pipe.recv()
        except EOFError:
            return "killed"

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


@pytest.fixture
def ledger(tmp_path):
    return shop.Ledger(tmp_path / "ledger.db")


@pytest.fixture
def start(url, ledger):
    started = []

    def start(version, *, worker=False):
        started.append(Process(version, url, ledger, worker))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@both_stores
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")], ids=["forward", "rolled back"])
def test_a_rolling_deploy(make, start, ledger, first, second):
    journal, order = make(), ["charge", "notify"]
    journal.recover()
    one, other, _worker = start(first), start(second), start(second, worker=True)
    language = {"old": "en", "new": "fr"}

    # A retry of a finished request, and a repeat under its business key, reach the other version.
    assert one.request("1", "1", order) == other.request("1", "1", order) == "committed"
    assert other.request("1 again", "1", ["charge"]) == "committed"
    journal.prune(0)
    assert other.request("1 once more", "1", ["charge"]) == "committed"
    expected = [("charge 1", first), (f"notify 1 {language[first]}", first)]

    # Work is left for a worker, and callers are killed: within a call, and before their undos.
    one.request("2", "2", ["notify"], later=True)
    one.request("3", "3", ["charge", "refund"], later=True)
    assert one.request("4", "4", ["notify", "die in charge", "charge"]) == "killed"
    assert start(first).request("5", "5", ["charge", "notify", "die"], resume_within=0.01) == "killed"
    assert start(first).request("6", "6", ["reserve", "charge", "die"], resume_within=0.01) == "killed"
    assert other.request("4", "4", ["notify", "charge"]) == "committed"

    eventually(lambda: [journal.receipt(id).state for id in "25"] == ["committed", "aborted"])
    eventually(lambda: all(is_parked(journal.receipt(id)) for id in "36"))
    expected += [(f"charge {id}", first) for id in "3456"] + [("reserve 6", first), ("void 5", second)]
    expected += [(f"notify {id} {language[first]}", second) for id in "24"]
    assert sorted(ledger.entries()) == sorted(expected)

    # The parked sagas finish, with nobody's help, once a worker that they fit is there.
    start(first, worker=True)
    eventually(lambda: [journal.receipt(id).state for id in "36"] == ["committed", "aborted"])
    expected += [("refund 3 500", first), ("void 6", first), ("release hat", first)]
    assert sorted(ledger.entries()) == sorted(expected)
    assert not any(journal.receipt(id).needs_attention for id in "23456")
