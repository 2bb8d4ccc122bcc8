"""A saga's events without their payloads. They fold to the same states, order and evidence."""

from __future__ import annotations

from . import masking
from .echoes import MASK
from .state import Event

ERASED = "it was erased"


class Eraser:
    """For one saga. Its resources get numbers for names, so that calls on the same one still show as such."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def _rename(self, name: str) -> str:
        return self._names.setdefault(name, f"erased:{len(self._names) + 1}")

    def __call__(self, event: Event) -> Event:
        left = event | masking.renamed(event, self._rename)
        if event["e"] != "erased":
            left |= dict.fromkeys(masking.prose(event), MASK)
        left |= {it: dict.fromkeys(event[it], MASK) for it in ("args", "filled") if it in event}
        payloads = ("value", "handle", "preview", "before", "request")
        left |= {it: MASK for it in payloads if event.get(it) is not None}
        if "value" in event or "cut" in event:
            left["cut"] = ERASED
        if "sensitive" in event:
            left["sensitive"] = {}  # there is nothing left to mask
        if "owners" in event:
            left["owners"] = {key: self._owner(it) for key, it in event["owners"].items()}
        left.pop("context", None)
        return left

    def _owner(self, kept: Event) -> Event:
        outcome = self({"e": "outcome", **kept["outcome"]})
        return {"request": None, "outcome": {key: value for key, value in outcome.items() if key != "e"}}
