"""Pins what the installed release stores, in a new folder of `data/`. Run it once, at the release: see README.md."""

import asyncio
import gzip
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from sqlalchemy import create_engine, text
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks import postgres, temporal
from saga import Pruned
from saga.stores import once
from saga.temporal import SagaPlugin
from saga.testing import check_contract
from tests.settling.children import Children, exit_code

from . import DATA, described, records, shop, store_of, stories
from .flows import Order


class Scene:
    """One story's view of the journal and of the service, whose ledger is a file so that it outlives a kill."""

    def __init__(self, url, journal, folder):
        self.url, self.journal, self.exits = url, journal, ExitStack()
        ledger = folder / "ledger.jsonl"
        self.service = shop.Service(records(ledger.read_text()), ledger)
        self.faults, self.coordinator = self.service.faults, self.open()
        self.engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        self.exits.callback(self.engine.dispose)

    def open(self, **options):
        codec = shop.CODEC if self.journal == "encrypted" else None
        return self.exits.enter_context(shop.coordinator(self.url, self.service, codec=codec, **options))

    def close(self):
        self.exits.close()


def play(story, *place):
    with closing(Scene(*place)) as scene:
        story(scene, story.id)


def serve(address, fatal, *place):
    """A Temporal worker. Its identity is given, since the default has the host's name."""

    async def run(coordinator):
        client = await Client.connect(address, identity="worker")
        plugins = [SagaPlugin(coordinator)]
        options = {"max_cached_workflows": 0, "debug_mode": True, "build_id": "pinned"}
        await Worker(client, task_queue="saga", workflows=[Order], plugins=plugins, **options).run()

    scene = Scene(*place)
    scene.faults.update({"after charge": stories.die} if fatal else {})
    asyncio.run(run(scene.open(lease=2)))


async def run_workflows(children, histories, url, journal, folder):
    """The first worker is killed in an activity, which Temporal then delivers again."""

    async def start(ending):
        return await client.start_workflow(Order.run, ending, id=f"workflow-{ending}", task_queue="saga")

    async def until(id, condition):
        while not condition(scene.coordinator.receipt(id)):
            await asyncio.sleep(0.1)

    with temporal.Server() as server, closing(Scene(url, journal, folder)) as scene:
        client = await Client.connect(server.address, identity="client")
        first = await start("commit")
        assert exit_code(children.start(serve, server.address, True, url, journal, folder)) == -signal.SIGKILL
        worker = children.start(serve, server.address, False, url, journal, folder)
        assert await first.result() == "committed"
        if journal == "plain":
            assert await (await start("abort")).result() == "aborted"
            hanging = await start("hang")
            await asyncio.sleep(4)
            await hanging.terminate()
            await until(hanging.id, lambda receipt: receipt.state == "aborted")
            with scene.coordinator.saga("settled-on-temporal") as s:
                s.suspend(3)
            await until(s.id, lambda receipt: receipt.state == "aborted")
        await asyncio.sleep(2)
        worker.kill()
        worker.join()
        found = [it async for it in client.list_workflows()] if histories else []
        for n, it in enumerate(sorted(found, key=lambda it: it.start_time)):
            history = await client.get_workflow_handle(it.id, run_id=it.run_id).fetch_history()
            line = {"id": it.id, "history": history.to_json_dict()}
            write_packed(histories / f"{journal}-{n}-{it.workflow_type}.json.gz", json.dumps(line).encode())


def write_packed(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0))


def dump(url):
    if store_of(url) == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            return "".join(f"{line}\n" for line in connection.iterdump())
    command = [postgres.find_binaries() / "pg_dump", "--no-owner", "--no-privileges", "--rows-per-insert=1000", url]
    script = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return re.sub(r"^(--.*|SET .*|SELECT pg_catalog.*|\\.*|)\n", "", script, flags=re.MULTILINE)


def export(url, journal):
    with tempfile.TemporaryDirectory() as scratch:
        codec = "shop.CODEC" if journal == "encrypted" else None
        app = Path(scratch, "app.py")
        app.write_text(f"from tests.journals import shop\nit = shop.coordinator({url!r}, None, codec={codec})\n")
        command = [sys.executable, "-m", "saga", "export", "--app", f"{app}:it"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def receipt(coordinator, id):
    try:
        return described(coordinator.receipt(id))
    except Pruned as error:
        return {"id": id, "state": error.state, "pruned": True}


def write_journal(children, url, journal, release):
    folder = release / f"{store_of(url)}-{journal}"
    folder.mkdir()
    (folder / "ledger.jsonl").touch()
    place = url, journal, folder

    def of(stage):
        return [it for it in stage if it.only_on in (None, store_of(url)) and (it.encrypted_too or journal == "plain")]

    with closing(Scene(*place)) as scene:
        with scene.engine.begin() as connection:
            connection.execute(text("CREATE TABLE books (saga text, cents integer)"))
            once.create_table(connection)
            once.run(connection, "ran", ["charge", 900], lambda _: shop.VALUES, scope="client-1")
            once.undo(connection, "undone-early", lambda *_: None, scope="client-1")
        for story in of(stories.PRUNED):
            play(story, *place)
        asyncio.run(run_workflows(children, store_of(url) == "postgres" and release / "temporal", *place))
        for story in of(stories.WORKED_ON):
            play(story, *place)
    with closing(Scene(*place)) as scene:
        for _ in range(3):
            scene.open(checks=[shop.budget]).recover()
            time.sleep(0.3)
        for story in of(stories.LEFT):
            play(story, *place)
        for story in of(stories.KILLED):
            assert children.run(play, story, *place) == -signal.SIGKILL, story.id
        script, trail = dump(url), export(url, journal)
        ids = sorted(it["saga"] for it in records(trail) if it["record"] == "saga")
        lines = (json.dumps(receipt(scene.coordinator, id), separators=(",", ":")) + "\n" for id in ids)
        (folder / "receipts.jsonl").write_text("".join(lines))
        assert dump(url) == script, "reading changed the journal"
    (folder / "database.sql").write_text(script, encoding="utf-8")
    write_packed(folder / "export.jsonl.gz", trail)


def write_contracts(release):
    service = shop.Service()
    options = {"deps": service, "save": release / "saga-contracts.json"}
    check_contract(shop.charge, {"cents": 900}, observe=lambda: balance(service.ledger), **options)


def balance(ledger):
    return sum(-1 if "undoes" in it else 1 for it in ledger)


def main():
    release = DATA / version("staged-saga")
    if release.exists():
        sys.exit(f"{release.name} is pinned already, and is never written again")
    if not os.environ.get("SHIFT_DAYS", "").startswith("-"):
        sys.exit("set the clock back, as README.md says")
    release.mkdir(parents=True)
    try:
        write_contracts(release)
        with Children() as children, postgres.Cluster() as cluster, tempfile.TemporaryDirectory() as scratch:
            for journal in ("plain", "encrypted"):
                write_journal(children, f"sqlite:///{scratch}/{journal}.db", journal, release)
                with postgres.fresh_database(cluster.url) as url:
                    write_journal(children, url, journal, release)
    except BaseException:
        shutil.rmtree(release)
        raise


if __name__ == "__main__":
    main()
