"""Replies that are not marked `isError`, and say that they failed or are not finished."""

import pytest

from tests.mcp.harness import CHARGE, PROBE, Plan, in_loop, state, text, through, until

TIP = "[servers.shop.tools.tip]\nwait = 0.3\n"
UNDO = 'undo.tool = "refund"\nundo.arguments.id = "{{ result.id }}"\n'
NOT_OK = '{"ok": false, "error": "no_such_card"}'


@pytest.mark.parametrize(
    ("contract", "reply", "outcome", "tips"),
    [
        ("", "Error: no such card", "unknown", 0),
        ("", NOT_OK, "unknown", 0),
        ("", "queued", "pending", 0),
        ("", "Thanks!", "confirmed", 0),
        ("no_effect = '^Error: no such'", "Error: no such card", "failed", 0),
        ("no_effect = 'no_such_card'", NOT_OK, "failed", 0),
        ("no_effect = 'Thanks'", "Thanks!", "confirmed", 0),
        ("try_again = '^Error: busy'", "Error: busy", "confirmed", 1),
        ("error_if = false", "queued", "confirmed", 0),
        ("error_if = \"{{ text == 'Nope' }}\"", "Error: is the title of this tip", "confirmed", 0),
        ("error_if = \"{{ text == 'Nope' }}\"", "Nope", "unknown", 0),
    ],
)
@in_loop
async def test_a_reply_is_read_by_the_contract_and_then_by_the_table(shop, contract, reply, outcome, tips):
    shop.set("fault", "just-say")
    shop.set("reply", reply)
    async with through(shop.file(TIP + contract)) as client:
        result = await client.call_tool("tip", {"cents": 1})
    assert (state(result), result.is_error, len(shop.did("tip"))) == (outcome, outcome != "confirmed", tips)
    assert (reply in text(result) or tips) and "ErrorReply" not in text(result), text(result)


@in_loop
async def test_a_refusal_settles_nothing_while_an_earlier_attempt_is_open(shop):
    shop.set("fault", "late-error" + " just-say" * 30)
    shop.set("reply", "Error: already tipped")
    async with through(shop.file(TIP + "idempotent = true\nno_effect = 'already'")) as client:
        await client.call_tool("tip", {"cents": 1})
        await until(lambda: len((shop.folder / "fault").read_text().split()) < 29)
        assert state(await client.call_tool("tip", {"cents": 1})) in ("unknown", "running")


@pytest.mark.parametrize("more", ["", 'sensitive = "result"'])
@in_loop
async def test_a_failed_reply_shows_no_secret(shop, monkeypatch, more):
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    shop.set("fault", "just-say")
    shop.set("reply", "Error: hunter2-hunter2 may not see 4242")
    async with through(shop.file('env.SHOP_KEY = "${KEY}"\n' + TIP + more)) as client:
        told = text(await client.call_tool("tip", {"cents": 1}))
    assert "hunter2" not in told and ("may not see 4242" in told) == (not more)


@in_loop
async def test_a_queued_reply_with_no_probe_is_flagged(shop, caplog):
    shop.set("fault", "say")
    shop.set("reply", "queued")
    async with through(shop.file(TIP)) as client:
        await client.call_tool("tip", {"cents": 1})
        await until(lambda: "needs a person" in caplog.text)
    assert "it has no probe to follow it" in caplog.text and len(shop.did("tip")) == 1


@in_loop
async def test_a_queued_reply_is_followed_by_the_probe_and_undone_by_its_id(shop):
    shop.set("fault", "say")
    shop.set("reply", '{"id": "job-7", "status": "queued"}')
    shop.set("found", '{"status": "running"}')
    probe = """probe.tool = "find"
    probe.arguments.key = "{{ result.id }}"
    probe.pending = "{{ reply.status == 'running' }}"
    probe.found = "{{ reply.status == 'done' }}"
    """
    async with through(shop.file(TIP + UNDO + probe, top="plans = true")) as client:
        plan = await Plan.begin(client)
        assert state(await plan("tip", cents=1)) == "pending"
        assert state(await plan("saga_abort")) == "aborting" and not shop.did("refund")
        shop.set("found", '{"status": "done"}')
        await until(lambda: shop.did("refund"))
    assert (shop.did("find")[0]["args"], shop.did("refund")[0]["args"]) == ({"key": "job-7"}, {"id": "job-7"})


@pytest.mark.parametrize("fault", ["die", "say"])
@in_loop
async def test_what_a_probe_finds_stands_whatever_its_reply_reads_as(shop, fault):
    shop.set("fault", fault)
    shop.set("reply", "Error: the mail was not sent")
    shop.set("found", '{"id": "charge-1", "seen": true, "status": "failed"}')
    async with through(shop.file(CHARGE + PROBE)) as client:
        assert state(await client.call_tool("charge", {"cents": 900})) == "confirmed"
    assert len(shop.did("charge")) == 1


@pytest.mark.parametrize(
    ("reply", "outcome"), [("Error: no such report", "failed"), ("Error: disk full", "unknown"), ("queued", "pending")]
)
@in_loop
async def test_a_tasks_result_is_read_alike(shop, reply, outcome):
    shop.set("end", "say")
    shop.set("reply", reply)
    contract = "[servers.shop.tools.export]\nno_effect = 'no such'\nretry.attempts = 1\nwait = 0.5"
    async with through(shop.file(contract)) as client:
        result = await client.call_tool("export")
        while state(result) == "pending" and "A person" not in text(result):
            result = await client.call_tool("export")
    assert state(result) == outcome


@pytest.mark.parametrize(
    ("contract", "reply", "ends", "calls"),
    [
        (UNDO, "Error: too late", "aborting", 0),
        (UNDO + "undo.try_again = 'busy'", "Error: busy", "aborted", 1),
        (UNDO + "undo.error_if = false", "Error: too late", "aborted", 0),
    ],
)
@in_loop
async def test_an_undos_reply_is_read_alike(shop, contract, reply, ends, calls):
    shop.set("fault", "fine just-say")
    shop.set("reply", reply)
    async with through(shop.file(TIP + contract, top="plans = true")) as client:
        plan = await Plan.begin(client)
        await plan("tip", cents=1)
        assert (state(await plan("saga_abort")), len(shop.did("refund"))) == (ends, calls)


@pytest.mark.parametrize("reply", ["Error: busy", "queued"])
@in_loop
async def test_an_undo_goes_to_its_next_step_only_after_a_success(shop, reply):
    shop.set("fault", "fine just-say")
    shop.set("reply", reply)
    steps = ", ".join(f'{{ tool = "{tool}", arguments.id = "x" }}' for tool in ("refund", "capture"))
    contract = f"undo = {{ idempotent = true, steps = [{steps}] }}"
    async with through(shop.file(TIP + contract, top="plans = true")) as client:
        plan = await Plan.begin(client)
        await plan("tip", cents=1)
        await plan("saga_abort")
        await until(lambda: shop.did("capture"))
    assert len(shop.did("refund")) == 1
