"""`saga console`."""

from __future__ import annotations

import json
import os
import secrets
import socket
from contextlib import suppress
from typing import Annotated

import typer

from .._access import LOOPBACK
from . import options
from .deciding import login

commands = typer.Typer()

_TOKEN = "SAGA_CONSOLE_TOKEN"
_HOST = "127.0.0.1"


@commands.command()
def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. With 0, any that is free.")] = 8642,
    as_json: options.Json = False,
    database: options.Database = None,
    schema: options.Schema = None,
    app: options.App = None,
) -> None:
    """Serve the web console on this machine. Its token is made afresh, unless SAGA_CONSOLE_TOKEN is set."""
    options.need_extra("console", "jinja2", "starlette", "uvicorn")
    import uvicorn

    from ..console._app import Console
    from ..console._guard import Guard

    given = os.environ.get(_TOKEN)
    token = given or secrets.token_urlsafe(24)
    try:
        guard = Guard(token, LOOPBACK)
    except ValueError as error:
        options.fail(f"{_TOKEN}: {error}", 2)
    with options.access(database, schema, app) as access:
        try:
            listener = socket.create_server((_HOST, port))
        except OSError as error:
            options.fail(f"cannot listen on {_HOST}:{port}: {os.strerror(error.errno or 0)}. Give --port another")
        with listener, suppress(KeyboardInterrupt):
            address = f"http://{_HOST}:{listener.getsockname()[1]}/"
            address += "" if given else f"?token={token}"
            hint = f" (sign in with {_TOKEN})" if given else ""
            typer.echo(json.dumps({"url": address}) if as_json else address + hint)
            options.say(f"serving the journal at {options.place(access.store)}. Ctrl-C stops it")
            application = Console(access, guard, usual_name=os.environ.get("SAGA_OPERATOR") or login())
            # An access log would hold the token.
            config = uvicorn.Config(
                application, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=5
            )
            uvicorn.Server(config).run([listener])
