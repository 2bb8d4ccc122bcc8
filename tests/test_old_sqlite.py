"""A SQLite that lacks the SQL we use is refused before anything is written."""

import sqlite3

import pytest
import sqlalchemy as sa

from saga import Coordinator, StoreError
from saga.stores import once


@pytest.fixture
def sqlite_is(monkeypatch):
    return lambda *version: monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", version)


def test_a_coordinator_refuses_it_at_once(sqlite_is, tmp_path):
    sqlite_is(3, 34, 1)
    with pytest.raises(StoreError, match=r"SQLite 3\.34\.1, and 3\.35 or later is needed\. Upgrade") as caught:
        Coordinator(f"sqlite:///{tmp_path / 'saga.db'}")
    assert not caught.value.transient
    assert not list(tmp_path.iterdir())


def test_once_refuses_it(sqlite_is):
    sqlite_is(3, 34, 1)
    with sa.create_engine("sqlite://").begin() as db, pytest.raises(StoreError, match=r"3\.35 or later"):
        once.create_table(db)


@pytest.mark.parametrize(("url", "version"), [("sqlite", (3, 35, 0)), ("postgres", (3, 34, 1))], indirect=["url"])
def test_the_minimum_is_enough_and_postgres_needs_none(sqlite_is, make, version):
    sqlite_is(*version)
    with make().saga() as s:
        pass
    assert s.receipt.state == "committed"
