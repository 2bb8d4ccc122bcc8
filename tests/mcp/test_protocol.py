"""Results, lists and questions, as the specification defines them."""

import json

import pytest

from tests.mcp.harness import CHARGE, MODES, Plan, gateway, in_loop, state, text, through, until

URL = "https://shop.example/connect?token=a1b2c3d4e5f6a7b8c9"
VISIT = {"mode": "url", "url": URL, "message": "Connect your account"}
VISIT_FIRST = {"code": -32042, "message": "Not connected", "data": {"elicitations": [VISIT | {"elicitationId": "e1"}]}}


def user(asked, *modes):
    """A client's options, for a user who accepts every question of these modes."""
    from mcp import types

    async def answer(context, params):
        asked.append(params)
        return types.ElicitResult(action="accept")

    declared = types.ElicitationCapability.model_validate({mode: {} for mode in modes})
    return {"elicitation_callback": answer, "elicitation_capabilities": declared}


@pytest.mark.parametrize("era", MODES)
@pytest.mark.parametrize("kind", ["deferred", 7])
@in_loop
async def test_a_result_of_an_unknown_type_is_not_a_success(shop, era, kind):
    shop.set("fault", "raw")
    shop.set("reply", json.dumps({"resultType": kind, "content": [{"type": "text", "text": "Charged"}]}))
    async with through(shop.file(CHARGE, era)) as client:
        assert state(await client.call_tool("tip", {"cents": 9})) == "unknown"
        assert state(await client.call_tool("tip", {"cents": 10})) == "confirmed"


@in_loop
async def test_a_task_that_was_not_asked_for_is_followed(shop):
    shop.set("fault", "raw")
    shop.set("reply", json.dumps({"task": {"taskId": "task-1", "status": "working", "pollInterval": 1}}))
    shop.set("end", "forgotten")
    async with through(shop.file("", "2025")) as client:
        assert state(await client.call_tool("tip", {"cents": 9})) == "unknown"
    assert shop.did("poll")


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize(("end", "outcome"), [("failed", "unknown"), ("done", "confirmed")])
@in_loop
async def test_a_2025_task_is_judged_by_its_status_and_not_only_by_its_result(shop, asks, end, outcome):
    shop.set("end", end)
    async with through(shop.file("tools.export.retry.backoff = 0.01", "2025")) as client:
        assert state(await client.call_tool("export", {"ask": asks})) == outcome


def refuse():
    from mcp.shared.exceptions import MCPError

    raise MCPError(-32602, "Invalid cursor")


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: ("a", ""), "": ("b", None)}, "ab"),
        ({None: ("", "x"), "x": ("", ""), "": ("b", None)}, "b"),
        ({None: ("a", ""), "": ("a", "")}, "a"),
        ({None: ("a", "x"), "x": ("b", ""), "": ("a", "x")}, "ab"),
        ({None: ("a", ""), "": ("", "")}, "a"),
        ({None: ("a", "")}, "a"),
    ],
)
@in_loop
async def test_an_empty_cursor_is_followed_and_may_turn_out_to_be_the_end(pages, names):
    from saga.mcp._paging import all_pages

    async def fetch(cursor):
        items, next = pages.get(cursor) or refuse()
        return {"tools": [{"name": name} for name in items], "nextCursor": next}

    assert "".join(tool["name"] for tool in await all_pages(fetch, "tools")) == names


@pytest.mark.parametrize("era", MODES)
@pytest.mark.parametrize("modes", [(), ("form", "url")])
@in_loop
async def test_a_call_that_needs_a_visit_first_has_not_run(shop, era, modes):
    from mcp.shared.exceptions import MCPError

    asked = []
    shop.set("fault", "raw")
    shop.set("reply", json.dumps(VISIT_FIRST))
    async with through(shop.file(CHARGE, "2025"), era, **user(asked, *modes)) as client:
        if modes and era == "2025":
            with pytest.raises(MCPError) as raised:
                await client.call_tool("charge", {"cents": 9})
            assert (raised.value.code, raised.value.data) == (-32042, VISIT_FIRST["data"])
        else:
            reply = await client.call_tool("charge", {"cents": 9})
            assert state(reply) == "failed" and URL in text(reply)
        assert [it.url for it in asked] == ([URL] if modes and era == "2026" else [])
        assert state(await client.call_tool("charge", {"cents": 9})) == "confirmed"
    assert len(shop.did("charge")) == 1
    assert not any(b"shop.example" in path.read_bytes() for path in shop.folder.glob("saga.db*"))


@pytest.mark.parametrize(("server_era", "client_era"), [("2025", "2026"), ("2026", "2025"), ("2026", "2026")])
@in_loop
async def test_a_question_goes_only_to_a_client_that_takes_its_mode(shop, server_era, client_era):
    from mcp import Client

    params = VISIT | ({"elicitationId": "e1"} if server_era == "2025" else {})
    async with gateway(shop.file("no_effect = 'Not signed'", server_era)) as server:

        async def sign(*modes):
            asked = []
            async with Client(server, mode=MODES[client_era], **user(asked, *modes)) as client:
                return await client.call_tool("sign"), asked

        reply, asked = await sign("url")
        assert (state(reply), asked) == ("failed", [])
        shop.set("question", json.dumps({"method": "elicitation/create", "params": params}))
        reply, asked = await sign("form")
        assert (state(reply), asked) == ("failed", []) and URL in text(reply)
        reply, (question,) = await sign("url")
        assert (state(reply), question.url) == ("confirmed", URL) and URL not in text(reply)
        assert bool(question.elicitation_id) == (client_era == "2025")


@pytest.mark.parametrize("era", MODES)
@in_loop
async def test_a_commit_goes_on_once_the_user_has_made_a_visit(shop, era):
    asked = []
    shop.set("fault", "fine raw")
    shop.set("reply", json.dumps(VISIT_FIRST))
    async with through(shop.file(CHARGE, "2025", "plans = true"), era, **user(asked, "url")) as client:
        plan = await Plan.begin(client)
        await plan("charge", cents=1)
        await plan("charge", cents=2)
        reply = await plan("saga_commit")
    assert state(reply) == "committed" and URL not in text(reply) and [it.url for it in asked] == [URL]
    assert [it["args"]["cents"] for it in shop.did("charge")] == [1, 2]


@pytest.mark.parametrize("era", MODES)
@in_loop
async def test_a_question_that_nobody_answers_is_cancelled_before_its_attempt_times_out(shop, era):
    async def late(context, params):
        from mcp import types

        await until(lambda: shop.did("unsigned"))
        return types.ElicitResult(action="accept", content={"name": "too late"})

    file = shop.file("tools.sign = { no_effect = 'Not signed', timeout = 2 }")
    async with through(file, era, elicitation_callback=late) as client:
        assert state(await client.call_tool("sign")) == "failed"
    assert not shop.did("sign")
