"""`saga list`, `show`, `attention`, `approvals` and `export`. They read the database, and change nothing."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Annotated, TypeVar

import typer

from .._rules.state import Op
from .._rules.transitions import SAGA
from .._views import history, listing, queues, values
from .._views.export import operation_of, records, saga_of
from .._views.timeline import step_of
from ..stores import file_modes
from ..stores.store import Store
from . import options

T = TypeVar("T")
commands = typer.Typer()

States = Annotated[
    list[str] | None, typer.Option("--state", metavar="STATE", help=f"{', '.join(SAGA)}. May be repeated.")
]
Flagged = Annotated[bool, typer.Option("--attention", help="Only those that need a person.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Begun then or later: 2h, 2031-05-01 or 2031-05-01T09:30Z.")
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Begun before then. A time with no zone is in UTC.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, max=10**9, metavar="N", help="Show at most this many.")]
ExitCode = Annotated[bool, typer.Option("--exit-code", help="Exit with 3 if there are any.")]

_PAGE = 100


def _when(text: str | None, option: str, store: Store) -> datetime | None:
    if text is None:
        return None
    if not re.match(r"\s*[0-9]{4}-", text):
        if not re.fullmatch(r"[0-9A-Za-z. ]+", text.strip()):
            options.fail(f"{option} takes an age such as 2h, or a date such as 2031-05-01, not {text!r}", 2)
        return values.moment(max(store.now() - options.duration(text, option), 0))
    try:
        when = datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip())
    except ValueError:
        options.fail(f"{option} takes a date or a time such as 2031-05-01 or 2031-05-01T09:30Z, not {text!r}", 2)
    return when if when.tzinfo else when.replace(tzinfo=UTC)


def _search(
    store: Store, states: list[str] | None, attention: bool, since: str | None, until: str | None
) -> listing.Search:
    names = [name for text in states or () for name in re.split(r"\s*,\s*", text.strip().lower())]
    for name in names:
        if name not in SAGA:
            hint = "For sagas with a call in doubt, see `saga attention`" if name == "unknown" else "Or use --attention"
            options.fail(f"--state takes {', '.join(SAGA)}, not {name!r}. {hint}", 2)
    start, end = _when(since, "--since", store), _when(until, "--until", store)
    if start and end and start >= end:
        options.fail(f"--since ({since}) must be earlier than --until ({until})", 2)
    return listing.Search(states=names, attention=attention, since=start, until=end)


def _first(fetch: Callable[[str | None, int], queues.Page[T]], limit: int) -> tuple[list[T], list[str]]:
    """The first items, and a message for each saga whose items could not be read."""
    gaps: list[str] = []

    def items() -> Iterator[T]:
        after = None
        while True:
            page = fetch(after, min(limit + 1, _PAGE))
            gaps.extend(page.gaps)
            yield from page.items
            if (after := page.after) is None:
                return

    found = list(islice(items(), limit + 1))
    if len(found) > limit:
        options.say(f"only the first {limit:,} are shown. Raise --limit for more")
    return found[:limit], gaps


def _warn(store: Store) -> None:
    if warning := queues.neglect(store):
        options.say(warning)


@commands.command("list")
def list_sagas(
    text: Annotated[
        str, typer.Argument(metavar="[TEXT]", help="The start of an id, an operation's key, or a business key.")
    ] = "",
    scope: Annotated[str | None, typer.Option("--key-scope", metavar="SCOPE", help="The business key's.")] = None,
    state: States = None,
    attention: Flagged = False,
    since: Since = None,
    until: Until = None,
    limit: Limit = 50,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """List sagas, newest first."""
    from . import terminal

    with options.journal(database, schema, app) as store:
        search = replace(_search(store, state, attention, since, until), text=text.strip(), scope=scope)
        rows, _ = _first(partial(listing.sagas, store, search), limit)
    if as_json:
        typer.echo(values.as_json(rows))
    elif rows:
        terminal.sagas(terminal.Screen(), rows)
    else:
        typer.echo("No saga matches.")


@commands.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID|KEY", help="A saga's id, or an operation's key.")],
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, metavar="N", help="Operations and steps to show. JSON has all.")
    ] = 200,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Show a saga with its DAG and timeline, or one operation with its whole values."""
    from . import terminal

    with options.journal(database, schema, app) as store:
        (found, only), now = history.find(store, name, even_torn=True), store.now()
    if not as_json:
        return terminal.saga(terminal.Screen(), found, only, now, limit)
    saga = found.saga
    whole = {
        **vars(saga_of(saga)),
        "concerns": queues.case_of(found, now, only=only).concerns,
        "approvals": queues.wanted_in(saga, now, only=only),
        "operations": [operation_of(found, op) for op in ([only] if only else saga.ops)],
        "timeline": [step_of(saga, mark) for mark in (found.of[only] if only else found.marks)],
    }
    typer.echo(values.as_json(whole))


@commands.command()
def attention(
    limit: Limit = 50,
    exit_code: ExitCode = False,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """The sagas that need a person, oldest first: what is known, what is not, and what you can do."""
    from . import terminal

    with options.journal(database, schema, app) as store:
        cases, _ = _first(partial(queues.attention, store, most=None if as_json else limit), limit)
        _warn(store)
    if as_json:
        typer.echo(values.as_json(cases))
    else:
        typer.echo(f"Sagas that need attention: {len(cases):,}" if cases else "No saga needs attention.")
        screen = terminal.Screen()
        for case in cases:
            terminal.case(screen, case)
    raise typer.Exit(3 if exit_code and cases else 0)


@commands.command()
def approvals(
    reveal: Annotated[bool, typer.Option("--reveal", help="Show sensitive values too.")] = False,
    limit: Limit = 50,
    exit_code: ExitCode = False,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """The calls that wait for approval, with their exact arguments."""
    from . import terminal

    with options.journal(database, schema, app) as store:
        found, gaps = _first(partial(queues.approvals, store, reveal=reveal), limit)
    for gap in gaps[:limit]:
        options.say(gap)
    if gaps and not found:
        raise typer.Exit(1)
    if as_json:
        typer.echo(values.as_json(found))
    else:
        typer.echo(f"Calls that wait for approval: {len(found):,}" if found else "No call waits for approval.")
        screen = terminal.Screen()
        for wanted in found:
            terminal.approval(screen, wanted)
    raise typer.Exit(1 if gaps else 3 if exit_code and found else 0)  # a script must not take part of them for all


@commands.command()
def export(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ID|KEY]...", help="Sagas or operations. By default, all that match.")
    ] = None,
    state: States = None,
    attention: Flagged = False,
    since: Since = None,
    until: Until = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Write the audit trail to stdout as JSON Lines, oldest saga first."""
    if names and (state or attention or since or until):
        options.fail("name the sagas to export, or filter them, but not both", 2)
    torn = False
    _keep_output_private()
    with options.journal(database, schema, app) as store:
        for found, only in [history.find(store, name) for name in names or ()]:
            _write(found, only)
        for it in () if names else listing.histories(store, _search(store, state, attention, since, until)):
            if isinstance(it, history.History):
                _write(it, None)
            else:
                options.say(f"saga {it.id!r} is left out, as {it.unreadable or 'part of its history is lost'}")
                torn = True
    sys.stdout.flush()
    raise typer.Exit(1 if torn else 0)


def _keep_output_private() -> None:
    """With `> trail.jsonl`, the shell has just made the file, and by the usual umask anyone can read it."""
    with suppress(OSError):  # stdout may have no descriptor
        if os.fstat(output := sys.stdout.fileno()).st_size == 0:
            file_modes.restrict(output)


def _write(found: history.History, only: Op | None) -> None:
    sys.stdout.writelines(f"{values.as_json(record)}\n" for record in records(found, only))
