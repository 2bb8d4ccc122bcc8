"""`saga check --journal`."""

import json
import sqlite3
from contextlib import closing

import pytest

from saga import effect
from saga._admin import parked
from tests.upgrades.conftest import LaterRelease

from .versions import both_stores

APP = """
from saga import Coordinator, effect

@effect
def refund(charge: str, {amount}: int | None = None) -> None: ...

@effect(stageable=False)
def charge(cents: int) -> None: ...

{undo}
coordinator = Coordinator({url!r}, effects=[refund, charge])
"""


@pytest.fixture
def check(saga_command, tmp_path, url):
    (tmp_path / "old.py").write_text(APP.format(url=url, amount="amount", undo="charge.compensate(lambda c, r: None)"))
    (tmp_path / "new.py").write_text(APP.format(url=url, amount="cents", undo=""))
    return lambda version, *words: saga_command("check", f"{version}:coordinator", "--journal", *words)


@both_stores
def test_it_lists_what_the_code_would_park_and_writes_nothing(check, make, url, monkeypatch):
    monkeypatch.setattr(parked, "_PAGE", 3)
    monkeypatch.setattr(parked, "_AT_ONCE", 2)
    refund = effect(lambda charge, amount=None: None, name="refund")
    charge = effect(lambda cents: None, name="charge")
    charge.compensate(lambda call, result: None)
    coordinator = make([refund, charge])
    with coordinator.saga("settled"):
        refund("ch_1", 500)
    calls = {"whole": lambda: refund("ch_1"), "part": lambda: refund("ch_1", 500), "charged": lambda: charge(900)}
    for id, call in [*calls.items(), ("later", calls["part"])]:
        with coordinator.saga(id) as s:
            call()
            s.commit_later(600) if id == "later" else s.suspend(600)
    rows = LaterRelease(url).rows()

    fits, text, as_json = check("old"), check("new"), check("new", "--json")
    assert (fits.exit_code, text.exit_code, as_json.exit_code) == (0, 3, 3)
    assert "would park 0 of 4 live sagas" in fits.stdout and "would park 3 of 4 live sagas" in text.stdout
    assert "part (open): " in text.stdout and "the argument amount is unknown here" in text.stdout
    found = json.loads(as_json.stdout)
    assert {it["id"]: it["needs"] for it in found["parked"]} == {
        "part": "refund",
        "charged": "charge",
        "later": "refund",
    }
    assert found["live"] == 4 and "ch_1" not in text.output + as_json.output
    assert LaterRelease(url).rows() == rows


@both_stores
def test_it_makes_no_journal(check, tmp_path):
    for _ in range(2):
        result = check("new")
        assert result.exit_code == 2 and "there is no journal" in result.stderr
    assert not (tmp_path / "saga.db").exists()


def test_it_migrates_none(check, make, tmp_path):
    make().recover()
    with closing(sqlite3.connect(tmp_path / "saga.db", isolation_level=None)) as db:
        db.execute("UPDATE saga_version SET version_num = '0001'")
        result = check("new")
        assert result.exit_code == 2 and "saga migrate" in result.stderr
        assert db.execute("SELECT version_num FROM saga_version").fetchall() == [("0001",)]
