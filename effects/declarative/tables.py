"""The keys of a `[tools.NAME]` table."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from . import templates

T = TypeVar("T")


def _knowing(*known: str) -> AfterValidator:
    def check(template: T) -> T:
        for name, *_ in sorted(templates.reads(template)):
            if name not in known:
                literal = f" The constant is written `{name}`." if name in ("true", "false", "null") else ""
                raise ValueError(f"an expression here can use {', '.join(known)}, but not {name!r}.{literal}")
        return template

    return AfterValidator(check)


def _condition(text: str) -> str:
    if not templates.is_expression(text):
        raise ValueError("a condition is one expression, such as \"{{ reply.status == 'paid' }}\"")
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error}). Put \\ before a literal ( [ or *") from None
    return text


def _several(item: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: value if isinstance(value, list) else [value], json_schema_input_type=item | list[item]
    )


_SENT = ("args", "key", "server", "before")
_LANDED = (*_SENT, "result")
_ANSWERED = (*_LANDED, "reply", "text")

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Patterns = Annotated[list[Annotated[str, Field(min_length=1), AfterValidator(_pattern)]], _several(str)]
Condition = Annotated[str, AfterValidator(_condition)]
Table = dict[str, JsonValue]
Name = Annotated[str, Field(min_length=1)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class Step(Model):
    """A call of another tool of the same toolset or server."""

    tool: str
    arguments: Annotated[Table, _knowing(*_LANDED)] = {}
    meta: Annotated[Table, _knowing(*_LANDED)] = {}
    """The request's `_meta`, for the gateway."""


class Look(Step):
    missing: Patterns = []
    """Errors that mean "not found". They are an answer, in which `reply` is null."""


class Snapshot(Look):
    """A read before the first attempt. Its reply is `before` in the probe and the undo."""

    keep: Annotated[JsonValue, _knowing("args", "key", "server", "reply", "text")] = "{{ reply }}"
    """What to store as `before`."""
    only_if: Annotated[Condition, _knowing("args", "reply", "text")] | None = None
    """Unless this holds, the old state could not be restored, and the call is refused."""


class Probe(Look):
    """A read that asks what happened."""

    found: Annotated[Condition, _knowing(*_ANSWERED)]
    """Holds if it happened."""
    pending: Annotated[Condition, _knowing(*_ANSWERED)] | None = None
    """Holds if it is under way."""
    rejected: Annotated[Condition, _knowing(*_ANSWERED)] | None = None
    """Holds if it failed for good, with no effect."""
    result: Annotated[JsonValue, _knowing(*_ANSWERED)] = None
    """Stands for the tool's reply, if that was lost. By default the probe's own reply does."""
    settles_within: Seconds | None = None
    """How long after an attempt its effect can still appear. Without it, "not found" never counts."""
    every: Positive | None = None
    give_up_after: Positive | None = None


class Retry(Model):
    attempts: Annotated[int, Field(ge=1)] | None = None
    backoff: Seconds = 0.1
    max_backoff: Seconds = 300


class Errors(Model):
    no_effect: Patterns = []
    """Regular expressions for the errors after which nothing has changed. Any other error is an unknown outcome."""
    try_again: Patterns = []
    """The same, for errors that are worth another attempt."""


class Terms(Errors):
    idempotent: bool | Seconds = False
    """Sending it again changes nothing more. True, or for how many seconds the server keeps keys."""
    error_if: Annotated[Condition | Literal[False], _knowing("reply", "text")] | None = None
    """Holds for a reply that is an error, although the server did not mark it so. Any other reply means done.

    False is for a server that marks all its errors. Unset, a reply that reads as failed or queued does not confirm.
    """
    probe: Probe | None = None
    timeout: Positive | None = None
    """Seconds for one attempt. By default the server's."""
    wait: Seconds = 30
    """Seconds for which the caller is held for an open outcome or a busy resource."""
    retry: Retry = Retry()


class FollowUp(Terms):
    """One call, given by `tool` and `arguments`, or several, given by `steps`."""

    tool: str | None = None
    arguments: Annotated[Table, _knowing(*_LANDED)] = {}
    meta: Annotated[Table, _knowing(*_LANDED)] = {}
    steps: list[Step] = []

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if bool(self.steps) == bool(self.tool) or (self.steps and (self.arguments or self.meta)):
            raise ValueError("give either tool and arguments, or steps")
        if len(self.steps) > 1 and not self.idempotent:
            raise ValueError("steps start again from the first after a fault, so they need idempotent = true")
        return self

    @property
    def calls(self) -> list[Step]:
        return self.steps or [Step(tool=self.tool or "", arguments=self.arguments, meta=self.meta)]


class Confirm(FollowUp):
    """Makes the tool a hold: it reserves, and this makes it final at commit."""

    expires_in: Positive | None = None


class Contract(Terms):
    """One tool's contract. A server may offer this object in the tool's `_meta`, under "staged-saga/contract"."""

    title: Annotated[Name, _knowing("args")] | None = None
    """Names a call for end users."""
    read_only: bool = False
    open_world: bool = False
    """Outsiders can see it and react."""
    stageable: bool | None = None
    """True waits for the commit, and false runs at once. Unset, it waits unless it can be taken back."""
    verify: bool = False
    """The reply is only a claim until the probe agrees."""
    approval: bool | Literal["client"] = False
    """A person must approve each call. With "client", the gateway may ask the user of the MCP client that made it."""
    sensitive: bool | str | list[str] = False
    """The arguments that operators' views mask, and "result". True is all of them."""
    hidden: bool = False
    """Not offered to clients. Contracts can still call it."""
    writes: Annotated[list[Name], _several(str), _knowing("args", "server", "result")] = []
    reads: Annotated[list[Name], _several(str), _knowing("args", "server")] = []
    commutes: str | None = None
    business_key: Annotated[Name, _knowing("args", "server")] | None = None
    """A repeat with this identity, in any saga, gets the first call's result."""
    arguments: Annotated[Table, _knowing(*_SENT)] = {}
    """Added to the caller's arguments, and hidden from it. Put "{{ key }}" where the idempotency key goes."""
    meta: Annotated[Table, _knowing(*_SENT)] = {}
    """The request's `_meta`, for a key that goes there."""
    snapshot: Snapshot | None = None
    undo: FollowUp | None = None
    confirm: Confirm | None = None


class Contracts(Errors):
    """The contracts of a toolset, or of one server's tools."""

    tools: dict[str, Contract] = {}
