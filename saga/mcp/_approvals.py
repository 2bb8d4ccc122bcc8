"""Asking a client's user to approve a call whose contract has `approval = "client"`."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from pydantic_core import to_json

from .._coordinator import Coordinator
from .._internal import approvals_in
from ..effects.outcomes import InvalidCall, printable
from ._catalog import Catalog
from ._exchanges import Exchange
from ._upstream import Json

_BY = "the client's user"
_LONGEST = 20_000  # characters. Nobody approves what they are not shown whole, so a longer call is left to an operator
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve", "default": False}},
    "required": ["approve"],
}


async def ask(coordinator: Coordinator, catalog: Catalog, id: str, exchange: Exchange) -> None:
    """Put each call that waits to the user. Any answer but yes denies it. With no way to ask, an operator decides."""
    allowed = {name for name, entry in catalog.entries.items() if entry.contract.approval == "client"}
    if not (allowed and exchange.takes(_question(""))):
        return
    for wanted in await asyncio.to_thread(approvals_in, coordinator, id):
        arguments = to_json(wanted.args, indent=2).decode()
        if wanted.effect not in allowed or len(arguments) > _LONGEST:
            continue
        shown = "\n".join(map(printable, arguments.split("\n")))
        answer = await exchange.ask(_question(f"Approve this call of {printable(wanted.effect)}?\n{shown}"))
        is_yes = answer and answer.get("action") == "accept" and (answer.get("content") or {}).get("approve") is True
        why = "" if answer else "the question was not answered"
        verdict = partial(coordinator.approve if is_yes else coordinator.deny, wanted.key, by=_BY, why=why)
        with suppress(InvalidCall):  # an operator or a deadline came first, and the receipt says how
            await asyncio.to_thread(verdict)
        if not is_yes:
            return


def _question(message: str) -> Json:
    return {"method": "elicitation/create", "params": {"mode": "form", "message": message, "requestedSchema": _FORM}}
