"""The gateway's file. `schema.json` is generated from it: `python -m saga.mcp._format > saga/mcp/schema.json`."""

from __future__ import annotations

import json
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..effects.declarative.tables import Contracts, Model, Positive

META_KEY = "staged-saga/contract"
"""Where a server offers a contract, in a tool's `_meta`."""


def _no_escapes(text: str) -> str:
    if re.search(r"[\0\b\t\n\f\r]", text):
        raise ValueError("it has a control character, as \\t or \\n makes. Put a Windows path in 'single quotes'")
    return text


Word = Annotated[str, AfterValidator(_no_escapes)]


class Server(Contracts):
    """In command, args, env, cwd, url and headers, ${NAME} is an environment variable, and $${ is a literal ${."""

    command: Word | None = None
    args: list[Word] = []
    env: dict[str, Word] = {}
    cwd: Word = "."
    url: Word | None = None
    headers: dict[str, Word] = {}
    protocol: Literal["auto", "legacy"] = "auto"
    """`legacy` starts with the `initialize` handshake, for a server that cannot stand being asked for a newer one."""
    contracts: Word | None = None
    """`memory`, `filesystem` or `git` for those that ship with the gateway, or the path of a .toml file."""
    trusted: bool = False
    """Believe the server's hints, and the contracts in its tools' `_meta`, where this file says nothing."""
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]*$")] = ""
    """Put before the names of its tools and prompts."""
    timeout: Positive = 120
    """Seconds for one request, and for starting."""

    _borrowed: frozenset[str] = frozenset()  # tools named only by `contracts`, which this version may not have

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either command = "..." to start the server, or url = "..." to reach it')
        stray = self.model_fields_set & ({"args", "env", "cwd"} if self.url else {"headers"})
        if stray:
            raise ValueError(f"{min(stray)} does not go with {'url' if self.url else 'command'}. Remove it")
        return self


class Config(Model):
    """The file that `saga mcp` reads."""

    database: Word | None = None
    """The journal's URL. A relative path starts from this file's folder. By default NAME.db, for NAME.toml."""
    lease: Positive = 30
    """Seconds after a crash until its sagas are taken over."""
    plans: bool = False
    """Offer saga_begin, saga_commit, saga_abort and saga_status."""
    plan_timeout: Positive = 900
    """Seconds without a call after which a plan is aborted."""
    allowed_hosts: list[str] = []
    """Over HTTP, the Host headers to accept besides loopback, such as "gateway.example.com"."""
    allowed_origins: list[str] = []
    servers: Annotated[dict[str, Server], Field(min_length=1)]


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    from . import _format  # pydantic finds the docstrings of the imported classes, and not of this copy's

    print(_format.json_schema())
