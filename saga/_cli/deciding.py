"""`saga approve`, `deny`, `resolve`, `retry`, `waive` and `abort`. They record a decision, and send nothing."""

from __future__ import annotations

import getpass
from collections.abc import Callable
from typing import Annotated

import typer

from .._admin.approvals import APPROVAL_LIFE
from .._views import values
from .._views.actions import OUTCOMES, BadInput, OperatorActions, Risky
from . import options

commands = typer.Typer()

Key = Annotated[str, typer.Argument(metavar="KEY", help="From `saga attention`, `saga approvals` or `saga show`.")]
By = Annotated[
    str | None,
    typer.Option("--by", envvar="SAGA_OPERATOR", metavar="NAME", help="Who decides. By default, your login."),
]
Why = Annotated[str, typer.Option("--why", metavar="TEXT", help="The reason, for the audit trail.")]


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def record(
    act: Callable[[OperatorActions], str],
    by: str | None,
    why: str,
    as_json: bool,
    database: str | None,
    schema: str | None,
    app: str | None = None,
) -> None:
    by = login() if by is None else by
    if not by.strip():
        options.fail("say who decides this, with --by or SAGA_OPERATOR. Nothing was recorded", 2)
    with options.access(database, schema, app) as access:
        try:
            operator = OperatorActions(access, by, why)
            text = act(operator)
        except BadInput as error:
            options.fail(error, 2)
        except Risky as error:
            options.fail(f"{error}. To retry anyway, add --accept-risk")
    said = {"by": operator.by, "why": operator.why or None, "text": text}
    typer.echo(values.as_json(said) if as_json else text)


@commands.command()
def approve(
    key: Key,
    expires_in: Annotated[
        str, typer.Option(metavar="AGE", help="How long the approval lasts: 30m, 2d.")
    ] = f"{APPROVAL_LIFE / 3600:g}h",
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Allow one staged call, with its exact arguments."""
    if not (life := options.duration(expires_in, "--expires-in")):
        options.fail("--expires-in must be longer than 0", 2)
    record(lambda operator: operator.approve(key, life), by, why, as_json, database, schema, app)


@commands.command()
def deny(
    key: Key,
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Refuse a call that needs approval, or take an approval back. Its saga aborts."""
    record(lambda operator: operator.deny(key), by, why, as_json, database, schema, app)


@commands.command()
def resolve(
    key: Key,
    outcome: Annotated[str, typer.Argument(metavar="|".join(OUTCOMES), help="What you found at the service.")],
    result: Annotated[
        str, typer.Option("--result", metavar="RESULT", help="What the tool would have returned: text, JSON or null.")
    ] = "",
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Record what happened to a call whose outcome is in doubt."""
    outcome = "-".join(outcome.lower().replace("_", " ").split())
    record(lambda operator: operator.resolve(key, outcome, result), by, why, as_json, database, schema, app)


@commands.command()
def retry(
    key: Key,
    accept_risk: Annotated[bool, typer.Option("--accept-risk", help="Even if it may then happen twice.")] = False,
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Ask a worker for another attempt."""
    record(lambda operator: operator.retry(key, accept_risk), by, why, as_json, database, schema, app)


@commands.command()
def waive(
    key: Key,
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Let a saga go on without a call, or dismiss conflicting evidence. The receipt says so."""
    record(lambda operator: operator.waive(key), by, why, as_json, database, schema, app)


@commands.command()
def abort(
    id: Annotated[str, typer.Argument(metavar="ID", help="The saga's id.")],
    by: By = None,
    why: Why = "",
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Ask a saga's owner, or a worker, to abort it. Refused past its point of no return. Closes a torn saga."""
    record(lambda operator: operator.abort(id), by, why, as_json, database, schema, app)
