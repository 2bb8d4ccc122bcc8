"""The gateway takes the arguments that its server takes."""

import json
import sys

import pytest

from tests.mcp.harness import CHARGE, UNDO, Plan, in_loop, launch, state, text, through

SERVER = """
import json
from datetime import timedelta
from typing import Annotated, Literal

from mcp.server import MCPServer
from pydantic import BaseModel, ConfigDict, Field, field_validator


class Line(BaseModel):
    sku: str
    count: int = 1


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: str

    @field_validator("city")
    def known(city):
        assert city != "Nowhere"
        return city


server = MCPServer("orders")


@server.tool(name="order")
def place(
    number: int,
    lines: list[Line] = [],
    gift: bool = False,
    price: Annotated[float, Field(multiple_of=0.01)] = 0,
    tags: set[str] = set(),
    floor: int | None = None,
    note: str | None = None,
    speed: Literal["slow", "fast"] = "slow",
    address: Address | None = None,
    within: timedelta | None = None,
) -> str:
    return json.dumps([number, [dict(it) for it in lines], gift, price, sorted(tags), floor, note, speed])


server.run()
"""
CALLS = [
    {"number": "7", "gift": "true", "price": "19.99", "floor": "3"},
    {"number": 7.0, "gift": 1, "price": 19.99, "floor": "null", "note": "12", "within": 60},
    {"number": 7, "lines": '[{"sku": "12", "count": "2"}]', "note": '{"a": 1}'},
    {"number": 7, "lines": [{"sku": "a", "count": "2", "colour": "red"}], "tags": ["a", "a"], "unknown": 1},
    {"number": "seven"},
    {"number": 7, "speed": "quick"},
    {"number": 7, "lines": [{"count": 2}]},
    {"number": 7, "address": {"city": "Oslo", "zip": "1"}},
    {"number": 7, "address": {"city": "Nowhere"}},
    {"number": 7, "lines": [{"sku": "a", "count": None}]},
    {"gift": True},
]


@in_loop
async def test_a_call_has_the_same_outcome_as_without_the_gateway(tmp_path):
    from mcp import Client, StdioServerParameters

    (tmp_path / "orders.py").write_text(SERVER)
    (file := tmp_path / "saga.toml").write_text(launch("orders", sys.executable, "orders.py"))
    server = StdioServerParameters(command=sys.executable, args=["orders.py"], cwd=tmp_path)
    async with Client(server) as direct, through(file) as client:
        outcomes = []
        for arguments in CALLS:
            theirs, ours = await direct.call_tool("order", arguments), await client.call_tool("order", arguments)
            assert state(ours) == ("failed" if theirs.is_error else "confirmed"), (arguments, text(ours))
            assert theirs.is_error or text(ours) == text(theirs)
            outcomes.append(state(ours))
    assert outcomes == ["confirmed"] * 4 + ["failed"] * 7


@in_loop
async def test_a_contract_sees_the_arguments_as_the_server_does(shop):
    async with through(shop.file(CHARGE + UNDO, top="plans = true")) as client:
        plan = await Plan.begin(client)
        assert state(await plan("charge", cents="900")) == "confirmed"
        assert state(await plan("saga_abort")) == "aborted"
    assert [entry["args"] for entry in shop.did("refund")] == [{"id": "charge-1", "cents": 900}]


@pytest.mark.parametrize(
    ("arguments", "message", "outcome"),
    [
        ({"id": "a", "cents": None}, "cents must be a number", "failed"),
        ({"id": "a"}, "no such charge", "unknown"),
        ({"id": "a", "cents": None}, "Output validation error", "unknown"),
        ({"id": "a"}, "Input validation error: Invalid arguments for tool refund: id", "failed"),
        ({"id": "a"}, "Input validation error: Invalid arguments for tool notify: id", "unknown"),
    ],
)
@in_loop
async def test_only_an_error_about_its_own_arguments_shows_that_a_tool_did_not_run(shop, arguments, message, outcome):
    shop.set("fault", "raw")
    shop.set("reply", json.dumps({"code": -32602, "message": message}))
    async with through(shop.file()) as client:
        assert state(await client.call_tool("refund", arguments)) == outcome
