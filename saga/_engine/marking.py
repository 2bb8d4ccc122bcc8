"""Which of a call's values are sensitive. It is journaled with the operation, so that views need no code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._rules import masking
from .._rules.echoes import Echoes
from .._rules.state import Event, SagaState
from ..effects import names
from ..effects.contract import Contract
from ..effects.values import Ref, decode
from . import inputs

if TYPE_CHECKING:
    from .requests import Request


def marks(saga: SagaState, request: Request) -> Event:
    """An argument that holds a ref to a sensitive result is sensitive too."""
    contract = request.contract
    args = {name for name in request.args if contract.is_sensitive(name)}
    for name in request.unfilled:
        used = (saga.find(ref.key) for ref in inputs.find_in(decode(request.args[name]), (Ref,)))
        if any(leg and leg.op.marks and leg.op.marks.get("result") for leg in used):
            args.add(name)
    made = [it for it in (*contract.key, *contract.writes_known, *contract.reads) if it.uses(args)]
    found = {
        "args": sorted(args),
        "result": contract.do.sensitive,
        "names": names.render(made, request.values()) if made else [],
        "new_names": any(contract.do.sensitive or it.uses(args) for it in contract.writes_new),
    }
    return {key: value for key, value in found.items() if value}


def scrub(saga: SagaState | None, contract: Contract, given: Mapping[str, Any], text: str) -> str:
    """For what is said about a call that is not an operation yet."""
    values = [value for name, value in given.items() if contract.is_sensitive(name)]
    text = Echoes(*values).scrub(text) if values else text
    return text if saga is None else masking.text(saga, text)
