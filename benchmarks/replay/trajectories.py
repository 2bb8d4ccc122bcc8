"""Read a tau-bench trajectory file as turns of recorded tool calls."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

# The tools that change the database, in tau-bench's airline and retail domains.
WRITE_PREFIXES = ("book_", "cancel_", "send_", "update_", "exchange_", "modify_", "return_")


class BadFile(Exception):
    """The file cannot be replayed. The message says where and why."""


def is_error(reply: object) -> bool:
    """tau-bench's tools refuse by returning text."""
    return isinstance(reply, str) and reply.startswith("Error")


@dataclass(frozen=True)
class Recorded:
    """One tool call, and what the tool returned."""

    intention: str
    """Its place in the file. The model's own call id is not unique."""
    call_id: str
    tool: str
    args: dict[str, Any]
    reply: str

    @property
    def is_write(self) -> bool:
        return self.tool.startswith(WRITE_PREFIXES)

    @property
    def took_effect(self) -> bool:
        return self.is_write and not is_error(self.reply)


@dataclass(frozen=True)
class Turn:
    """The calls between one user message and the next."""

    name: str
    calls: list[Recorded]

    @property
    def run(self) -> str:
        return self.name.partition(" turn ")[0]

    @property
    def writes(self) -> list[Recorded]:
        return [call for call in self.calls if call.is_write]


class _Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,200}$")
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda a: json.loads(a or "{}") if isinstance(a, str) else a)]


class _ToolCall(BaseModel):
    id: str
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Run(BaseModel):
    traj: list[_Message]


def load(path: Path) -> list[Turn]:
    """The turns that call a tool. Runs, turns and calls are numbered from 1, in the file's order."""
    expected = 'a tau-bench trajectory file is one JSON list of runs, each with its messages in "traj"'
    try:
        runs = TypeAdapter(list[_Run]).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise BadFile(f"cannot read it: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        raise BadFile(f"at {place or 'the top level'}: {first['msg']}; {expected}") from None
    except UnicodeDecodeError as error:
        raise BadFile(f"it is not Unicode text ({error}); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"it is not JSON ({error}); {expected}") from None
    turns = [turn for number, run in enumerate(runs, 1) for turn in _turns(f"run {number}", run.traj) if turn.calls]
    if not any(turn.writes for turn in turns):
        raise BadFile(f"it has no write to replay: no tool's name starts with {', '.join(WRITE_PREFIXES)}")
    return turns


def _turns(run: str, messages: list[_Message]) -> Iterator[Turn]:
    number, turn = 0, Turn(f"{run} turn 0", [])
    for index, message in enumerate(messages):
        if message.role == "user":
            yield turn
            number += 1
            turn = Turn(f"{run} turn {number}", [])
        replies = _replies(messages, index + 1) if message.tool_calls else []
        for call in message.tool_calls or ():
            reply = next((reply for reply in replies if reply.tool_call_id == call.id), None)
            if reply is None or not isinstance(reply.content, str):
                raise BadFile(f"{turn.name}: no tool message with text follows the call of {call.function.name}")
            replies.remove(reply)
            intention = f"{turn.name} call {len(turn.calls) + 1}"
            turn.calls.append(Recorded(intention, call.id, call.function.name, call.function.arguments, reply.content))
    yield turn


def _replies(messages: list[_Message], start: int) -> list[_Message]:
    """Models reuse call ids, so a reply is looked for only in the tool messages right after its call."""
    end = next((index for index in range(start, len(messages)) if messages[index].role != "tool"), len(messages))
    return messages[start:end]
