"""What a `[tools.NAME]` table does for Python functions, judged by the shop's ledger."""

import asyncio
import dataclasses
import enum
import json
import threading
import tomllib
from contextlib import suppress
from datetime import date
from decimal import Decimal
from importlib import import_module
from types import SimpleNamespace
from uuid import UUID

import httpx
import pytest
from pydantic import BaseModel, create_model

from saga import Aborted, Call, Unsettled, as_effects
from saga.effects.toolsets import Source, declare
from tests.toolsets.shop import Shop, Stop, aborted, as_async

TABLE = "[tools.refund]\nwait = 0.3\n"
UNDO = 'undo = { tool = "void", arguments.refund_id = "{{ result.id }}", wait = 0 }\n'
PROBE = """probe.tool = "find_refund"
probe.arguments.order_id = "{{ args.order_id }}"
probe.found = "{{ reply }}"
probe.settles_within = 0
"""
SNAPSHOT = """[tools.set_address]
snapshot = { tool = "get_order", arguments.order_id = "{{ args.order_id }}" }
undo = { tool = "set_address", arguments = { order_id = "{{ args.order_id }}", address = "{{ before.address }}" } }
"""
REFUNDED, LOST = ("refund", "7", 100), ConnectionError("reset")


class Hidden:
    __slots__ = ("_data",)

    def __init__(self, data):
        self._data = data

    id = property(lambda self: self._data["id"])
    address = property(lambda self: self._data["address"])


REPLIES = {
    "dict": dict,
    "json": json.dumps,
    "repr": str,
    "object": lambda data: SimpleNamespace(**data),
    "model": lambda data: create_model("Record", **{name: (type(it), ...) for name, it in data.items()})(**data),
    "dataclass": lambda data: dataclasses.make_dataclass("Record", data)(**data),
    "property": Hidden,
    "response": lambda data: httpx.Response(200, json=data),
}


def state_of(coordinator, name="refund", order_id="7"):
    """What became of one call that a saga tried to commit."""
    with suppress(Aborted, Unsettled), coordinator.saga() as s:
        s.invoke(name, {"order_id": order_id})
    return s.receipt.operations[0].state


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_an_undo_reads_any_kind_of_result(start, reply):
    shop = Shop(reply)
    assert aborted(start(shop.effects(TABLE + UNDO)), "refund", order_id="7").state == "aborted"
    assert shop.ledger == [REFUNDED, ("void", 41)]


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_an_undo_restores_any_kind_of_snapshot(start, reply):
    shop = Shop(reply)
    aborted(start(shop.effects(SNAPSHOT)), "set_address", order_id="7", address="Oak Lane")
    assert [entry[2] for entry in shop.ledger] == ["Oak Lane", "Elm Street"]


@pytest.mark.parametrize("awaited", [(), ["refund"], ["void", "find_refund"]])
@pytest.mark.parametrize("reply", [dict, json.dumps])
def test_a_probe_finds_a_lost_reply_and_the_undo_uses_it(start, awaited, reply):
    shop = Shop(reply)
    coordinator = start(shop.effects(TABLE.replace("0.3", "30") + UNDO + PROBE, awaited))

    async def in_a_loop():
        with suppress(Stop):
            async with coordinator.saga() as s:
                await s.ainvoke("refund", {"order_id": "7"})
                raise Stop

    shop.faults = [("after", LOST)]
    aborted(coordinator, "refund", order_id="7")
    shop.faults = [("after", LOST)]
    asyncio.run(in_a_loop())
    assert shop.ledger == [REFUNDED, ("void", 41), REFUNDED, ("void", 43)]


@pytest.mark.parametrize(
    "faults",
    [
        [("before", LOST)],
        [("before", LOST), ("read", "Error: refund not found")],
        [("after", LOST), ("read", "Error: the database is locked")],
        [("before", LOST), ("read", {"error": "the database is locked"})],
        [("after", LOST), ("read", ValueError("bad day"))],
        [("after", "queued")],
    ],
)
def test_a_write_happens_once_whatever_its_probe_meets(start, faults):
    shop = Shop()
    shop.faults = list(faults)
    table = "[tools.refund]\nretry.backoff = 0.01\nprobe.every = 0.01\n" + PROBE
    assert state_of(start(shop.effects(table, refuses=ValueError))) == "confirmed"
    assert shop.ledger == [REFUNDED] and not shop.faults


@pytest.mark.parametrize(
    ("result", "undone"), [("", []), ('probe.result.id = "{{ to_number(text) }}"', [("void", 41)])]
)
def test_bare_text_from_a_probe_is_no_result_unless_the_table_maps_it(start, result, undone):
    shop = Shop(lambda data: str(data["id"]))
    shop.faults = [("after", LOST)]
    receipt = aborted(start(shop.effects("[tools.refund]\n" + UNDO + PROBE + result)), "refund", order_id="7")
    assert shop.ledger == [REFUNDED, *undone] and (receipt.state == "aborted") == bool(undone)


@pytest.mark.parametrize(
    ("keys", "fault", "state"),
    [
        ("no_effect = '^Too late'", ("before", ValueError("Too late")), "failed"),
        ("no_effect = '^KeyError'", ("before", KeyError("7")), "failed"),
        ("no_effect = '^Too late'", ("before", "Too late for that"), "failed"),
        ("no_effect = 'too late'", ("before", "Error: too late"), "failed"),
        ("no_effect = 'too late'", ("before", {"ok": False, "why": "too late"}), "failed"),
        ("no_effect = 'too late'", ("after", "Refunded, and not too late"), "confirmed"),
        ("no_effect = '.*'", ("after", "Refunded"), "confirmed"),
        ("no_effect = '.*'", ("after", LOST), "unknown"),
        ("no_effect = '^Error'", ("after", "Error: the request timed out"), "unknown"),
        ("no_effect = '^Hmm'", ("after", "Hmm, we may have been disconnected"), "unknown"),
        ("no_effect = '^ValueError'", ("after", ValueError("the request timed out")), "unknown"),
        ("no_effect = '^Too late'", ("after", ValueError("Oops")), "unknown"),
        ("error_if = '{{ reply.code }}'", ("after", {"code": "E7"}), "unknown"),
        ("error_if = '{{ reply.code }}'\nno_effect = 'E7'", ("before", {"code": "E7"}), "failed"),
        ("error_if = false", ("after", "Error log updated"), "confirmed"),
        ("error_if = false", ("before", "Declined: no"), "failed"),
        ("try_again = 'busy'", ("before", RuntimeError("busy")), "confirmed"),
        ("try_again = '^ConnectionRefusedError'", ("before", ConnectionRefusedError()), "confirmed"),
    ],
)
def test_an_error_has_no_effect_only_where_the_table_says_so(start, keys, fault, state):
    shop = Shop()
    shop.faults = [fault]
    table = f"[tools.refund]\nretry.backoff = 0.01\nwait = {0 if state == 'unknown' else 30}\n{keys}"
    assert state_of(start(shop.effects(table, refuses="Declined"))) == state
    assert shop.ledger == ([] if state == "failed" else [REFUNDED])


def test_patterns_at_the_top_are_for_every_tool(start):
    shop = Shop()
    assert state_of(start(shop.effects("no_effect = '^No such'")), "get_order", "8") == "failed"
    assert shop.reads == ["8"]


@pytest.mark.parametrize("fault", ["Error: it is too old", "Declined", ValueError("no"), False, "queued"])
def test_an_undo_that_did_not_succeed_is_not_taken_for_done(start, fault):
    shop = Shop()
    shop.void = lambda refund_id: fault
    shop.void.__name__ = "void"
    receipt = aborted(start(shop.effects(TABLE + UNDO, refuses="Declined")), "refund", order_id="7")
    assert receipt.state != "aborted" and shop.ledger == [REFUNDED]


@pytest.mark.parametrize("fault", ["Error: the database is locked", "Error: not found", ValueError("no")])
def test_a_write_whose_old_state_cannot_be_read_is_not_sent(start, fault):
    shop = Shop()
    shop.faults = [("read", fault)]
    aborted(start(shop.effects(SNAPSHOT)), "set_address", order_id="7", address="Oak Lane")
    assert shop.ledger == []


class Tier(enum.Enum):
    GOLD = "gold"
    PLAIN = "plain"


class Place(BaseModel):
    city: str


def test_conditions_see_json_and_tools_get_the_applications_own_values(start):
    old = {"tier": Tier.GOLD, "limit": Decimal("19.90"), "since": date(2020, 1, 2), "place": Place(city="Oslo")}
    ledger, id = [], UUID(int=7)

    def get_account(id: UUID):
        return SimpleNamespace(id=id, **old)

    def update(id, tier=Tier.PLAIN, limit=None, since=None, place=None):
        ledger.append((id, tier, limit, since, place))

    holds = f"reply.tier == 'gold' && reply.limit == `19.9` && reply.id == '{id}' && length(reply.place.city) == `4`"
    table = {
        "snapshot": {
            "tool": "get_account",
            "arguments": {"id": "{{ args.id }}"},
            "only_if": f"{{{{ {holds} }}}}",
            "keep": {name: f"{{{{ reply.{name} }}}}" for name in old},
        },
        "undo": {"tool": "update", "arguments": {"id": "{{ args.id }}"} | {it: f"{{{{ before.{it} }}}}" for it in old}},
    }
    aborted(start(as_effects([get_account, update], contracts={"tools": {"update": table}})), "update", id=id)
    assert repr(ledger) == repr([(id, Tier.PLAIN, None, None, None), (id, *old.values())])


def test_the_key_goes_where_the_table_says_and_no_model_is_offered_that_argument(start):
    keys = []

    def charge(request_id: str, cents: int):
        keys.append((request_id, cents))
        if len(keys) == 1:
            raise LOST

    table = {"arguments": {"request_id": "{{ key }}"}, "idempotent": True, "retry": {"backoff": 0.01}}
    (made,) = as_effects([charge], contracts={"tools": {"charge": table}})
    coordinator = start([made])
    with coordinator.saga():
        operation = made(500)
    assert keys == [(operation.key, 500)] * 2 and made.fn is charge
    with coordinator.turn("chat") as turn:
        assert list(turn.tools("anthropic")[0]["input_schema"]["properties"]) == ["cents"]


def test_a_business_key_holds_across_sagas(start):
    shop = Shop()
    coordinator = start(shop.effects(TABLE + 'business_key = "refund:{{ args.order_id }}"'))
    assert [state_of(coordinator, order_id=it) for it in "778"] == ["confirmed"] * 3
    assert shop.ledger == [REFUNDED, ("refund", "8", 100)]


def test_a_resource_keeps_a_second_saga_out(start):
    shop = Shop()
    coordinator = start(shop.effects('[tools.refund]\nwait = 0\nwrites = "order:{{ args.order_id }}"\n' + UNDO))
    with coordinator.saga() as s:
        s.invoke("refund", {"order_id": "7"})
        others = [
            threading.Thread(target=aborted, args=(coordinator, "refund"), kwargs={"order_id": it}) for it in "78"
        ]
        for other in others:
            other.start()
            other.join()
    assert shop.ledger == [REFUNDED, ("refund", "8", 100), ("void", 42)]


@pytest.mark.parametrize("kind", ["async", "returns an awaitable", "plain"])
def test_a_confirm_runs_its_steps_in_order_whatever_kind_of_function_each_is(start, kind):
    ledger = []

    def hold():
        return {"id": 3}

    def capture(id: int, call: Call):
        ledger.append(("capture", id, call.key is not None))

    def thank():
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        ledger.append("thank")

    first = {"async": as_async(capture), "returns an awaitable": lambda id: as_async(capture)(id, Call("k"))}
    steps = [{"tool": "capture", "arguments": {"id": "{{ result.id }}"}}, {"tool": "thank"}]
    table = {"confirm": {"steps": steps, "idempotent": True}, "undo": {"tool": "thank"}}
    tools = {"hold": hold, "capture": first.get(kind, capture), "thank": thank}
    with start(as_effects(tools, contracts={"tools": {"hold": table}})).saga() as s:
        s.invoke("hold", {})
        assert ledger == []
    assert ledger == [("capture", 3, True), "thank"]


def test_the_file_overrides_keywords_and_reads_key_by_key(start):
    shop = Shop()
    toml = """
    tools.refund = { approval = false, stageable = false }
    tools.find_refund.writes = "audit"
    tools.get_order.timeout = 9
    tools.set_address.timeout = 9
    """
    with suppress(Stop), start(shop.effects(toml, approval=True)).saga() as s:
        states = [s.invoke(name, {"order_id": "7"}).state for name in ("refund", "get_order", "find_refund")]
        assert "approval" in s.invoke("set_address", {"order_id": "7", "address": "Oak Lane"}).text
        raise Stop
    assert states == ["confirmed", "confirmed", "staged"] and shop.ledger == [REFUNDED]


def test_a_hidden_tool_serves_an_undo_and_is_not_offered(start):
    shop = Shop()
    effects = shop.effects(TABLE + UNDO + "[tools.void]\nhidden = true")
    aborted(start(effects), "refund", order_id="7")
    assert "void" not in [it.name for it in effects] and shop.ledger == [REFUNDED, ("void", 41)]
    with pytest.raises(ValueError, match="leave it off the agent's list"):
        declare([Source("void", shop.void)], contracts={"tools": {"void": {"hidden": True}}})


@pytest.mark.parametrize("faults", [[], [("after", LOST)]])
def test_expressions_see_the_models_part_of_an_envelope(start, faults):
    shop = Shop(lambda data: ([{"type": "text", "text": json.dumps(data)}], {"id": "the application's"}))
    shop.faults = list(faults)

    def content(reply):
        return reply[0] if isinstance(reply, tuple) else reply

    sources = [Source(tool.__name__, tool, envelope=content) for tool in shop.tools()]
    table = {
        "undo": {"tool": "void", "arguments": {"refund_id": "{{ result.id }}"}},
        "probe": {"tool": "find_refund", "arguments": {"order_id": "7"}, "found": "{{ reply.id }}"},
    }
    aborted(start(declare(sources, contracts={"tools": {"refund": table}})), "refund", order_id="7")
    assert shop.ledger == [REFUNDED, ("void", 41)]


def test_a_title_names_the_call_and_masks_what_is_sensitive(start):
    table = TABLE + 'title = "Refund {{ args.cents }} cents on order {{ args.order_id }}"\nsensitive = "cents"'
    with start(Shop().effects(table)).saga() as s:
        s.invoke("refund", {"order_id": "7"})
    assert "- Refund *** cents on order 7: done" in str(s.receipt)


def test_an_undo_that_needs_its_agents_run_is_refused_at_once():
    from langchain_core.runnables import RunnableConfig

    def void(config: RunnableConfig): ...

    with pytest.raises(ValueError, match="void takes config from its agent's run"):
        as_effects([Shop().refund, void], contracts={"tools": {"refund": {"undo": {"tool": "void"}}}})


@pytest.mark.parametrize(
    ("adapter", "module", "maker"),
    [
        ("langchain", "langchain_core.tools", "tool"),
        ("pydantic_ai", "pydantic_ai", "Tool"),
        ("openai_agents", "agents", "function_tool"),
    ],
)
def test_a_table_serves_a_frameworks_tools(start, adapter, module, maker):
    shop = Shop(json.dumps)
    shop.faults = [("after", LOST)]
    tools = map(getattr(import_module(module), maker), shop.tools(awaited=["void"]))
    contracts = tomllib.loads("[tools.refund]\n" + UNDO + PROBE)
    effects = import_module(f"saga.integrations.{adapter}").as_effects(list(tools), reads="find_*", contracts=contracts)
    assert aborted(start(effects), "refund", order_id="7").state == "aborted"
    assert shop.ledger == [REFUNDED, ("void", 41)]


def test_a_result_that_is_not_known_yet_can_be_an_argument(start):
    shop = Shop()
    table = '[tools.void]\nwrites = "refund:{{ args.refund_id }}"\ntitle = "Void {{ args.refund_id }}"'
    _, _, refund, void, _ = effects = shop.effects(table)
    with start(effects).saga():
        void(refund("7").ref("id"))
    assert shop.ledger == [REFUNDED, ("void", 41)]
