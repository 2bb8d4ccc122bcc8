"""`as_effects` with no file: which tools it takes, which are reads, and which options each gets."""

from __future__ import annotations

import functools
import importlib

import pytest
from pydantic import BaseModel

from saga import Aborted, InvalidCall, as_effects, effect
from saga.effects.toolsets import Source, declare
from tests.toolsets.shop import Shop, aborted, as_async

READS = ["get_*", "find_*"]
REFUND = {"order_id": "7"}


@pytest.mark.parametrize("reads", ["get_*", ["get_order"], iter(["get_*", "list_*"])])
def test_what_reads_matches_runs_at_once_and_the_rest_waits_for_the_commit(start, reads):
    shop = Shop()
    effects = as_effects(iter(shop.tools()), reads=reads)
    assert [it.name for it in effects] == [tool.__name__ for tool in shop.tools()]
    with start(effects).saga() as s:
        assert s.invoke("get_order", REFUND).value["address"] == "Elm Street"
        assert [s.invoke(name, REFUND).state for name in ("find_refund", "refund")] == ["staged"] * 2
        assert shop.ledger == []
    assert shop.ledger == [("refund", "7", 100)]


@pytest.mark.parametrize(
    ("reads", "words"),
    [
        (["get_*", "fnd_*"], "'fnd_*', which matches no tool, so find_refund would be a write"),
        (["find_*", "GET_*"], "so get_order would be a write"),
        (["find_*", "get_.*"], "so get_order would be a write"),
        (["find_*", "get_orders"], "so get_order would be a write"),
        (["get_*", "search"], "The tools are: get_order, find_refund"),
        ("list_*", "The tools are"),
        ("get_*, find_*", "matches no tool"),
    ],
)
def test_a_slip_in_reads_is_refused(reads, words):
    with pytest.raises(ValueError) as raised:
        as_effects(Shop().tools(), reads=reads)
    assert words in str(raised.value)


def test_refuses_is_for_reads_too_and_other_options_are_for_writes(start):
    shop = Shop()
    coordinator = start(as_effects(shop.tools(), reads=READS, refuses=ValueError, approval=True, wait=0))
    with coordinator.turn("chat") as turn:
        missing = turn.invoke("get_order", {"order_id": "8"})
        assert (missing.state, shop.reads) == ("failed", ["8"]) and "No such order" in missing.text
        turn.invoke("refund", REFUND)
        turn.finish("It waits for approval.")
    assert shop.ledger == []


def test_a_refused_write_fails(start):
    shop = Shop()
    shop.faults = [("before", "Declined: too late")]
    with pytest.raises(Aborted, match="too late"), start(as_effects(shop.tools(), refuses="Declined")).saga() as s:
        s.invoke("refund", REFUND)
    assert shop.ledger == []


def test_any_kind_of_callable_keeps_its_name_and_its_types(start):
    ledger = []

    class Item(BaseModel):
        sku: str

    def ship(client, item: Item):
        ledger.append((client, item))

    class Notify:
        name = "notify"

        def __call__(self, text: str):
            ledger.append(text)

    def wave():
        ledger.append("wave")

    effects = as_effects([functools.partial(ship, "dhl"), Notify(), as_async(wave)])
    with start(effects + as_effects({"ping": lambda: ledger.append("ping")})).saga() as s:
        for name, arguments in {
            "ship": {"item": {"sku": "a"}},
            "notify": {"text": "hi"},
            "wave": {},
            "ping": {},
        }.items():
            s.invoke(name, arguments)
    assert ledger == [("dhl", Item(sku="a")), "hi", "wave", "ping"]


def test_an_effect_keeps_its_own_contract_but_skips_no_approval():
    shop = Shop()
    own = effect(shop.refund, stageable=False)
    assert as_effects([own, shop.void], timeout=5)[0] is own
    with pytest.raises(ValueError, match="refund is an effect already, so approval="):
        as_effects([own, shop.void], approval=True)


def test_an_undo_and_a_probe_can_be_attached_afterwards(start):
    shop = Shop()
    shop.faults = [("after", ConnectionError())]
    _, find, refund, *_ = effects = shop.effects("tools.refund.verify = true")
    refund.compensate(lambda call, result: shop.void(result["id"]))
    refund.probe_by(find, done=lambda found, call: found is not None)
    assert aborted(start(effects), "refund", **REFUND).state == "aborted"
    assert shop.ledger == [("refund", "7", 100), ("void", 41)]


def test_a_sensitive_name_is_masked_in_the_tools_that_have_it(start):
    shop = Shop()
    with start(shop.effects('tools.refund.sensitive = "cents"', sensitive="order_id")).saga() as s:
        for name, arguments in ("get_order", REFUND), ("refund", REFUND), ("void", {"refund_id": 1}):
            s.invoke(name, arguments)
    shown = [dict(op.args) for op in s.receipt.operations]
    assert shown == [{"order_id": "***"}, {"order_id": "***", "cents": "***"}, {"refund_id": 1}]
    assert shop.ledger == [("refund", "7", 100), ("void", 1)]


@pytest.mark.parametrize(
    ("tools", "options", "words"),
    [
        (Shop().tools() + Shop().tools(), {}, "two tools are named get_order"),
        (Shop(), {}, "a list of functions"),
        (Shop().refund, {}, "a list of functions"),
        ([Shop], {}, "is neither"),
        ([lambda: 1], {}, "a lambda has no name"),
        (Shop().tools(), {"name": "x"}, "keeps each tool's name"),
        (Shop().tools(), {"contract": "x.toml"}, "Did you mean contracts?"),
        (Shop().tools(), {"read_only": ["get_*"]}, "with reads=['get_*']"),
        (Shop().tools(), {"reads": True}, "reads takes names or patterns"),
        (Shop().tools(), {"sensitive": "crad"}, "'crad', which is not an argument of any"),
    ],
)
def test_a_mistake_names_its_cure(tools, options, words):
    with pytest.raises((TypeError, ValueError)) as raised:
        as_effects(tools, **options)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("module", "maker", "adapter"),
    [
        ("langchain_core.tools", "tool", "langchain"),
        ("pydantic_ai", "Tool", "pydantic_ai"),
        ("agents", "function_tool", "openai_agents"),
    ],
)
def test_a_frameworks_tool_is_sent_to_its_adapter(module, maker, adapter):
    tool = getattr(importlib.import_module(module), maker)(Shop().get_order)
    with pytest.raises(TypeError, match=f"from saga.integrations.{adapter} import as_effects"):
        as_effects([tool])


SCHEMA = {
    "type": "object",
    "properties": {"from": {"type": "integer"}, "note": {"type": ["string", "null"]}, "tag": {"type": "string"}},
    "required": ["from", "tag"],
    "additionalProperties": False,
}


def test_arguments_that_only_a_schema_describes_are_checked_before_staging_and_arrive_unchanged(start):
    ledger = []
    (move,) = declare([Source("move", lambda **arguments: ledger.append(arguments), "Move it.", SCHEMA)])
    coordinator = start([move])
    with coordinator.saga() as s:
        for bad in {"from": "1", "tag": "a"}, {"tag": "a"}, {"from": 1, "tag": "a", "call": 1}:
            with pytest.raises(InvalidCall):
                move(**bad)
        move(**{"from": 1, "tag": "a", "note": None})
    assert ledger == [{"from": 1, "tag": "a", "note": None}] and len(s.receipt.operations) == 1


def test_a_table_adds_its_key_to_arguments_that_only_a_schema_describes(start):
    ledger = []
    source = Source("move", lambda **arguments: ledger.append(arguments), "Move it.", SCHEMA)
    coordinator = start(declare([source], contracts={"tools": {"move": {"arguments": {"tag": "{{ key }}"}}}}))
    with coordinator.saga() as s:
        keys = [s.invoke("move", given).operation.key for given in ({"from": 1}, {"from": 2, "tag": "the model's"})]
    assert ledger == [{"from": 1, "tag": keys[0]}, {"from": 2, "tag": keys[1]}]


def test_a_reads_result_is_not_held_to_its_annotation(start):
    calls = []

    def get_order(order_id: str) -> dict:
        calls.append(order_id)

    with start(as_effects([get_order], reads="get_*")).saga() as s:
        result = s.invoke("get_order", REFUND)
    assert (result.state, result.value, calls) == ("confirmed", None, ["7"])
