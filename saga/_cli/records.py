"""`saga audit` and `dispute`, which question the record, and `saga erase` and `reencrypt`, which rewrite it."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .._admin.audit import MAX_SAMPLE, SAMPLE
from .._internal import runtime_of
from .._views import values
from ..effects.outcomes import printable
from . import deciding, options
from .options import counted

commands = typer.Typer()


@commands.command()
def audit(
    target: options.Target,
    sample: Annotated[int, typer.Option(min=1, max=MAX_SAMPLE, metavar="N", help="How many calls to probe.")] = SAMPLE,
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only sagas that began this recently: 12h, 7d.")
    ] = None,
    settles_within: Annotated[
        str | None, typer.Option(metavar="AGE", help="After how long `not found` counts, for probes that do not say.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Probe a sample of confirmed calls again, and flag those that the system of record does not hold.

    Exits with 3 if there is a mismatch, and with 1 if there was something to check and none of it could be checked.
    """
    age = None if since is None else options.duration(since, "--since")
    bound = None if settles_within is None else options.duration(settles_within, "--settles-within")
    with options.reported(), options.load(target) as coordinator:
        options.require(runtime_of(coordinator).store)
        found = coordinator.audit(sample, since=age, settles_within=bound)
    held = len(found.findings) - len(found.mismatches) - len(found.inconclusive)
    if as_json:
        counts = {"held": held, "mismatches": len(found.mismatches), "inconclusive": len(found.inconclusive)}
        typer.echo(values.as_json({**counts, **vars(found)}))
    else:
        for it in (*found.mismatches, *found.inconclusive):
            typer.echo(printable(f"{it.outcome}: {it.effect} ({it.key}) in saga {it.saga_id!r}: {it.reason}"))
        typer.echo(
            f"Read {counted(found.sagas, 'saga')} and probed {counted(len(found.findings), 'call')}: {held:,} held,"
            f" {len(found.mismatches):,} not held, {len(found.inconclusive):,} inconclusive."
        )
        if found.unreadable:
            typer.echo(f"{counted(found.unreadable, 'saga')} could not be opened. `saga export` says why.")
        if found.mismatches:
            typer.echo("Each mismatch is flagged, and nothing was sent. See `saga attention`.")
        elif not (found.findings or found.unreadable):
            typer.echo("Only a confirmed write with a probe, in a settled saga and past its settles_within, is probed.")
    if found.mismatches:
        raise typer.Exit(3)
    if not held and (found.inconclusive or found.unreadable):
        raise typer.Exit(1)


@commands.command()
def dispute(
    key: deciding.Key,
    why: Annotated[str, typer.Option("--why", metavar="TEXT", help="What is disputed, and by whom.")],
    by: deciding.By = None,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Record that someone doubts a call's outcome. It is flagged until it is resolved or waived."""
    deciding.record(lambda operator: operator.dispute(key), by, why, as_json, database, schema, app)


@commands.command()
def erase(
    id: Annotated[str, typer.Argument(metavar="ID", help="The saga's id.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    by: deciding.By = None,
    why: deciding.Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Remove a settled saga's arguments, results and reasons for good. Its id and business keys still stop a repeat."""
    question = f"Erase the payloads of saga {id!r} for good?"
    if not (yes or (sys.stdin.isatty() and typer.confirm(question, err=True))):
        options.fail("erasing cannot be undone. To go ahead, add --yes. Nothing was erased", 2)
    deciding.record(lambda operator: operator.erase(id), by, why, as_json, database, schema, app)


@commands.command()
def reencrypt(target: options.Target, as_json: options.Json = False) -> None:
    """Write the whole journal again with the coordinator's codec. Safe to run beside live work, and to interrupt."""
    with options.reported(), options.load(target) as coordinator:
        options.require(runtime_of(coordinator).store)
        done = coordinator.reencrypt()
    typer.echo(values.as_json(done._asdict()) if as_json else f"Encrypted {counted(done.rewritten, 'row')} anew.")
    if done.unreadable:
        options.fail(f"{counted(done.unreadable, 'row')} could not be opened. Give the codec the old keys too")
