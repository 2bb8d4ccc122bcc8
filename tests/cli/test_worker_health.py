"""`saga worker --health`, asked over loopback as a supervisor would."""

import os
import re
import runpy
import signal
import socket
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest
from sqlalchemy import create_engine, text
from typer.testing import CliRunner

from benchmarks import postgres, temporal
from saga import _worker
from saga._cli import app, health
from tests.missing import skip_or_fail
from tests.settling.children import Children, exit_code
from tests.settling.world import on_sqlite, until

APP = """
import time
from pathlib import Path
from saga import Coordinator, effect


@effect
def send() -> None:
    Path("sending").touch()
    while not Path("gate").exists():
        time.sleep(0.01)


coordinator = Coordinator({url!r}, [send], background=False)
"""


def serve(folder, words):
    """The limits are shortened, and a file makes the worker's loop hang or end."""
    os.chdir(folder)
    sys.stderr = open("log", "w", buffering=1)  # noqa: SIM115
    health.STUCK_AFTER = health._FRESH = 0.2
    _worker._STUCK_AFTER, _worker.POLL = 0.5, 0.05
    real = _worker.Worker._round

    def round(worker):
        while os.path.exists("hang"):
            threading.Event().wait(0.01)
        return sys.exit() if os.path.exists("end") else real(worker)

    _worker.Worker._round = round
    app(["worker", "shop:coordinator", "--health", "0", *words])


class Supervised:
    def __init__(self, folder, children, url, *words):
        (folder / "shop.py").write_text(APP.format(url=url))
        (log := folder / "log").touch()
        self.process = children.start(serve, folder, words)
        self.port = int(until(lambda: re.search(r"answered at http://127.0.0.1:(\d+)", log.read_text()))[1])

    def get(self, path):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode().strip().partition(":")[0]

    def becomes(self, state, live, ready):
        until(lambda: (self.get("/live"), self.get("/ready")) == ((live, state), (ready, state)))


@pytest.fixture
def supervise(tmp_path):
    with Children() as children:
        yield lambda url, *words: Supervised(tmp_path, children, url, *words)


def order(folder):
    shop = runpy.run_path(str(folder / "shop.py"))
    with shop["coordinator"] as coordinator, coordinator.saga() as s:
        shop["send"]()
        s.commit_later(600)


@on_sqlite
def test_it_is_truthful_from_start_to_stop(supervise, url, tmp_path):
    worker = supervise(url, "--concurrency", "1")
    worker.becomes("waiting for the journal", 200, 503)
    assert worker.get("/metrics")[0] == 404
    order(tmp_path)
    until((tmp_path / "sending").exists)
    worker.becomes("working", 200, 200)
    os.kill(worker.process.pid, signal.SIGTERM)
    worker.becomes("draining", 200, 503)
    (tmp_path / "gate").touch()
    assert exit_code(worker.process) == 0


@on_sqlite
def test_a_stuck_or_dead_loop_fails_it(supervise, url, make, tmp_path):
    make().recover()
    worker = supervise(url)
    (tmp_path / "hang").touch()
    worker.becomes("stuck", 503, 503)
    (tmp_path / "hang").unlink()
    worker.becomes("working", 200, 200)
    (tmp_path / "end").touch()
    worker.becomes("dead", 503, 503)


@on_sqlite
def test_an_outdated_worker_says_so_while_its_last_call_ends(supervise, url, tmp_path):
    worker = supervise(url)
    order(tmp_path)
    until((tmp_path / "sending").exists)
    with create_engine(url).begin() as connection:
        connection.execute(text("UPDATE saga_version SET version_num = '9999'"))
    worker.becomes("outdated", 503, 503)


def test_an_outage_is_no_reason_to_restart(supervise, postgres_binaries, tmp_path):
    with postgres.Cluster({"fsync": False}) as cluster:
        worker = supervise(cluster.url)
        order(tmp_path)
        worker.becomes("working", 200, 200)
        cluster.stop("immediate")
        (tmp_path / "hang").touch()  # as it would on a server that has vanished
        worker.becomes("waiting for the journal", 200, 503)
        for _ in range(100):
            assert worker.get("/live") == (200, "waiting for the journal")
        (tmp_path / "hang").unlink()
        cluster.start()
        worker.becomes("working", 200, 200)


@on_sqlite
def test_on_temporal(supervise, url, make):
    if temporal.find_binary() is None:
        skip_or_fail(f"the Temporal tests were NOT RUN: {temporal.HOW_TO_GET_ONE}")
    make().recover()
    with closing(temporal.Server()) as server:
        worker = supervise(url, "--temporal", server.address)
        worker.becomes("waiting for Temporal", 200, 503)
        server.start()
        worker.becomes("working", 200, 200)
        server.kill()
        worker.becomes("waiting for Temporal", 200, 503)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8081", ("127.0.0.1", 8081)),
        (" :8081 ", ("127.0.0.1", 8081)),
        ("0.0.0.0:8081", ("0.0.0.0", 8081)),
        ("[::1]:8081", ("::1", 8081)),
        ("http://localhost:8081/", ("localhost", 8081)),
    ],
)
def test_addresses_as_they_are_typed(typed, meant):
    assert health.address(typed) == meant


@pytest.mark.parametrize("typed", ["", "localhost", "99999", "-1", "ada:s3cret@localhost:80", "localhost:80/live"])
def test_a_bad_address_is_refused_before_the_application_is_loaded(typed):
    result = CliRunner().invoke(app, ["worker", "absent:coordinator", f"--health={typed}"])
    assert result.exit_code == 2 and "--health takes a port" in result.output and "s3cret" not in result.output


@on_sqlite
def test_a_port_that_is_taken_is_named(url, tmp_path):
    (tmp_path / "shop.py").write_text(APP.format(url=url))
    with socket.create_server(("127.0.0.1", 0)) as taken, Children() as children:
        assert children.run(serve, tmp_path, ["--health", str(taken.getsockname()[1])]) == 1
    assert "--health cannot listen on port" in (tmp_path / "log").read_text()
