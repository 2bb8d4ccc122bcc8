"""What a model is offered."""

import functools
import socket
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from saga import Call, InvalidCall, effect
from tests.settling.world import on_sqlite

pytestmark = on_sqlite


class Passenger(BaseModel):
    name: str = Field(alias="fullName")


def book(call: Call, tenant: str, who: list[Passenger], bags: Annotated[int, Field(ge=0, description="Checked")] = 1):
    """Book a flight.

    It costs money.
    """


def names(coordinator):
    return [tool["name"] for tool in coordinator.tools("anthropic")]


def test_each_format_has_the_docstring_and_only_the_models_arguments(make):
    coordinator = make([effect(functools.partial(book, tenant="acme"), name="book")])
    anthropic = coordinator.tools("anthropic")[0]
    schema = anthropic["input_schema"]
    assert schema["properties"] == {
        "who": {"type": "array", "items": {"$ref": "#/$defs/Passenger"}},
        "bags": {"type": "integer", "minimum": 0, "description": "Checked", "default": 1},
    }
    assert (schema["required"], schema["additionalProperties"]) == (["who"], False)
    assert schema["$defs"]["Passenger"]["required"] == ["fullName"]
    function = {"name": "book", "description": "Book a flight.\n\nIt costs money.", "parameters": schema}
    assert anthropic["description"] == function["description"]
    assert coordinator.tools()[0] == {"type": "function", "function": function}
    assert coordinator.tools("openai-responses")[0] == {"type": "function", "strict": False, **function}
    assert coordinator.turn("chat").invoke("book", '{"who": [{"fullName": "A"}]}').state == "staged"


def test_the_control_tools_are_offered_only_when_they_can_be_of_use(make):
    assert names(make([effect(book, read_only=True)])) == ["book"]
    assert names(make([effect(book, stageable=False)])) == ["book", "proceed_without"]
    assert names(make([effect(book)])) == ["book", "withdraw_staged_call", "proceed_without"]


def test_what_no_model_could_use_is_refused_by_name(make):
    def send(over: socket.socket): ...

    with pytest.raises(InvalidCall, match="send cannot be offered"):
        make([effect(send)]).tools()
    with pytest.raises(InvalidCall, match=r"'air\.book' a name="):
        make([effect(book, name="air.book")]).tools()
    with pytest.raises(InvalidCall, match="one of openai, openai-responses, anthropic"):
        make().tools("gemini")
