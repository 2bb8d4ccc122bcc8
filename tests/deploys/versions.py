"""Short ways to write one effect or one model as two versions of an application have it."""

import dataclasses
from contextlib import suppress
from typing import Any

import pytest
from pydantic import create_model

from saga import Aborted, Unsettled, effect

both_stores = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
REQUIRED: Any = object()


def model(name="Request", /, extra="ignore", **fields):
    """A field is a type, or a type and a default."""
    return create_model(name, __config__={"extra": extra}, **fields)


def record(name="Request", /, **fields):
    return dataclasses.make_dataclass(name, [(k, *v) if type(v) is tuple else (k, v) for k, v in fields.items()])


def taking(annotation, sent, default=REQUIRED, **options):
    """The effect `send(order, value)`, which adds what it was given to `sent`."""

    def required(order: str, value: annotation) -> None:
        sent.append(value)

    def optional(order: str, value: annotation = default) -> None:
        sent.append(value)

    return effect(required if default is REQUIRED else optional, name="send", **options)


def recording(fn, sent, **options):
    """`fn` as the effect `send`. What it returns is added to `sent`."""
    return effect(fn, name="send", classify=lambda reply: sent.append(reply), **options)


def finish(coordinator, how="commit", id="s"):
    with suppress(Unsettled, Aborted):
        getattr(coordinator, how)(id)
    return coordinator.receipt(id)


def is_parked(receipt):
    return receipt.needs_attention and receipt.state not in ("committed", "aborted") and "fits" in receipt.reason
