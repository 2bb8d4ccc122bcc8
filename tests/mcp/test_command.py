"""`saga mcp` as a process: its two transports, signals, and a SIGKILL in the middle of a task."""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

from tests.mcp.harness import CHARGE, MODES, UNDO, Plan, in_loop, state, text, until
from tests.mcp.test_relay import fill_in

TOKEN = "correct-horse-battery"


@contextmanager
def started(config, *options, **env):
    command = [sys.executable, "-m", "saga", "mcp", str(config), *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAGA_")}
    with subprocess.Popen(command, env=inherited | env, cwd=config.anchor, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def send(process, method, id=None, **params):
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
    print(json.dumps(message), file=process.stdin, flush=True)


def reply(process):
    return json.loads(process.stdout.readline())["result"]


def call(process, name, **arguments):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    send(process, "tools/call", 2, name=name, arguments=arguments, _meta=meta)


def test_a_task_and_a_plan_outlive_a_sigkill(shop):
    config = shop.file(CHARGE + UNDO, top="plans = true\nlease = 3")
    with started(config) as first:
        info = {"name": "test", "version": "1"}
        send(first, "initialize", 1, protocolVersion="2025-11-25", capabilities={}, clientInfo=info)
        assert reply(first)["protocolVersion"] == "2025-11-25"
        send(first, "notifications/initialized")
        send(first, "tools/call", 2, name="saga_begin")
        handle = reply(first)["structuredContent"]
        send(first, "tools/call", 3, name="charge", arguments={"cents": 900, **handle})
        assert reply(first)["structuredContent"] == {"id": "charge-1"}
        send(first, "tools/call", 4, name="export")
        asyncio.run(until(lambda: shop.did("poll")))
        first.send_signal(signal.SIGKILL)
        first.wait()
    polls = len(shop.did("poll"))
    with started(config) as second:
        asyncio.run(until(lambda: len(shop.did("poll")) > polls + 1))
        shop.set("end", "well")
        call(second, "export")
        assert reply(second)["structuredContent"] == {"id": "task-1"}
        call(second, "saga_abort", **handle)
        assert reply(second)["structuredContent"]["state"] == "aborted"

        shop.set("fault", "hang")
        call(second, "tip", cents=1)
        asyncio.run(until(lambda: shop.did("tip")))
        second.terminate()
        shop.set("go")
        assert reply(second)["structuredContent"] == {"id": "tip-1"}
        assert second.wait() == 0 and second.stdout.read() == "" and "Traceback" not in second.stderr.read()
    assert (len(shop.did("export")), len(shop.did("refund"))) == (1, 1)
    assert states(shop) == ["aborted", "committed", "committed"]


def states(shop):
    with closing(sqlite3.connect(shop.folder / "saga.db")) as journal:
        return sorted(state for (state,) in journal.execute("select state from saga_sagas"))


@in_loop
async def test_over_http_with_a_token(shop):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    top = 'plans = true\nallowed_hosts = ["gateway.test"]\nallowed_origins = ["https://app.test"]'
    with started(shop.file(CHARGE + UNDO, "2025", top), "--http", "0", SAGA_MCP_TOKEN=TOKEN) as process:
        url = re.fullmatch(r"saga: serving (http://127.0.0.1:\d+/mcp)\n", process.stderr.readline())[1]
        bearer = {"Authorization": f"Bearer {TOKEN}"}
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
            hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
            message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
            for headers, status in [
                ({}, 401),
                ({"Authorization": f"Bearer {TOKEN}x"}, 401),
                (bearer | {"Host": "elsewhere.test"}, 421),
                (bearer | {"Origin": "https://elsewhere.test"}, 403),
                (bearer | {"Host": "gateway.test:8000", "Origin": "https://app.test"}, 200),
            ]:
                response = await http.post(url, json=message, headers=headers)
                assert response.status_code == status and TOKEN not in response.text

            http.headers.update(bearer)
            plan = None
            for mode in MODES.values():
                transport = streamable_http_client(url, http_client=http)
                async with Client(transport, mode=mode, elicitation_callback=fill_in) as client:
                    assert client.protocol_version.startswith("2025" if mode == "legacy" else "2026")
                    assert "Signed by Ada" in text(await client.call_tool("sign"))
                    if plan is None:
                        plan = await Plan.begin(client)
                        await plan("charge", cents=900)
                    else:
                        assert state(await Plan(client, plan.handle)("saga_abort")) == "aborted"
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output) == (0, "") and TOKEN not in errors and "Traceback" not in errors
    assert len(shop.did("refund")) == 1


@in_loop
async def test_a_client_that_drops_a_question_is_asked_again_when_it_repeats_its_call(shop):
    from mcp import Client, StdioServerParameters, types

    asked = []

    async def answer(context, params):
        asked.append(params.message)
        if len(asked) == 1:
            await asyncio.Event().wait()
        return types.ElicitResult(action="accept", content={"approve": True})

    file = shop.file(CHARGE + 'approval = "client"\nwait = 1')
    command = StdioServerParameters(command=sys.executable, args=["-m", "saga", "mcp", str(file)])
    async with Client(command, elicitation_callback=answer) as client:
        first = asyncio.create_task(client.call_tool("charge", {"cents": 900}))
        await until(lambda: asked)
        first.cancel()
        assert state(await client.call_tool("charge", {"cents": 900})) == "confirmed"
    assert (len(asked), len(shop.did("charge"))) == (2, 1)
