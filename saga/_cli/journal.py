"""`saga migrate` and `saga prune`."""

import json
from typing import Annotated

import typer

from .._admin import retention
from ..stores.errors import LostTables
from ..stores.migrate import repair, start_over
from ..stores.schema import VERSION
from ..stores.store import Store
from ..stores.writer import retry_transient
from . import options

commands = typer.Typer()


@commands.command()
def migrate(
    anew: Annotated[
        bool,
        typer.Option(
            "--start-over", help="Replace a journal that has lost tables with an empty one. Finished work can repeat."
        ),
    ] = False,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
) -> None:
    """Create the journal's tables, or upgrade them to this release. Put back any index or view that was dropped."""
    with options.journal(database, schema, migrate=True) as store:
        if anew:
            _start_over(store)
        found, place = None if anew else store.version_if_any(), options.place(store)
        put_back = retry_transient(lambda: _repair(store)) if found == VERSION else []
        retry_transient(store.prepare)
    if as_json:
        return typer.echo(json.dumps({"journal": place, "found": found, "version": VERSION}))
    if put_back:
        typer.echo(f"Put back {', '.join(put_back)}.")
    if anew:
        typer.echo(f"Started an empty journal at {place}. Earlier ids and business keys no longer stop a repeat.")
    elif found is None:
        typer.echo(f"Created the journal at {place}, with schema version {VERSION}.")
    elif found == VERSION:
        typer.echo(f"The journal at {place} is up to date, with schema version {VERSION}.")
    else:
        typer.echo(f"Upgraded the journal at {place} from schema version {found} to {VERSION}.")


def _repair(store: Store) -> list[str]:
    with store.migrating() as connection:
        return repair(connection, store.schema)


def _start_over(store: Store) -> None:
    """It fails on a sound journal, so that it cannot be left in a deploy script."""
    try:
        there = "has lost none" if store.version_if_any() else "does not exist"
    except LostTables:
        with store.migrating() as connection:
            return start_over(connection, store.schema)
    options.fail(
        f"--start-over is for a journal that has lost tables, and the one at {options.place(store)} {there}."
        " Nothing was changed. Check --database and --schema, or leave out --start-over"
    )


@commands.command()
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Remove the history of sagas that settled this long ago: 30d, 12h.")
    ],
    keep_ids: Annotated[
        str, typer.Option(metavar="AGE", help="How long their ids and business keys still stop a repeat.")
    ] = f"{retention.KEEP_IDS / 86400:g}d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Remove old sagas that are settled and need nobody. Safe to run beside live work, and to interrupt."""
    ages = options.duration(older_than, "--older-than"), options.duration(keep_ids, "--keep-ids")
    if ages[1] < ages[0]:
        options.fail(f"--keep-ids ({keep_ids}) cannot be shorter than --older-than ({older_than}). Raise it", 2)
    with options.journal(database, schema, app) as store:
        removed = retention.prune(store, *ages, dry_run=dry_run)
    if as_json:
        return typer.echo(json.dumps({**removed._asdict(), "dry_run": dry_run}))
    verb = "Would remove" if dry_run else "Removed"
    histories, ids = (options.counted(count, "saga") for count in removed)
    typer.echo(f"{verb} the history of {histories} settled more than {older_than.strip()} ago.")
    typer.echo(f"{verb} the ids and business keys of {ids} settled more than {keep_ids.strip()} ago.")
