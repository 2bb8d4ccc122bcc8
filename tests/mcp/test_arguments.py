"""An expression that comes out null never changes what a contract's call means."""

import json

import pytest

from tests.mcp.harness import Plan, in_loop, state, text, through

CHARGE = """[servers.shop.tools.charge]
snapshot.tool = "find"
snapshot.arguments.key = "any"
"""
BY_ID = 'tool = "refund", arguments.id = "{{ result.id }}", '
SETS = 'tool = "charge", arguments.cents = 0, '
REFUSED = None


@pytest.mark.parametrize(
    ("undo", "given", "before", "sent"),
    [
        (BY_ID + 'arguments.note = "{{ result.ID }}"', {}, {}, REFUSED),
        (BY_ID + 'arguments.note = ["{{ result.ID }}"]', {}, {}, REFUSED),
        (BY_ID + 'meta.filter = "{{ result.ID }}"', {}, {}, REFUSED),
        (BY_ID + 'arguments.note = "{{ optional(result.ID) }}"', {}, {}, {"id": "charge-1"}),
        (BY_ID + 'arguments.note = "{{ args.note }}"', {}, {}, {"id": "charge-1"}),
        # The tool's output schema has cents, and its reply does not.
        (BY_ID + 'arguments.cents = "{{ result.cents }}"', {}, {}, {"id": "charge-1"}),
        (SETS + 'arguments.note = "{{ result.cents }}"', {}, {}, REFUSED),
        (SETS + 'arguments.note = "{{ before.note }}"', {"note": "new"}, {"note": None}, {"cents": 0, "note": None}),
        (SETS + 'arguments.note = "{{ before.note }}"', {"note": "new"}, {"text": "old"}, REFUSED),
        (SETS + 'arguments.note = "{{ before.note }}"', {}, {}, {"cents": 0}),
        (SETS + 'arguments.note = "{{ before.nte }}"', {}, {"note": "old"}, REFUSED),
        # This argument takes no null.
        (SETS + 'arguments.idempotency_key = "{{ before.k }}"', {"idempotency_key": "new"}, {"k": None}, REFUSED),
        (SETS + 'arguments.idempotency_key = "{{ before.k }}"', {}, {"k": None}, {"cents": 0}),
    ],
    ids=range(13),
)
@in_loop
async def test_an_undo_is_sent_whole_or_flagged(shop, undo, given, before, sent):
    shop.set("found", json.dumps(before))
    async with through(shop.file(f"{CHARGE}undo = {{ {undo} }}", top="plans = true")) as client:
        plan = await Plan.begin(client)
        assert state(await plan("charge", cents=900, **given)) == "confirmed"
        aborted = await plan("saga_abort")
    undos = [entry["args"] for entry in shop.did("refund") + shop.did("charge")[1:]]
    assert (state(aborted), undos) == (("aborted", [sent]) if sent else ("aborting", [])), text(aborted)
    assert aborted.structured_content["needs_attention"] == (not sent)


@pytest.mark.parametrize(("field", "sent"), [("note", [{"cents": 0, "note": None}]), ("nte", [])])
@in_loop
async def test_keep_stores_a_null_and_not_a_mistake(shop, field, sent):
    shop.set("found", '{"note": null}')
    keep = f'snapshot.keep.old = "{{{{ reply.{field} }}}}"\n'
    undo = f'undo = {{ {SETS} arguments.note = "{{{{ before.old }}}}" }}'
    async with through(shop.file(CHARGE + keep + undo, top="plans = true")) as client:
        plan = await Plan.begin(client)
        await plan("charge", cents=900, note="new")
        await plan("saga_abort")
    assert [entry["args"] for entry in shop.did("charge")[1:]] == sent


@in_loop
async def test_a_write_does_not_go_without_its_condition(shop):
    shop.set("found", '{"etag": "v1"}')
    async with through(shop.file(CHARGE + 'arguments.note = "{{ before.eTag }}"')) as client:
        result = await client.call_tool("charge", {"cents": 900})
    assert state(result) == "failed" and "there is no eTag" in text(result) and not shop.did("charge")


SCOPE = {"args": {}, "key": "k", "result": {"items": [{"id": 1, "tag": "a"}, {"id": 2}], "none": []}, "before": None}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("result.items[].id", [1, 2]),
        ("result.items[].tag", ["a"]),
        ("result.none[].id", []),
        ("result.items[?tag == 'b'].id", []),
        ("result.ID || result.items[0].id", 1),
        ("result.IDs || `[]`", []),
        ("before.owner", None),  # the snapshot found nothing
        ("result.items[].ID", "there is no ID"),
        ("result.itms[].id", "there is no itms"),
        ("result.itms[0].id", "there is no itms"),
        ("result.none[0].id", "there is no item 0"),
    ],
)
def test_a_name_that_is_not_there_is_told_from_what_is_empty(expression, value):
    from saga.effects.declarative.arguments import Filler

    filler, table = Filler(SCOPE, {}), {"filter": {"id": f"{{{{ {expression} }}}}"}}
    if isinstance(value, str):
        with pytest.raises(ValueError, match=f"{value}.*optional"):
            filler.arguments(table)
    else:
        assert filler.arguments(table) == {"filter": {"id": value}}


def test_a_probe_for_a_lost_reply_needs_another_way_to_name_its_call():
    from saga.effects.declarative.arguments import Filler

    filler = Filler(SCOPE | {"result": None}, {})
    assert filler.arguments({"id": "{{ result.id }}", "tag": "{{ key }}"}) == {"tag": "k"}
    with pytest.raises(ValueError, match="it is null"):
        filler.arguments({"id": "{{ result.id }}", "table": "orders"})
