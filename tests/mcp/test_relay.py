"""What the gateway does not manage, between each pair of protocol generations."""

import asyncio

import pytest

from tests.mcp.harness import in_loop, launch, state, text, through, until

ERAS = ["2025", "2026"]
SIGN = '\n[servers.shop.tools.sign]\nno_effect = "^Not signed"\n'


async def fill_in(context, params):
    from mcp import types

    return types.ElicitResult(action="accept", content={"name": f"Ada ({params.message})"})


async def sample(context, params):
    from mcp import types

    content = types.TextContent(text=f"Re: {params.messages[0].content.text}")
    return types.CreateMessageResult(role="assistant", content=content, model="none")


@pytest.mark.parametrize("server_era", ERAS)
@pytest.mark.parametrize("client_era", ERAS)
@in_loop
async def test_resources_prompts_progress_and_questions_pass_through(shop, server_era, client_era):
    from mcp import MCPError, types

    config = shop.file(f'prefix = "shop_"\ntools.find.no_effect = "No such"{SIGN}', server_era)
    async with through(config, client_era, elicitation_callback=fill_in, sampling_callback=sample) as client:
        assert (await client.read_resource("shop://item/7")).contents[0].text == "About shop://item/7"
        assert [it.uri for it in (await client.list_resources()).resources] == ["shop://hours"]
        assert len((await client.list_resource_templates()).resource_templates) == 1
        with pytest.raises(MCPError, match="No such resource"):
            await client.read_resource("other://thing")
        assert [it.name for it in (await client.list_prompts()).prompts] == ["shop_greet"]
        assert (await client.get_prompt("shop_greet", {"who": "Ada"})).messages[0].content.text == "greet Ada"
        completed = await client.complete(types.PromptReference(name="shop_greet"), {"name": "who", "value": "A"})
        assert completed.completion.values == ["greet:Ada"]

        assert text(await client.call_tool("shop_sign")) == "Signed by Ada (Which name?)"
        assert text(await client.call_tool("shop_slogan")) == "Re: A slogan"

        seen = []

        async def note(progress, total, message):
            seen.append((progress, total))

        await client.call_tool("shop_find", {"key": "none"}, progress_callback=note)
        assert seen == [(1, 2)]
    assert len(shop.did("sign")) == 1


@pytest.mark.parametrize("era", ERAS)
@in_loop
async def test_a_question_that_the_client_cannot_take_is_cancelled(shop, era):
    async with through(shop.file(SIGN, era), era) as client:
        assert state(await client.call_tool("sign")) == "failed"


@in_loop
async def test_an_answer_goes_only_to_the_request_that_asked(shop):
    from mcp import MCPError, types

    async with through(shop.file(SIGN), elicitation_callback=fill_in) as client:
        asked = await client.session.call_tool("sign", allow_input_required=True)
        answer = {"input": types.ElicitResult(action="accept", content={"name": "Ada"})}
        for name, token in [("slogan", asked.request_state), ("sign", "another")]:
            with pytest.raises(MCPError, match="No such request"):
                await client.call_tool(name, input_responses=answer, request_state=token)
        assert not shop.did("sign")
        done = await client.call_tool("sign", input_responses=answer, request_state=asked.request_state)
        assert text(done) == "Signed by Ada"


@in_loop
async def test_a_task_may_ask_for_input(shop):
    async with through(shop.file(), elicitation_callback=fill_in) as client:
        call = asyncio.create_task(client.call_tool("export", {"ask": True}))
        await until(lambda: shop.did("update"))
        shop.set("end", "well")
        assert state(await call) == "confirmed"
    assert [entry["responses"]["who"]["action"] for entry in shop.did("update")] == ["accept"]


@in_loop
async def test_two_servers_share_one_list_of_tools(shop):
    from mcp import MCPError

    (other := shop.folder / "other").mkdir()
    second = launch("second", *shop.command()[:3], other, "2025")
    with pytest.raises(ValueError, match=r"servers.second: two tools are named charge. Give this server a prefix"):
        async with through(shop.file(second)):
            pass
    async with through(shop.file(f'tools.refund.hidden = true\n{second}prefix = "b_"')) as client:
        assert {"b_refund", "refund"} & {tool.name for tool in (await client.list_tools()).tools} == {"b_refund"}
        with pytest.raises(MCPError, match="no tool named"):
            await client.call_tool("refund", {"id": "1"})
        await client.call_tool("b_refund", {"id": "1"})
    assert not shop.did("refund") and "refund-1" in (other / "ledger").read_text()
