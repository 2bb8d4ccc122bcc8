"""What the gateway's tests share. The SDK is imported late, since every worker collects every module."""

import asyncio
import functools
import json
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

SHOP = Path(__file__).parent / "shop.py"
MODES = {"2025": "legacy", "2026": "auto"}

CHARGE = """
[servers.shop.tools.charge]
writes = "till"
arguments.idempotency_key = "{{ key }}"
no_effect = "^Card declined"
try_again = "^Too busy"
"""
UNDO = 'undo = { tool = "refund", arguments = { id = "{{ result.id }}", cents = "{{ args.cents }}" } }\n'
PROBE = """probe.tool = "find"
probe.arguments.key = "{{ key }}"
probe.missing = "^No such charge"
probe.found = "{{ reply.seen }}"
probe.settles_within = 0.1
"""


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def launch(name, command, *args):
    return f"[servers.{name}]\ncommand = {json.dumps(str(command))}\nargs = {json.dumps(list(map(str, args)))}\n"


class Shop:
    """The stand-in server's folder, and contract files for it."""

    def __init__(self, folder):
        self.folder = folder

    def command(self, era="2026"):
        return [sys.executable, "-S", str(SHOP), str(self.folder), era]

    def file(self, text="", era="2026", top=""):
        path = self.folder / "saga.toml"
        path.write_text(f"{top}\n{launch('shop', *self.command(era))}{text}", encoding="utf-8")
        return path

    def set(self, name, text=""):
        (self.folder / f"{name}.new").write_text(text)
        (self.folder / f"{name}.new").replace(self.folder / name)

    def did(self, kind):
        path = self.folder / "ledger"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


@asynccontextmanager
async def gateway(path):
    """The gateway in this process. Its servers are processes of their own."""
    from saga.mcp import _config, _gateway

    config = _config.read(path)
    async with _gateway.running(config, path, None, None) as running:
        yield running.server


@asynccontextmanager
async def through(path, era="2026", **options):
    from mcp import Client

    async with gateway(path) as server, Client(server, mode=MODES[era], **options) as client:
        yield client


def text(result):
    return "\n".join(block.text for block in result.content)


def state(result):
    return result.meta["staged-saga/saga"]["state"]


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)


class Plan:
    def __init__(self, client, handle):
        self.client, self.handle = client, handle

    @classmethod
    async def begin(cls, client):
        return cls(client, (await client.call_tool("saga_begin")).structured_content["saga_handle"])

    async def __call__(self, tool, /, **arguments):
        return await self.client.call_tool(tool, arguments | {"saga_handle": self.handle})
