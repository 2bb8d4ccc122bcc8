"""What commands share: `module:attribute`, `--database` and `--schema`, durations, and how they fail.

A command exits with 2 if what was typed cannot be used, and with 1 if it could not do its work.
"""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, NoReturn

import typer

from .. import _worker
from .._coordinator import Coordinator
from .._engine.core.access import JournalAccess
from .._internal import runtime_of
from ..effects.outcomes import SagaError, describe
from ..stores.codec import Borrowed
from ..stores.connect import open_store
from ..stores.environment import DATABASE_VARIABLE, SCHEMA_VARIABLE
from ..stores.store import Store


def _unless_blank(text: str | None) -> str | None:
    return text if text and text.strip() else None


Target = Annotated[
    str,
    typer.Argument(
        envvar="SAGA_APP",
        metavar="MODULE:ATTRIBUTE",
        help="The coordinator: shop.app:coordinator or app.py:coordinator.",
    ),
]
Database = Annotated[
    str | None,
    typer.Option("--database", envvar=DATABASE_VARIABLE, metavar="URL", help="The journal's database."),
]
Schema = Annotated[
    str | None,
    typer.Option(
        "--schema", envvar=SCHEMA_VARIABLE, callback=_unless_blank, metavar="NAME", help="Its schema, on PostgreSQL."
    ),
]
App = Annotated[
    str | None,
    typer.Option(
        "--app", envvar="SAGA_APP", metavar="MODULE:ATTRIBUTE", help="A coordinator: its codec, contracts and database."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w week weeks",
        365 * 86400: "y year years",
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_TERM = rf"({_NUMBER})\s*([A-Za-z]+)\s*"


def say(message: object) -> None:
    typer.echo(f"saga: {describe(message)}", err=True)


def fail(message: object, code: int = 1) -> NoReturn:
    say(message)
    raise typer.Exit(code)


def duration(text: str, option: str, *, needs_unit: bool = True) -> float:
    """Seconds, from text such as 30d, 1h30m or "2 weeks"."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text) and not (needs_unit and float(text)):
        return float(text)
    terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM})+", text) else []
    if not terms or any(unit == "M" or unit.lower() not in _UNITS for _, unit in terms):  # M could be months
        fail(f"{option} takes a number and a unit, such as 30d or 12h (s, m for minutes, h, d, w, y), not {text!r}", 2)
    return sum(float(number) * _UNITS[unit.lower()] for number, unit in terms)


@contextmanager
def reported() -> Iterator[None]:
    """End the command with the message of any error of ours, and no traceback."""
    try:
        yield
    except SagaError as error:
        fail(error)


def need_extra(extra: str, *modules: str, subject: str = "this command") -> None:
    if not all(map(importlib.util.find_spec, modules)):
        fail(f"{subject} needs the {extra} extra: pip install 'staged-saga[{extra}]'")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def place(store: Store) -> str:
    return f"{store.name} (schema {store.schema})" if store.schema else store.name


def require(store: Store) -> None:
    if store.version_if_any() is None:
        fail(f"there is no journal at {place(store)}. Check --database and --schema, or run `saga migrate`")


@contextmanager
def journal(
    database: str | None, schema: str | None, app: str | None = None, *, migrate: bool = False
) -> Iterator[Store]:
    with access(database, schema, app, migrate=migrate) as found:
        yield found.store


@contextmanager
def access(
    database: str | None, schema: str | None, app: str | None, *, migrate: bool = False
) -> Iterator[JournalAccess]:
    """With the store that the options name. Unless `migrate`, that must exist and be up to date.

    `app` gives its codec and its contracts, and with no `database` its own journal.
    """
    loaded = runtime_of(load(app)) if app else None
    theirs = loaded.store if loaded else None
    with reported():
        if database and database.strip():
            try:
                store = open_store(database, schema=schema, migrate=migrate)
            except ValueError as error:
                fail(str(error), 2)
            if theirs and place(theirs) == place(store):
                store.rows = theirs.rows
            elif theirs:
                say(f"using {place(store)}, from --database or SAGA_DATABASE_URL, though {app} has {place(theirs)}")
                store.rows = Borrowed(theirs.rows.codec)
        elif theirs is None:
            fail("name the journal with --database or SAGA_DATABASE_URL, such as sqlite:///saga.db", 2)
        elif schema not in (None, theirs.schema):
            fail(f"{app} does not use the schema {schema!r}. Leave out --schema, or give --database too", 2)
        else:
            store = theirs
        with closing(store):
            if not migrate:
                require(store)
                store.prepare()
            yield JournalAccess(store, loaded.contracts if loaded else {})


def load(target: str) -> Coordinator:
    """Import a coordinator. Those that the import makes do no work in the background, whatever they were told."""
    source, _, attribute = (part.strip() for part in target.rpartition(":"))
    if not (source and all(name.isidentifier() for name in attribute.split("."))):
        fail(f"name the coordinator as module:attribute, such as app:coordinator, not {target!r}", 2)
    sys.path.insert(0, str(Path.cwd()))
    with _worker.no_background_workers():
        found: object = _import_file(source) if source.endswith(".py") or "/" in source else _import(source)
        where = getattr(found, "__file__", None) or source
        for name in attribute.split("."):
            try:
                found = getattr(found, name)
            except AttributeError:
                known = [key for key, value in getattr(found, "__dict__", {}).items() if type(value) is Coordinator]
                hint = f". It has the coordinator {', '.join(known)}" if known else ""
                fail(f"{where} has no attribute {name!r}{hint}", 2)
            except Exception as error:
                _theirs(error, f"reading {attribute}")
            where = f"{source}:{name}"
    if not isinstance(found, Coordinator):
        hint = ". Call it in the module, and name the variable that holds the result" if callable(found) else ""
        fail(f"{source}:{attribute} is of type {type(found).__name__}, not a Coordinator{hint}", 2)
    return found


def _import(name: str) -> ModuleType:
    if not all(name.split(".")):
        fail(f"{name!r} is not a module's full name. Give one such as shop.app, or a file such as shop/app.py", 2)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            fail(f"there is no module {error.name!r} in {Path.cwd()} or among the installed packages", 2)
        _theirs(error, f"importing {name}")


def _import_file(source: str) -> ModuleType:
    """Under the name that its package gives it, so that its own imports work and it is loaded only once."""
    path = Path(source).expanduser().absolute()
    if path.suffix != ".py" or not path.is_file():
        fail(f"there is no Python file at {path}", 2)
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while root.name and (root / "__init__.py").is_file():
        root, names = root.parent, [root.name, *names]
    if any("." in name for name in names):
        fail(f"{path} cannot be imported, as its name or its package's has a dot in it. Rename it", 2)
    sys.path.insert(0, str(root))
    module = _import(".".join(names))
    if not path.samefile(getattr(module, "__file__", None) or root):
        fail(f"{path} cannot be imported, as another module is already named {module.__name__!r}. Rename it", 2)
    return module


def _theirs(error: BaseException, doing: str) -> NoReturn:
    """Show an error in the user's code, with their frames and none of the loader's."""
    report = traceback.TracebackException.from_exception(error)
    loader = (__file__, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(loader)]
    for line in "".join(report.format()).splitlines():
        typer.echo(describe(line), err=True)
    fail(f"{doing} failed with the error above")
