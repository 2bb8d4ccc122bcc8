"""One call, one saga: what the client is told, judged by the stand-in server's ledger."""

import asyncio
import os
import signal
import subprocess
from itertools import pairwise

import pytest

from saga import Coordinator
from tests.mcp.harness import CHARGE, PROBE, UNDO, Plan, in_loop, state, text, through, until

ERAS = ["2025", "2026"]


@pytest.mark.parametrize("server_era", ERAS)
@pytest.mark.parametrize("client_era", ERAS)
@in_loop
async def test_a_call_goes_through_with_a_key_and_leaves_a_receipt(shop, server_era, client_era):
    async with through(shop.file(CHARGE, server_era), client_era) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools["charge"].input_schema["properties"]) == ["cents", "note"]
        assert "saga_begin" not in tools and tools["tip"].meta is None
        arguments = {"cents": 900, "note": {"call": None, "text": "{{ key }} ${HOME}"}}
        results = [await client.call_tool("charge", arguments | {"idempotency_key": "mine"}) for _ in range(2)]
    assert [result.structured_content for result in results] == [{"id": "charge-1"}, {"id": "charge-2"}]
    with Coordinator(f"sqlite:///{shop.folder}/saga.db", background=False) as coordinator:
        receipt = coordinator.receipt(results[0].meta["staged-saga/saga"]["id"])
    assert receipt.state == "committed"
    assert shop.did("charge")[0]["args"] == arguments | {"idempotency_key": receipt.operations[0].key}


@pytest.mark.parametrize(
    ("contract", "faults", "outcome", "charges"),
    [
        ("", "decline", "failed", 0),
        ("", "busy busy", "confirmed", 1),
        ("", "error", "unknown", 0),
        ("", "late-error", "unknown", 1),
        (UNDO, "die", "unknown", 1),
        ("error_if = \"{{ starts_with(text, 'Error') }}\"", "soft", "unknown", 0),
        ("idempotent = true", "die", "confirmed", 1),
        ("idempotent = true\nwait = 1", "late-error" + " decline" * 30, "unknown", 1),
        (PROBE, "die", "confirmed", 1),
        (PROBE, "error", "confirmed", 1),
        (PROBE + "verify = true", "drop", "failed", 0),
        (PROBE + "verify = true", "", "confirmed", 1),
        (PROBE + "timeout = 2", "hang", "confirmed", 1),
    ],
    ids=lambda value: value[-14:] if isinstance(value, str) else None,
)
@in_loop
async def test_the_client_is_told_what_is_known(shop, contract, faults, outcome, charges):
    shop.set("fault", faults)
    async with through(shop.file(CHARGE + contract)) as client:
        result = await client.call_tool("charge", {"cents": 900})
    told = "unknown" if state(result) == "running" else state(result)  # it is being sent again just now
    assert (told, result.is_error, len(shop.did("charge"))) == (outcome, outcome != "confirmed", charges), text(result)
    assert ("do not say that it is done" in text(result)) == (outcome == "unknown")


@in_loop
async def test_arguments_that_do_not_fit_are_not_sent(shop):
    async with through(shop.file(CHARGE.replace("till", "till:{{ args.cents }}"))) as client:
        for arguments, words in [({"cents": "nine"}, "not of type 'integer'"), ({}, "'cents' is a required")]:
            result = await client.call_tool("charge", arguments)
            assert state(result) == "failed" and words in text(result), text(result)
        result = await client.call_tool("charge", {"cents": 9, "saga_handle": "plan_1"})
        assert result.is_error and "plans = true" in text(result)
    assert not shop.did("charge")


@in_loop
async def test_a_repeat_of_an_unknown_call_is_not_sent_even_after_a_restart(shop):
    shop.set("fault", "late-error")
    for _ in range(2):
        async with through(shop.file()) as client:
            results = [await client.call_tool("charge", {"cents": 900}) for _ in range(2)]
            assert [state(result) for result in results] == ["unknown"] * 2
    assert len(shop.did("charge")) == 1


@pytest.mark.parametrize("era", ERAS)
@in_loop
async def test_a_client_that_left_and_asks_again_gets_the_first_result(shop, era):
    shop.set("fault", "hang")
    async with through(shop.file(), era) as client:
        first = asyncio.create_task(client.call_tool("charge", {"cents": 900}))
        await until(lambda: shop.did("charge"))
        first.cancel()
        await asyncio.wait([first])
        await client.list_tools()
        shop.set("go")
        again = await client.call_tool("charge", {"cents": 900})
        assert again.structured_content == {"id": "charge-1"} and "repeats" in text(again)
        assert (await client.call_tool("charge", {"cents": 900})).structured_content == {"id": "charge-2"}


@in_loop
async def test_a_business_key_joins_calls(shop):
    async with through(shop.file(CHARGE + 'business_key = "order:{{ args.note }}"')) as client:
        calls = [{"cents": 9, "note": 1}, {"cents": 9, "note": 1}, {"cents": 8, "note": 1}]
        results = [await client.call_tool("charge", arguments) for arguments in calls]
    assert [result.is_error for result in results] == [False, False, True]
    assert results[1].structured_content == {"id": "charge-1"} and len(shop.did("charge")) == 1


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@in_loop
async def test_a_server_that_died_is_started_again_and_a_call_meanwhile_was_not_sent(shop):
    async with through(shop.file(CHARGE + "retry.attempts = 2")) as client:
        shop.set("down")
        os.kill(pid := shop.did("start")[0]["pid"], signal.SIGKILL)
        await until(lambda: has_ended(pid))
        await asyncio.sleep(0.2)  # this loop also carries the news of it
        result = await client.call_tool("charge", {"cents": 900})
        assert state(result) == "failed" and "cannot be reached" in text(result)
        (shop.folder / "down").unlink()
        assert state(await client.call_tool("charge", {"cents": 900})) == "confirmed"
    assert len(shop.did("charge")) == 1 and has_ended(shop.did("start")[-1]["pid"])


@pytest.mark.parametrize("era", ERAS)
@in_loop
async def test_over_http_not_sent_and_denied_are_told_from_unknown(shop, era, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "a-secret-token")
    shop.set("token", "a-secret-token")
    with subprocess.Popen([*shop.command(era), "http"], stdout=subprocess.PIPE, text=True) as server:
        try:
            config = shop.folder / "saga.toml"
            config.write_text(
                f'[servers.shop]\nurl = "http://127.0.0.1:{int(server.stdout.readline())}/mcp"\n'
                'headers.Authorization = "Bearer ${SHOP_TOKEN}"\n[servers.shop.tools.charge]\nretry.attempts = 2\n'
            )
            async with through(config) as client:
                assert state(await client.call_tool("charge", {"cents": 1})) == "confirmed"
                shop.set("token", "another")
                refused = await client.call_tool("charge", {"cents": 2})
                assert state(refused) == "failed" and "401" in text(refused)
                shop.set("token", "a-secret-token")
                shop.set("fault", "die")
                assert state(await client.call_tool("charge", {"cents": 3})) == "unknown"
                server.wait()
                assert state(await client.call_tool("charge", {"cents": 4})) == "failed"
        finally:
            server.kill()
    assert [entry["args"]["cents"] for entry in shop.did("charge")] == [1, 3]


@in_loop
async def test_a_secret_reaches_its_server_and_nothing_else(shop, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    monkeypatch.setenv("SAGA_MCP_TOKEN", "the-token-of-the-gateway")
    shop.set("fault", "leak")
    async with through(shop.file('env.SHOP_KEY = "${KEY}"' + CHARGE)) as client:
        assert "Card declined for ***" in text(await client.call_tool("charge", {"cents": 900}))
    assert {"KEY", "SAGA_MCP_TOKEN"}.isdisjoint(shop.did("start")[0]["env"])
    assert not any(b"hunter2" in path.read_bytes() for path in shop.folder.glob("saga.db*"))


@pytest.mark.parametrize("era", ERAS)
@in_loop
async def test_a_task_is_polled_no_faster_than_its_server_asks(shop, era):
    async with through(shop.file(era=era)) as client:
        call = asyncio.create_task(client.call_tool("export"))
        await until(lambda: len(shop.did("poll")) >= 2)
        assert not call.done()
        shop.set("end", "well")
        assert (await call).structured_content == {"id": "task-1"}
    times = [entry["at"] for entry in shop.did("export") + shop.did("poll")]
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.29


@pytest.mark.parametrize(("end", "outcome"), [("declined", "failed"), ("failed", "unknown"), ("forgotten", "unknown")])
@in_loop
async def test_a_task_that_fails_or_is_forgotten_proves_nothing(shop, end, outcome):
    shop.set("end", end)
    whole = 'writes = "{{ server }}", wait = 3600'
    contract = f'tools.export = {{ no_effect = "declined", retry.attempts = 1, {whole} }}\ntools.tip = {{ {whole} }}'
    async with through(shop.file(contract)) as client:
        result = await client.call_tool("export")
        assert state(await client.call_tool("tip", {"cents": 1})) == "confirmed"
    assert (state(result), result.is_error) == (outcome, True)
    assert len(shop.did("export")) == 1 or outcome == "failed"  # which may be tried again
    assert ("A person needs to look" in text(result)) == (outcome == "unknown")


@in_loop
async def test_an_abort_waits_for_a_task_and_undoes_it(shop):
    contract = '[servers.shop.tools.export]\nwait = 0.2\nundo = { tool = "refund", arguments.id = "{{ result.id }}" }'
    async with through(shop.file(contract, top="plans = true")) as client:
        plan = await Plan.begin(client)
        assert state(await plan("export")) == "pending"
        assert state(await plan("saga_abort")) == "aborting" and not shop.did("refund")
        shop.set("end", "well")
        await until(lambda: shop.did("refund"))
    assert shop.did("refund")[0]["args"] == {"id": "task-1"}
