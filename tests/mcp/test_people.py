"""Calls that wait for a person: an unknown outcome, and an approval."""

import asyncio

import pytest

from saga import Coordinator
from tests.mcp.harness import CHARGE, MODES, UNDO, Plan, in_loop, state, text, through, until

WHOLE = '[servers.shop.tools.{}]\nwrites = "{{{{ server }}}}"\nwait = 3600\n'


def operator(shop):
    return Coordinator(f"sqlite:///{shop.folder}/saga.db", background=False)


async def drafted(shop):
    from saga.mcp import _catalog, _config, _draft

    file, (command, *args) = shop.file(), shop.command()
    async with _catalog.connected(_config.read(file), file) as ([upstream], _):
        file.write_text(_draft.draft("shop", {"command": command, "args": args}, upstream.tools))
    return file


@in_loop
async def test_under_a_draft_an_error_blocks_only_its_own_repeat_and_writes_still_take_turns(shop):
    shop.set("fault", "late-error slow slow slow")
    async with through(await drafted(shop)) as client:
        for _ in range(2):
            reply = await client.call_tool("charge", {"cents": 1})
            assert state(reply) == "unknown" and "Something broke" in text(reply)
            assert "A person needs to look" in text(reply) and "refuses=" not in text(reply)
        replies = await asyncio.gather(*(client.call_tool("charge", {"cents": n}) for n in (2, 3, 4)))
        assert [state(it) for it in replies] == ["confirmed"] * 3
    charges, ends = shop.did("charge"), shop.did("end")
    assert len(charges) == 4 and all(end["at"] < next["at"] for end, next in zip(ends, charges[2:], strict=False))


@in_loop
async def test_a_retry_by_a_person_waits_for_its_turn(shop):
    shop.set("fault", "error hang")
    async with through(shop.file(WHOLE.format("charge") + WHOLE.format("tip"))) as client:
        id = (await client.call_tool("charge", {"cents": 1})).meta["staged-saga/saga"]["id"]
        tipping = asyncio.create_task(client.call_tool("tip", {"cents": 2}))
        await until(lambda: shop.did("tip"))
        with operator(shop) as coordinator, coordinator._runtime.store.connection() as connection:
            coordinator.retry(coordinator.receipt(id).operations[0].key, by="owner", why="it was not charged")
            await until(lambda: connection.exec_driver_sql("SELECT count(*) FROM saga_places").scalar() == 2)
        assert not shop.did("charge")
        shop.set("go")
        await tipping
        await until(lambda: shop.did("charge"))


@pytest.mark.parametrize(
    ("fault", "charge"),
    [
        ("late-error", '[servers.shop.tools.charge]\nwrites = "shop"\n'),
        ("late-error", WHOLE.format("charge") + UNDO),
        ("hang", WHOLE.format("charge") + "timeout = 0.2\n"),
    ],
    ids=["a named resource", "it may need an undo", "it may be running"],
)
@in_loop
async def test_a_call_that_must_wait_for_a_person_is_told_so_at_once(shop, fault, charge):
    shop.set("fault", fault)
    async with through(shop.file(charge.replace("3600", "1") + WHOLE.format("tip"))) as client:
        assert state(await client.call_tool("charge", {"cents": 1})) == "unknown"
        said = text(await client.call_tool("tip", {"cents": 2}))
        assert "needs a person. Waiting will not help" in said and "wait=" not in said and "saga attention" not in said
    assert not shop.did("tip")


def user(asked, action, **content):
    from mcp import types

    async def answer(context, params):
        asked.append(params.message)
        return types.ElicitResult(action=action, content=content or None)

    return {"elicitation_callback": answer}


@pytest.mark.parametrize("era", MODES)
@pytest.mark.parametrize(
    ("action", "content", "outcome"),
    [("accept", {"approve": True}, "confirmed"), ("accept", {}, "discarded"), ("decline", {}, "discarded")],
)
@in_loop
async def test_a_client_may_approve_where_the_file_allows_it(shop, era, action, content, outcome):
    asked = []
    async with through(shop.file(CHARGE + 'approval = "client"'), era, **user(asked, action, **content)) as client:
        reply = await client.call_tool("charge", {"cents": 900, "note": "a\nb\u202e"})
    assert state(reply) == outcome and reply.is_error == (outcome != "confirmed"), text(reply)
    assert asked == ['Approve this call of charge?\n{\n  "cents": 900,\n  "note": "a\\nb\\u202e"\n}']
    assert len(shop.did("charge")) == (outcome == "confirmed")
    assert ("the client's user denied it" in text(reply)) == reply.is_error


@pytest.mark.parametrize(("approval", "can_answer"), [("true", True), ('"client"', False)])
@in_loop
async def test_otherwise_an_operator_decides(shop, approval, can_answer):
    asked = []
    options = user(asked, "accept", approve=True) if can_answer else {}
    async with through(shop.file(f"{CHARGE}approval = {approval}\nwait = 0.1"), **options) as client:
        assert "waits for approval" in text(await client.call_tool("charge", {"cents": 900}))
    with operator(shop) as coordinator:
        assert len(coordinator.approvals()) == 1 and not asked and not shop.did("charge")


@pytest.mark.parametrize(("approve", "end", "done"), [(True, "committed", 2), (False, "aborted", 0)])
@in_loop
async def test_a_plan_asks_at_its_commit(shop, approve, end, done):
    asked, file = [], shop.file(CHARGE + 'approval = "client"', top="plans = true")
    async with through(file, **user(asked, "accept", approve=approve)) as client:
        plan = await Plan.begin(client)
        assert [state(await plan("charge", cents=n)) for n in (1, 2)] == ["staged"] * 2 and not asked
        assert state(await plan("saga_commit")) == end
    assert (len(asked), len(shop.did("charge"))) == (done or 1, done)


@in_loop
async def test_a_question_that_its_client_leaves_is_a_denial(shop):
    asked = asyncio.Event()

    async def never(context, params):
        asked.set()
        await asyncio.Event().wait()

    async with through(shop.file(CHARGE + 'approval = "client"'), "2025", elicitation_callback=never) as client:
        calling = asyncio.create_task(client.call_tool("charge", {"cents": 900}))
        await asked.wait()
        calling.cancel()
        with operator(shop) as coordinator:
            await until(lambda: not coordinator.approvals())
    assert not shop.did("charge")
