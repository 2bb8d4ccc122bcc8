"""One contract file means the same under the gateway and under every framework's MCP client."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from saga import Coordinator

pytest.importorskip("mcp")

from .frameworks import mcp_shapes
from .frameworks.mcp_shapes import ONE, TWO


def forms(name):
    return f"{{{{ [{name}, {name}.result, {name}[0].id, {name}[*].id] }}}}"


GET = {"tool": "get", "arguments": {"shape": "{{ args.shape }}"}}
FOUND = {"found": "{{ reply[0].id }}", "result": f"{{{{ {{seen: {forms('reply')[2:-2]}}} }}}}", "settles_within": 0}
TOOLS = {
    "get": {"read_only": True},
    "make": {"snapshot": GET, "undo": {"tool": "note", "arguments": {"seen": [forms("result"), forms("before")]}}},
    "lose": {"probe": GET | FOUND, "undo": {"tool": "note", "arguments": {"seen": "{{ result.seen }}"}}},
    "refuse": {"no_effect": ["Too much"], "stageable": False},
}
SEEN = {
    "none": [[], [], None, []],
    "one": [[ONE], [ONE], "a", ["a"]],
    "several": [[ONE, TWO], [ONE, TWO], "a", ["a", "b"]],
    "none as text": ["", None, None, []],
    "one as text": [ONE, None, "a", ["a"]],
    "several as text": ['{"id": "a"}\n{"id": "b"}', None, "a", ["a", "b"]],
    "object": [ONE, None, None, None],
    "text": ["1001", None, None, None],
    "wrapped text": ["1001", "1001", None, None],
    "flag": [True, True, None, None],
}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


@asynccontextmanager
async def opened(url, effects):
    with Coordinator(url, effects, background=False) as coordinator:
        yield coordinator


@asynccontextmanager
async def effects_under(client, ledger):
    command = {"command": sys.executable, "args": [mcp_shapes.__file__, str(ledger)]}
    if client == "gateway":
        from saga.mcp import load

        (file := ledger.with_suffix(".toml")).write_text(f"servers.shapes = {toml(command | {'tools': TOOLS})}")
        with load(file) as loaded:
            yield list(loaded.values())
        return
    if client == "openai_agents":
        server = pytest.importorskip("agents.mcp").MCPServerStdio(command, client_session_timeout_seconds=60)
    elif client == "pydantic_ai":
        server = pytest.importorskip("pydantic_ai.mcp").MCPToolset(mcp_shapes.server_for(ledger))
    else:
        server = pytest.importorskip("langchain.mcp").MCPAdapter(mcp_shapes.server_for(ledger))
    async with server:
        yield await pytest.importorskip(f"saga.integrations.{client}").as_effects(server, contracts={"tools": TOOLS})


@pytest.mark.parametrize("client", ["gateway", "langchain", "pydantic_ai", "openai_agents"])
def test_a_reply_has_one_shape_under_every_client(client, tmp_path):
    ledger, url = tmp_path / "ledger", f"sqlite:///{tmp_path / 'saga.db'}"

    async def undone(coordinator, name, shape):
        ledger.write_text("")
        with suppress(ZeroDivisionError):
            async with coordinator.saga() as s:
                await s.ainvoke(name, {"shape": shape})
                raise ZeroDivisionError
        return json.loads(ledger.read_text())

    async def main():
        async with effects_under(client, ledger) as effects, opened(url, effects) as coordinator:
            for shape, seen in SEEN.items():
                before = SEEN["one as text"] if shape == "object" else seen  # a snapshot keeps only the data
                assert await undone(coordinator, "make", shape) == [seen, before], shape
                if seen[2]:
                    assert await undone(coordinator, "lose", shape) == seen, shape
            async with coordinator.turn("chat", "1", atomic=False) as turn:
                await turn.ainvoke("refuse", {}, "1")
                assert "Too much" in (await turn.afinish("Done.")).text

    asyncio.run(main())


@pytest.mark.parametrize("client", ["pydantic_ai", "openai_agents"])
def test_a_model_gets_only_its_clients_output_of_a_reply_that_a_table_reads(client, tmp_path):
    from .openai_scripts import agent, outputs
    from .test_pydantic_ai import Agent, MCPToolset, Model, call, returns

    adapter, ledger = pytest.importorskip(f"saga.integrations.{client}"), tmp_path / "ledger"

    async def main():
        if client == "pydantic_ai":
            server = MCPToolset(mcp_shapes.server_for(ledger))
        else:
            command = {"command": sys.executable, "args": [mcp_shapes.__file__, str(ledger)]}
            server = pytest.importorskip("agents.mcp").MCPServerStdio(command, client_session_timeout_seconds=60)
        async with server:
            effects = await adapter.as_effects(server, contracts={"tools": TOOLS})
            async with opened(f"sqlite:///{tmp_path / 'saga.db'}", effects) as coordinator:
                if client == "pydantic_ai":
                    for guards in ([adapter.SagaCapability(coordinator)], []):
                        model = Model(call("make", shape="object"), "Made.")
                        result = await Agent(model, toolsets=[server], capabilities=guards).run("Make it.")
                        assert returns(result)[0].content == ONE
                else:
                    support = agent([], ("make", {"shape": "object"}), "Made.", mcp_servers=[server])
                    await adapter.SagaRunner(coordinator).run(support, "Make it.")
                    assert outputs(support) == [[{"type": "input_text", "text": "made"}]]

    asyncio.run(main())
