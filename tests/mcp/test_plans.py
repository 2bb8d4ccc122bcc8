"""Several calls in one saga, through begin, commit and abort. And the same contracts from Python."""

import asyncio
import json

import pytest

from saga import Aborted, Coordinator
from tests.mcp.harness import CHARGE, PROBE, UNDO, Plan, Shop, gateway, in_loop, state, text, through, until

PLANS = "plans = true"


@pytest.mark.parametrize("era", ["2025", "2026"])
@in_loop
async def test_a_staged_call_fits_its_schema_and_is_sent_at_the_commit_after_a_restart(shop, era):
    import jsonschema

    config = shop.file(CHARGE, top=PLANS)
    async with through(config, era) as client:
        plan = await Plan.begin(client)
        staged, again = await asyncio.gather(plan("charge", cents=900), plan("charge", cents=900))
        assert (staged.is_error, staged.structured_content["saga"]["state"]) == (False, "staged")
        assert "not done yet" in text(staged) and "repeats" in text(staged) + text(again)
        schema = (await client.list_tools()).tools[0].output_schema
        fits = jsonschema.Draft202012Validator(schema).is_valid
        assert fits(staged.structured_content) and fits({"id": "a"}) and not fits({"id": 1})
    assert not any(plan.handle.encode() in path.read_bytes() for path in shop.folder.glob("saga.db*"))
    async with through(config, era) as plan.client:
        assert (await plan("saga_status")).structured_content["state"] == "open" and not shop.did("charge")
        for _ in range(2):
            report = (await plan("saga_commit")).structured_content
            assert (report["state"], report["calls"][0]["result"]) == ("committed", {"id": "charge-1"})
        assert (await plan("saga_abort")).is_error and "committed" in text(await plan("charge", cents=1))
    assert len(shop.did("charge")) == 1


@in_loop
async def test_an_undo_gets_its_arguments_with_their_types_and_text_as_it_was(shop):
    note = '{ all = "{{ args.note }}", line = "For {{ args.note.text }}: {{ args.cents }}", no = "{{ args.note.no }}" }'
    undo = f'undo.tool = "refund"\nundo.arguments = {{ id = "{{{{ result.id }}}}", note = {note} }}'
    sent = {"text": "{{ key }} ${HOME} '`\"\\", "list": [1.5, True, None]}
    async with through(shop.file(CHARGE + undo, top=PLANS)) as client:
        plan = await Plan.begin(client)
        assert state(await plan("charge", cents=900, note=sent)) == "confirmed"
        assert state(await plan("saga_abort")) == "aborted"
    expected = {"id": "charge-1", "note": {"all": sent, "line": f"For {sent['text']}: 900"}}
    assert [entry["args"] for entry in shop.did("refund")] == [expected]


@pytest.mark.parametrize(("without", "end", "refunds"), [([], "aborted", 1), (["tip"], "committed", 0)])
@in_loop
async def test_a_failed_write_blocks_the_commit_unless_it_is_given_up(shop, without, end, refunds):
    async with through(shop.file(CHARGE + UNDO, top=PLANS)) as client:
        plan = await Plan.begin(client)
        await plan("charge", cents=900)
        assert state(await plan("tip", cents="lots")) == "failed"
        assert "still open" in text(await plan("saga_commit", without=["tap"]))
        assert state(await plan("saga_commit", without=without)) == end
    assert (len(shop.did("refund")), shop.did("tip")) == (refunds, [])


@in_loop
async def test_a_hold_is_confirmed_with_a_key_in_meta(shop):
    confirm = """
    confirm.tool = "capture"
    confirm.arguments.id = "{{ result.id }}"
    confirm.meta."shop/key" = "{{ key }}"
    confirm.idempotent = true
    """
    async with through(shop.file(CHARGE + UNDO + confirm, top=PLANS)) as client:
        plan = await Plan.begin(client)
        assert "reserved" in text(await plan("charge", cents=900)) and not shop.did("capture")
        shop.set("fault", "die")
        assert state(await plan("saga_commit")) == "committed"
    assert len(shop.did("capture")) == 1


@in_loop
async def test_an_undo_that_stops_half_way_is_not_taken_for_one_that_did_nothing(shop):
    steps = ", ".join(f'{{ tool = "{name}", arguments.id = "{{{{ result.id }}}}" }}' for name in ("refund", "capture"))
    undo = f'undo = {{ steps = [{steps}], idempotent = true, no_effect = "declined" }}'
    async with through(shop.file(CHARGE + undo, top=PLANS)) as client:
        plan = await Plan.begin(client)
        await plan("charge", cents=900)
        shop.set("fault", "fine decline")
        assert state(await plan("saga_abort")) == "aborted"
    assert (len(shop.did("refund")), len(shop.did("capture"))) == (2, 1)


@in_loop
async def test_a_forgotten_plan_is_aborted_and_a_wrong_handle_starts_nothing(shop):
    async with through(shop.file(CHARGE + UNDO, top=f"{PLANS}\nplan_timeout = 2")) as client:
        plan = await Plan.begin(client)
        id = (await plan("charge", cents=900)).meta["staged-saga/saga"]["id"]
        for wrong in (id, "", 7, "é"):
            assert "saga_begin" in text(await Plan(client, wrong)("charge", cents=1))
        await until(lambda: shop.did("refund"))
        assert (await plan("saga_commit")).is_error
    assert len(shop.did("charge")) == 1


@pytest.mark.parametrize("change", ["moved", "edited"])
@in_loop
async def test_a_gateway_that_shares_the_journal_does_not_undo_on_its_own_server(shop, change):
    (shop.folder / "other").mkdir()
    other, top = Shop(shop.folder / "other"), f"{PLANS}\ndatabase = {json.dumps(f'sqlite:///{shop.folder}/both.db')}"
    contract = CHARGE + UNDO.replace("{ tool", "{ wait = 0.1, retry.max_backoff = 0.1, tool")
    shop.set("fault", "fine late-error")
    async with through(config := shop.file(contract, top=top)) as client:
        plan = await Plan.begin(client)
        await plan("charge", cents=900)
        assert state(await client.call_tool("tip", {"cents": 1})) == "unknown"
    async with through(other.file(contract, top=top)) as plan.client:
        assert state(await plan.client.call_tool("tip", {"cents": 1})) == "confirmed"
        report = await plan("saga_abort")
        assert state(report) == "aborting" and "another contract file" in text(report), text(report)
    config = config.rename(shop.folder / "new.toml") if change == "moved" else shop.file(contract, "2025", top)
    async with through(config):
        await until(lambda: shop.did("refund"))
    assert not other.did("refund")


@pytest.mark.parametrize(
    ("settings", "tip", "find"),
    [
        ("", "staged", "staged"),
        ("trusted = true", "confirmed", "failed"),
        ("trusted = true\ntools.tip = {}\ntools.find = {}", "staged", "staged"),
    ],
)
@in_loop
async def test_a_server_is_believed_only_if_trusted_and_the_file_wins(shop, settings, tip, find):
    async with through(shop.file(settings, top=PLANS)) as client:
        plan = await Plan.begin(client)
        assert (state(await plan("tip", cents=1)), state(await plan("find", key="none"))) == (tip, find)
        await plan("saga_abort")
    assert len(shop.did("refund")) == len(shop.did("tip")) == (tip == "confirmed")


@in_loop
async def test_a_call_that_needs_approval_waits_for_it(shop):
    async with through(shop.file(CHARGE + "approval = true\nwait = 0.2")) as client:
        assert "waits for approval" in text(await client.call_tool("charge", {"cents": 900}))
        with Coordinator(f"sqlite:///{shop.folder}/saga.db", background=False) as coordinator:
            (wanted,) = coordinator.approvals()
            assert not shop.did("charge")
            coordinator.approve(wanted.key, by="owner")
        await until(lambda: shop.did("charge"))


def test_the_same_contracts_load_as_effects(shop, make):
    from saga.mcp import load

    with load(shop.file(f"trusted = true{CHARGE}{UNDO}{PROBE}verify = true")) as tools:
        coordinator = make([tools["charge"], tools["capture"]])
        assert list(coordinator.tools("anthropic")[0]["input_schema"]["properties"]) == ["cents", "note"]
        with pytest.raises(Aborted), coordinator.saga() as s:
            s.call(tools["charge"], cents=900)
            assert s.invoke("capture", {"id": 5}).state == "failed"

        async def pay():
            async with coordinator.saga():
                paid = await tools["charge"](cents=5)
                await tools["capture"](id=paid.ref("structuredContent.id"))

        asyncio.run(pay())
        coordinator.close()
    assert [entry["args"] for entry in shop.did("refund")] == [{"id": "charge-1", "cents": 900}]
    assert [entry["args"] for entry in shop.did("capture")] == [{"id": "charge-2"}]


@in_loop
async def test_sensitive_values_are_masked_for_operators_and_not_for_the_client(shop):
    from saga.effects.declarative.reading import ConfigError

    with pytest.raises(ConfigError, match="sensitive: charge has no argument notes"):
        async with gateway(shop.file(CHARGE + 'sensitive = "notes"')):
            pass
    async with through(shop.file(CHARGE + 'sensitive = ["note", "result"]', top=PLANS)) as client:
        alone = await client.call_tool("charge", {"cents": 5, "note": "a diagnosis"})
        plan = await Plan.begin(client)
        await plan("charge", cents=900, note="a diagnosis")
        report = await plan("saga_commit")
    assert alone.structured_content == {"id": "charge-1"}
    assert report.structured_content["calls"][0]["result"] == {"id": "charge-2"}
    assert [it["args"]["note"] for it in shop.did("charge")] == ["a diagnosis"] * 2
    with Coordinator(f"sqlite:///{shop.folder}/saga.db", background=False) as coordinator:
        [entry] = coordinator.receipt(report.meta["staged-saga/saga"]["id"]).operations
    assert (entry.args, entry.result) == ({"cents": 900, "note": "***"}, "***")
