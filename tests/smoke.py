"""A short tour of the installed wheel. `make smoke` runs it, on the oldest and the newest versions."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import BaseModel

import saga
from saga import Call, effect
from saga.stores import once

DIES_IN_A_CALL = """
import os, signal, sys
from saga import Coordinator, effect

@effect(name="charge", idempotent=True)
def charge(order: dict) -> dict:
    os.kill(os.getpid(), signal.SIGKILL)

charge.compensate(lambda call, result: None, idempotent=True)

with Coordinator(sys.argv[1], [charge], lease=1).saga("crashed", resume_within=0.1):
    charge({"cents": 900})
"""


class Order(BaseModel):
    cents: int


@effect(idempotent=True, writes="account")
def charge(call: Call, order: Order) -> Order:
    call.deps.append(("charge", order))
    return order


@charge.compensate(idempotent=True)
def refund(call: Call, result: Order) -> None:
    call.deps.append(("refund", result))


@effect(open_world=True)
async def mail(call: Call, cents: int) -> None:
    call.deps.append(("mail", cents))


@pytest.fixture
def sent():
    return []


@pytest.fixture
def shop(make, sent):
    return lambda **options: make([charge, mail], deps=lambda: sent, **options)


def command(*words, status=0):
    done = subprocess.run([Path(sys.executable).with_name("saga"), *words], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_what_is_under_test_is_the_wheel():
    assert Path(saga.__file__).is_relative_to(sys.prefix)


if os.environ.get("SMOKE_RESOLUTION") == "lowest-direct":

    def test_each_dependency_is_at_its_floor():
        declared = map(Requirement, metadata.requires("staged-saga"))
        wanted = [it for it in declared if not it.marker or it.marker.evaluate({"extra": "otel"})]
        floors = {it.name: Version(bound.version) for it in wanted for bound in it.specifier if bound.operator == ">="}
        assert {it.name: Version(metadata.version(it.name)) for it in wanted} == floors

    def test_telemetry_needs_only_the_api(shop):
        from saga.otel import OpenTelemetry

        with shop(telemetry=OpenTelemetry()).saga() as s:
            charge(Order(cents=900))
        assert s.receipt.state == "committed"


def test_a_sync_saga_commits(shop, sent):
    with shop().saga() as s:
        s.call(mail, charge({"cents": 900}).ref("cents"))
    assert (s.receipt.state, sent) == ("committed", [("charge", Order(cents=900)), ("mail", 900)])


def test_an_async_saga_aborts(shop, sent):
    async def plan():
        async with shop().saga():
            await mail(900)
            charge(Order(cents=900))
            raise LookupError("out of stock")

    with pytest.raises(LookupError, match="out of stock"):
        asyncio.run(plan())
    assert sent == [("charge", Order(cents=900)), ("refund", Order(cents=900))]


def test_a_killed_saga_is_recovered(shop, sent, url, tmp_path):
    assert subprocess.run([sys.executable, "-c", DIES_IN_A_CALL, url], cwd=tmp_path).returncode == -signal.SIGKILL
    coordinator, deadline = shop(), time.monotonic() + 30
    while coordinator.receipt("crashed").state != "aborted" and time.monotonic() < deadline:
        coordinator.recover()
        time.sleep(0.05)
    assert coordinator.receipt("crashed").state == "aborted"
    assert sent == [("charge", Order(cents=900)), ("refund", Order(cents=900))]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_the_journal_keeps_to_its_schema(shop, url):
    with shop(schema="Our sagas").saga("order"):
        charge(Order(cents=900))
    assert "committed" in command("show", "order", "--database", url, "--schema", "Our sagas")
    with psycopg.connect(url) as connection:
        found = connection.execute("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'saga%'")
        assert found.fetchall() == [("Our sagas",)]


def test_help_and_usage_errors_are_shown():
    assert "migrate" in command("--help")
    assert "--result" in command("resolve", "--help")
    assert "Missing argument" in command("show", status=2)


def test_commands_make_and_read_a_journal(shop, url):
    assert "Created the journal" in command("migrate", "--database", url)
    with shop(migrate=False).saga("order"):
        charge(Order(cents=900))
    assert "committed" in command("list", "--database", url)
    assert json.loads(command("show", "order", "--json", "--database", url))["state"] == "committed"


def test_a_service_runs_a_token_once(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as db:
        once.create_table(db)
        assert [once.run(db, "token", {}, lambda db, n=n: n) for n in (1, 2)] == [1, 1]
        assert once.expire(db, 3600) == 0
