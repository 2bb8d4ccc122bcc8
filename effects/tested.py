"""Which of a contract's promises were put to a service, and the file that remembers it."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import os
import sqlite3
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .contract import Contract
from .signatures import Function

FILE = "saga-contracts.json"
KINDS = ("do", "undo", "confirm")


class Standing(NamedTuple):
    status: str  # `tested`, `declared` or `disproved`
    why: str = ""


def name_of(kind: str, promise: str) -> str:
    return promise if kind == "do" else f"{kind}.{promise}"


def promises(contract: Contract) -> list[str]:
    """What it says of its service that a test can show to be false."""
    found = []
    for kind in () if contract.read_only or contract.transactional else KINDS:
        if action := contract.action(kind):
            bounded = action.probe and action.probe.settles_within is not None
            finds = action.probe and not action.probe.needs_handle
            made = {"idempotent": action.key_life, "probe": finds, "settles_within": finds and bounded}
            found += ["undo"] * (kind == "undo") + [name_of(kind, name) for name, it in made.items() if it]
    return found


def _source(function: Function | None) -> list[str] | None:
    if function is None:
        return None
    try:
        return inspect.getsource(function.inner if inspect.isroutine(function.inner) else type(function.inner)).split()
    except (OSError, TypeError):
        return [function.name]


def fingerprint(contract: Contract) -> str:
    """Of the promises and of the source of the functions that must keep them, but not of what those call."""
    parts: list[Any] = [contract.verify, _source(contract.snapshot)]
    for kind in KINDS:
        if action := contract.action(kind):
            probe = action.probe and [action.probe.settles_within, _source(action.probe.function)]
            classify = action.classify and _source(Function(action.classify))
            parts.append([kind, action.key_life, _source(action.function), probe, classify])
            parts += map(_source, action.probe.made_of if action.probe else ())
            parts += (repr(it) if isinstance(it, str | type) else _source(Function(it)) for it in action.refuses)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def read(path: Path) -> dict[str, Any]:
    """Raises `ValueError` if the file cannot be used. One that is missing or empty holds no results."""
    try:
        text = path.read_bytes()
        saved: dict[str, Any] = json.loads(text) if text.strip() else {}
        for entry in saved.values():
            if not (
                entry["contract"] and all(it["status"] in ("tested", "disproved") for it in entry["found"].values())
            ):
                raise KeyError
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        where = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(
            f"{path} is not a file of check_contract's results{where}. Mend it, or delete it and run those tests again"
        ) from None
    return saved


def save(path: Path, contract: Contract, found: Mapping[str, Standing]) -> None:
    """Replace one effect's results. Tests that run side by side take turns."""
    user = hashlib.sha256(os.fsencode(os.path.expanduser("~") + os.getenv("USER", ""))).hexdigest()[:16]
    with contextlib.closing(sqlite3.connect(Path(tempfile.gettempdir(), f"saga-{user}.lock"), timeout=60)) as lock:
        lock.execute("BEGIN EXCLUSIVE")  # a file lock that every system has, and that a crash lets go of
        results = {name: it._asdict() for name, it in found.items() if it.status != "declared"}
        saved = read(path) | {contract.name: {"contract": fingerprint(contract), "found": results}}
        draft = path.with_name(f".{path.name}.new")
        draft.write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        draft.replace(path)


def standings(contract: Contract, saved: Mapping[str, Any]) -> dict[str, Standing]:
    """Results count only for the contract that they were found for."""
    entry = saved.get(contract.name)
    if entry and entry["contract"] != fingerprint(contract):
        return dict.fromkeys(promises(contract), Standing("declared", "the contract has changed since its test"))
    found = entry["found"] if entry else {}
    return {
        name: Standing(found[name]["status"], str(found[name].get("why", "")))
        if name in found
        else Standing("declared")
        for name in promises(contract)
    }
