"""The demo, judged by what its services recorded."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from saga._cli import app
from saga._demo import display, scenes
from saga._demo.services import Services

LOST_REPLY, QUEUED, DROPPED, KILLED = scenes.SCENES
TRIP = "flight booked, hotel booked, payment charged, email sent"


def ledger(take):
    return ", ".join(f"{record.service} {record.status}" for record in take.ledger)


@pytest.mark.parametrize(
    ("scene", "recorded", "finding"),
    [
        (LOST_REPLY, "flight booked, hotel booked, payment charged, payment charged, email sent", "2 payments"),
        (QUEUED, "flight booked, hotel booked, payment declined, email sent", "no payment"),
        (DROPPED, "flight booked, hotel held, payment charged, email sent", "half a trip"),
        (KILLED, f"flight booked, hotel held, payment charged, {TRIP}", "2 flights, 2 hotels, 2 payments"),
    ],
    ids=[scene.title for scene in scenes.SCENES],
)
def test_each_fault_hurts_the_bare_agent(scene, recorded, finding, tmp_path):
    take = scenes.play(scene, tmp_path, in_saga=False)
    assert (ledger(take), take.finding) == (recorded, finding)


@pytest.mark.parametrize(
    ("scene", "recorded", "state"),
    [
        (LOST_REPLY, TRIP, "committed"),
        (QUEUED, "flight cancelled, hotel released, payment declined", "aborted"),
        (DROPPED, "flight cancelled, hotel released, payment refunded", "aborted"),
        (KILLED, TRIP, "committed"),
    ],
    ids=[scene.title for scene in scenes.SCENES],
)
def test_a_saga_leaves_a_whole_trip_or_nothing(scene, recorded, state, tmp_path):
    take = scenes.play(scene, tmp_path, in_saga=True)
    assert (ledger(take), take.receipt.state, take.receipt.needs_attention) == (recorded, state, False)
    assert (take.killed and take.killed.returncode) == (-signal.SIGKILL if scene is KILLED else None)


def test_the_command_prints_ledgers_and_receipts_and_leaves_sagas_to_look_at(tmp_path):
    home, temporary = tmp_path / "home", tmp_path / "odd name 100%41?"
    home.mkdir()
    temporary.mkdir()
    variables = {"TMPDIR": str(temporary), "PYTHONIOENCODING": "ascii", "COLUMNS": "80"}
    done = subprocess.run(
        [sys.executable, "-m", "saga", "demo"], cwd=home, env=os.environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
    assert ["payment", "$1,240 charged", "$1,240 refunded"] in rows
    assert ["result", "2 payments", "one whole trip"] in rows
    assert done.stdout.count("exit status -9") == 2
    assert (done.stdout.count(": committed"), done.stdout.count(": aborted")) == (2, 2)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["saga.db"]

    attention, console = (shlex.split(line) for line in done.stdout.splitlines()[-2:])
    assert console == [sys.executable, "-m", "saga", "console", *attention[-2:]]
    assert "wire_deposit is unknown" in CliRunner().invoke(app, attention[3:]).stdout
    assert "pay_goodwill waits" in CliRunner().invoke(app, ["approvals", *attention[-2:]]).stdout
    assert CliRunner().invoke(app, ["list", *attention[-2:]]).stdout.count("trip-") == 6


def test_the_command_fails_if_a_ledger_contradicts_the_receipt(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(display, "SCENES", [DROPPED])
    monkeypatch.setattr(Services, "update", lambda self, id, status: self.ledger[id])  # says yes, and does nothing
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 1
    assert "In a saga: in 0 of 1" in result.output
