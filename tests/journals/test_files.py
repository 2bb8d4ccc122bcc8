"""The files that users of a release keep in their own repositories still mean the same."""

import json
import sys
from pathlib import Path

import pytest

from saga import Coordinator, Rejected
from saga.mcp import load

from . import DATA, RELEASE, saga_command


def test_tested_promises_stay_tested(tmp_path):
    app = tmp_path / "app.py"
    url = f"sqlite:///{tmp_path / 'saga.db'}"
    app.write_text(f"from tests.journals import shop\nit = shop.coordinator({url!r}, None, [shop.charge])\n")
    results = DATA / RELEASE / "saga-contracts.json"
    checked = saga_command("check", f"{app}:it", "--results", results, "--require-tested", "--json")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    (charge,) = json.loads(checked.stdout)["effects"]
    assert {name: it["status"] for name, it in charge["promises"].items()} == dict.fromkeys(
        ["idempotent", "undo", "undo.idempotent"], "tested"
    )


def test_the_contract_file_still_governs_its_server(tmp_path, monkeypatch):
    ledger = tmp_path / "ledger.txt"
    for name, value in {
        "PYTHON": sys.executable,
        "HOTEL": Path(__file__).with_name("hotel.py"),
        "LEDGER": ledger,
    }.items():
        monkeypatch.setenv(name, str(value))
    with (
        load(DATA / RELEASE / "saga.toml") as tools,
        Coordinator(f"sqlite:///{tmp_path / 'saga.db'}", tools.values(), background=False) as coordinator,
        pytest.raises(Rejected, match="No such room"),
        coordinator.saga() as s,
    ):
        s.call(tools["book"], room=101)
        s.call(tools["book"], room=0)
    assert (s.receipt.state, [it.state for it in s.receipt.operations]) == ("aborted", ["compensated", "failed"])
    assert ledger.read_text().splitlines() == ["book 101", "cancel 1"]
