"""What each release stored, kept as data. Later code must open it whole and finish it. See README.md."""

import gzip
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psycopg

from .shop import Service

DATA = Path(__file__).parent / "data"
RELEASE = "0.1.0"

_ENTRY = ("effect", "key", "args", "state", "is_open", "reason", "result", "cut", "read_only", "needs_attention")
_ENTRY += ("after", "branch", "labels", "approved_by")


@dataclass
class Pinned:
    """A restored journal, with what its release said of it."""

    url: str
    receipts: dict  # by saga id, as `described`. A pruned saga has only its `id`, its `state` and `"pruned": True`
    export: list  # the records of `saga export`
    service: Service  # with the ledger that it had when the journal was dumped

    def key(self, id, effect):
        """That of the saga's first call of this effect."""
        return next(it["key"] for it in self.receipts[id]["operations"] if it["effect"] == effect)


def restore(url, journal="plain", release=RELEASE):
    """Fill the empty database at `url` as the release left it. It uses no code of the package, and migrates nothing."""
    folder = DATA / release / f"{store_of(url)}-{journal}"
    script = (folder / "database.sql").read_text(encoding="utf-8")
    if store_of(url) == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(f"PRAGMA journal_mode = WAL; {script}")
    else:
        with psycopg.connect(url) as connection:
            connection.execute(script)
    receipts = {it["id"]: it for it in records((folder / "receipts.jsonl").read_bytes())}
    export = records(gzip.decompress((folder / "export.jsonl.gz").read_bytes()))
    return Pinned(url, receipts, export, Service(records((folder / "ledger.jsonl").read_bytes())))


def store_of(url):
    return "sqlite" if url.startswith("sqlite") else "postgres"


def records(lines):
    return [json.loads(line) for line in lines.splitlines()]


def described(receipt):
    """A receipt's public fields as JSON data, without `text`, whose wording may change. Values keep their types."""

    def plain(value):
        return sorted(value) if isinstance(value, frozenset) else list(value) if isinstance(value, tuple) else value

    def entry(it):
        return {name: plain(getattr(it, name)) for name in _ENTRY} | {"args": repr(it.args), "result": repr(it.result)}

    return {
        **{name: getattr(receipt, name) for name in ("id", "state", "reason", "needs_attention")},
        "operations": [entry(it) for it in receipt.operations],
        "residue": [it.key for it in receipt.residue],
        "exposed": [it.key for it in receipt.exposed],
    }


def saga_command(*arguments):
    """Run `saga` from the repository's root, where an `--app` can import this package."""
    command = [sys.executable, "-m", "saga", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
