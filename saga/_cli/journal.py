"""`saga migrate` and `saga prune`."""

import json
from typing import Annotated

import typer

from .._admin import retention
from ..stores.schema import VERSION
from ..stores.writer import retry_transient
from . import options

commands = typer.Typer()


@commands.command()
def migrate(as_json: options.Json = False, database: options.Database = None, schema: options.Schema = None) -> None:
    """Create the journal's tables, or upgrade them to this release."""
    with options.journal(database, schema, migrate=True) as store:
        found, place = store.version_if_any(), options.place(store)
        retry_transient(store.prepare)
    if as_json:
        typer.echo(json.dumps({"journal": place, "found": found, "version": VERSION}))
    elif found is None:
        typer.echo(f"Created the journal at {place}, with schema version {VERSION}.")
    elif found == VERSION:
        typer.echo(f"The journal at {place} is up to date, with schema version {VERSION}.")
    else:
        typer.echo(f"Upgraded the journal at {place} from schema version {found} to {VERSION}.")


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
