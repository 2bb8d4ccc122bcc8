"""`saga mcp` and `saga mcp init`. Stdout is for the protocol, or for the draft; all else goes to stderr."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..effects.outcomes import describe
from ..stores.file_modes import PRIVATE
from . import options

_TOKEN = "SAGA_MCP_TOKEN"
_SHORTEST_TOKEN = 16


class _ServeByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = not args or args[0] in self.commands or args[0] in ctx.help_option_names
        return super().parse_args(ctx, args if named else ["serve", *args])


commands = typer.Typer()
group = typer.Typer(cls=_ServeByDefault, no_args_is_help=True)
commands.add_typer(
    group, name="mcp", help="A gateway to MCP servers. `saga mcp FILE` is short for `saga mcp serve FILE`."
)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        cause = record.exc_info and record.exc_info[1]
        return f"saga: {describe(record.getMessage())}{f' ({describe(cause)})' if cause else ''}"


@contextmanager
def _extra() -> Iterator[None]:
    options.need_extra("mcp", "mcp", "tomlkit")
    from ..effects.declarative.reading import ConfigError

    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("mcp.client").setLevel(logging.CRITICAL)  # it may quote a URL; what matters comes as an error
    with options.reported():
        try:
            yield
        except ConfigError as error:
            for line in str(error).splitlines():
                options.say(line)
            raise typer.Exit(2) from None


@group.command()
def serve(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The contracts, in TOML.", readable=False)],
    http: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help=f"Serve over HTTP. Beyond loopback, it needs {_TOKEN}.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check the file against its servers, and exit.")] = False,
    database: options.Database = None,
    schema: options.Schema = None,
) -> None:
    """Offer the tools of the file's servers, over stdio or HTTP, with each call run as its contract says."""
    with _extra():
        from ..mcp import _catalog, _config, _gateway, _journal, _serving

        file = file.expanduser()
        config = _config.read(file)
        token = os.environ.get(_TOKEN, "").strip() or None
        listener = None if http is None or check else _listen(http, token)

        async def describe_tools() -> None:
            if not database:
                _journal.url(config, file)  # its mistakes are the file's too
            async with _catalog.opened(config, file, every=True) as catalog:
                for name, entry in catalog.entries.items():
                    typer.echo(describe(f"{name}: {entry.summary}"))

        async def run() -> None:
            async with _gateway.running(config, file, database, schema) as gateway:
                stop = _stop_on_signal()
                if listener is None:
                    return await _serving.over_stdio(gateway, stop)
                host, port = listener.getsockname()[:2]
                options.say(f"serving http://{f'[{host}]' if ':' in host else host}:{port}/mcp")
                await _serving.over_http(_serving.application(gateway.server, config, host, token), listener, stop)

        asyncio.run(describe_tools() if check else run())


def _stop_on_signal() -> asyncio.Event:
    """The first signal waits for calls in flight, and the second exits."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    signals: list[int] = []

    def handle(number: int, _: object) -> None:
        if signals:
            os._exit(128 + number)
        signals.append(number)
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop


def _listen(address: str, token: str | None) -> socket.socket:
    from ..mcp import _serving

    parts = re.fullmatch(r"(?:http://)?(?:\[?([\w.:-]*?)\]?:)?([0-9]{1,5})(?:/mcp)?/?", address.strip())
    if not parts or int(parts[2]) > 65535:
        options.fail("--http takes a port, or a host and a port, such as 8000 or 127.0.0.1:8000", 2)
    host = "127.0.0.1" if (parts[1] or "localhost").lower() == "localhost" else parts[1]
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        options.fail(f"{_TOKEN} must be at least {_SHORTEST_TOKEN} ASCII characters. Try `openssl rand -hex 32`", 2)
    if not (token or _serving.is_loopback(host)):
        options.fail(f"{host} is not a loopback address, so clients need a token. Set {_TOKEN}, or use 127.0.0.1", 2)
    try:
        return _serving.listen(host, int(parts[2]))
    except OSError as error:
        options.fail(f"cannot listen on {host}:{parts[2]}: {error.strerror}. Give --http another address")


@group.command(context_settings={"allow_interspersed_args": False})
def init(
    server: Annotated[list[str], typer.Argument(metavar="URL | COMMAND [ARGS]...", help="The server to ask.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new file, in place of stdout.")] = None,
    name: Annotated[str, typer.Option(help="What the file calls the server.")] = "main",
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Give the command this environment variable.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Send this header. Write a secret as ${NAME}.")
    ] = None,
) -> None:
    """Draft a contract file from a server's list of tools."""
    with _extra():
        from ..effects.declarative.reading import validate
        from ..mcp import _catalog, _draft
        from ..mcp._format import Config

        output = output and output.expanduser()
        if output and output.exists():
            options.fail(f"{output} exists, and was left as it is. Give --output a new file", 2)
        launch = _launch(server, env or [], header or [], output)
        source = output or Path("the draft")
        config = validate(Config, {"servers": {name: launch}}, source)

        async def ask() -> str:
            async with _catalog.connected(config, source) as ([upstream], _):
                return _draft.draft(name, launch, upstream.tools)

        text = asyncio.run(ask())
    if output is None:
        return typer.echo(text.encode(), nl=False)
    try:
        with open(output, "x", encoding="utf-8", opener=partial(os.open, mode=PRIVATE)) as file:
            file.write(text)
    except OSError as error:
        options.fail(f"cannot write {output}: {error.strerror}")
    options.say(f"wrote {output}. Read it, then run `saga mcp {output}`")


def _launch(server: list[str], env: list[str], headers: list[str], output: Path | None) -> dict[str, Any]:
    if not all(":" in header for header in headers):
        options.fail("--header takes a name and a value, such as 'Authorization: Bearer ${API_TOKEN}'", 2)
    is_url = re.match(r"https?://", server[0], re.IGNORECASE)
    elsewhere = output and not is_url and output.absolute().parent != Path.cwd()
    launch = {
        "url" if is_url else "command": server[0],
        "args": server[1:],
        "cwd": str(Path.cwd()) if elsewhere else None,
        "env": {key: value if given else f"${{{key}}}" for key, given, value in (it.partition("=") for it in env)},
        "headers": {key.strip(): value.strip() for key, _, value in (it.partition(":") for it in headers)},
    }
    return {key: value for key, value in launch.items() if value}
