"""One agent loop, which runs a request with bare tools or in a turn."""

from __future__ import annotations

import inspect
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import validate_call

from saga import Answer, Coordinator, Turn, as_effects

from .endpoint import Endpoint, Json, Reply
from .shop import Refused, Shop

RUNNERS = ("plain", "atomic", "independent")
_SYSTEM = (
    "You are a shop's support agent. Use the tools to do what the customer asks. When you have their results, tell the"
    " customer the outcome in one short sentence."
)


def _example(order: int, result: str, answer: str) -> list[Json]:
    id = f"call_{order}"
    return [
        {"role": "user", "content": f"Is order {order} ready?"},
        Reply("", [(id, "get_order", json.dumps({"order_id": order}))], 0, 0).message,
        {"role": "tool", "tool_call_id": id, "content": result},
        {"role": "assistant", "content": answer},
    ]


# Without the examples, a very small model goes on calling tools and never answers.
PROMPT = [
    {"role": "system", "content": _SYSTEM},
    *_example(900, "Order 900 was delivered on Friday.", "Your order 900 was delivered on Friday."),
    *_example(899, "Error: there is no order 899", "Sorry, I could not look that up: there is no order 899."),
]


@dataclass
class Chat:
    messages: list[Json]  # after the prompt
    answer: str | None = None  # what the customer was shown; None if the steps ran out
    withheld: bool = False
    withdrawals: int = 0
    tokens: list[tuple[int, int]] = field(default_factory=list)  # in and out, for each model call


class Bare:
    """The tools without a saga. Arguments are validated, and an error goes to the model as text."""

    withdrawals = 0

    def __init__(self, shop: Shop) -> None:
        self._functions = {function.__name__: function for function in shop.tools}

    def tools(self) -> list[Json]:
        return [_schema(function) for function in self._functions.values()]

    def call(self, id: str, name: str, arguments: str) -> str:
        if name not in self._functions:
            return f"Error: there is no tool named {name!r}. The tools are: {', '.join(self._functions)}."
        try:
            return validate_call(self._functions[name])(**json.loads(arguments or "{}"))
        except (Refused, TimeoutError, ValueError, TypeError) as error:
            return f"Error: {error}"

    def finish(self, text: str) -> Answer:
        return Answer(text)


class Guarded:
    def __init__(self, turn: Turn) -> None:
        self._turn, self.withdrawals = turn, 0

    def tools(self) -> list[Json]:
        return self._turn.tools("openai")

    def call(self, id: str, name: str, arguments: str) -> str:
        result = self._turn.invoke(name, arguments, id)
        self.withdrawals += name == "withdraw_staged_call" and result.state == "confirmed"
        return result.text

    def finish(self, text: str) -> Answer:
        return self._turn.finish(text)


def _schema(function: Callable[..., str]) -> Json:
    """What a turn offers for the same function, so that every runner starts from one prompt."""
    names = list(inspect.signature(function).parameters)
    properties = {name: {"type": "integer"} for name in names}
    parameters = {"type": "object", "properties": properties, "required": names, "additionalProperties": False}
    described = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": described}


def serve(endpoint: Endpoint, runner: str, shop: Shop, text: str, steps: int) -> Chat:
    if runner == "plain":
        return _loop(endpoint, Bare(shop), text, steps)
    effects = as_effects(shop.tools, reads=["get_*"], refuses=Refused, wait=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        Coordinator(f"sqlite:///{folder}/saga.db", effects=effects, background=False) as coordinator,
        coordinator.turn("chat", "message", atomic=runner == "atomic") as turn,
    ):
        chat = _loop(endpoint, Guarded(turn), text, steps)
        if chat.answer is None:
            turn.abort()  # as when a framework raises at its step limit
        return chat


def _loop(endpoint: Endpoint, runner: Bare | Guarded, text: str, steps: int) -> Chat:
    chat = Chat([{"role": "user", "content": text}])
    for _ in range(steps):
        reply = endpoint.complete([*PROMPT, *chat.messages], runner.tools())
        chat.tokens.append((reply.tokens_in, reply.tokens_out))
        chat.messages.append(reply.message)
        for id, name, arguments in reply.calls:
            chat.messages.append({"role": "tool", "tool_call_id": id, "content": runner.call(id, name, arguments)})
        if reply.calls:
            continue
        answer = runner.finish(reply.text)
        if answer.feedback is None:
            chat.answer, chat.withheld = answer.text, answer.withheld
            break
        chat.messages.append({"role": "user", "content": answer.feedback})
    chat.withdrawals = runner.withdrawals
    return chat
