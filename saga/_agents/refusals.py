"""The record of a model's write that was not sent. It holds enough to tell which later call corrects it."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from .._engine.session import call, requests
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._rules.events import Refused
from .._rules.missing_writes import digest_of, digests_by_name
from ..effects.contract import Contract
from ..effects.outcomes import InvalidCall, printable
from ..effects.shapes import ANY
from .arguments import Arguments, arguments_of, parse, salvaged
from .relay import Relayed

_ALIKE = 0.6  # of two names, by difflib's ratio
_A_SLIP = 0.85


def of_request(session: Session, request: Request, reason: str) -> Refused:
    refused = _of_effect(session, request.contract, reason, request.args)
    refused["request"] = digest_of(request.args)
    return refused


def of_call(
    session: Session, name: str, arguments: Arguments, reason: str, others: Collection[str] = ()
) -> Refused | None:
    """None if it was no write. An unknown name is taken for one, unless it is like a read's or one in `others`."""
    contracts = session.execution.runtime.contracts
    if contract := contracts.get(name):
        if contract.read_only:
            return None
        try:
            given = arguments_of(session, contract, arguments)
            return of_request(session, requests.validate(session, contract, (), given), reason)
        except InvalidCall:
            return _of_effect(session, contract, reason, _valid_part(session, contract, arguments))
    writes = [it for it in contracts if not contracts[it].read_only]
    harmless = [*others, *contracts.keys() - set(writes)]
    nearest = max([*writes, *harmless], key=lambda it: _likeness(name, it), default="")
    if not writes or (nearest in harmless and _is_a_slip(name, nearest)):
        return None
    best = max(_likeness(name, it) for it in writes)
    refused = call.refused(printable(name[:64]), reason, session.branch)
    refused["meant"] = meant = [it for it in writes if _likeness(name, it) == best >= _ALIKE]
    refused["given"] = digests_by_name(_valid_part(session, contracts[meant[0]] if meant else None, arguments))
    return refused


def added_to(session: Session, contract: Contract, arguments: Arguments) -> list[str]:
    """The names of the arguments whose values the application gave, and not the model."""
    if not isinstance(arguments, Relayed):
        return []
    asked, sent = (_valid_part(session, contract, it, every=True) for it in (arguments.asked, arguments))
    return [name for name in arguments if name not in asked or asked[name] != sent.get(name)]


def _of_effect(session: Session, contract: Contract, reason: str, stored: dict[str, Any]) -> Refused:
    refused = call.refused(contract.name, reason, session.branch)
    refused["given"] = digests_by_name(stored)
    if contract.title and contract.title.fields <= stored.keys():
        known = {name: ANY.load(value) for name, value in stored.items()}
        if title := requests.title_of(session.execution.saga, contract, lambda: known):
            refused["title"] = title
    return refused


def _valid_part(
    session: Session, contract: Contract | None, arguments: Arguments, *, every: bool = False
) -> dict[str, Any]:
    """The stored form of each valid argument. Under a wrong name, text may still say what the call was about."""
    try:
        given = arguments_of(session, contract, arguments) if contract else parse(session, "", arguments)
    except InvalidCall:
        given = salvaged(arguments) if isinstance(arguments, str) else {}
    valid = {}
    for name, value in given.items():
        with suppress(ValueError, TypeError):
            if shape := contract and contract.parameters.shapes.get(name):
                valid[name] = shape.store(shape.validate(value), argument=True)
            elif isinstance(name, str) and (isinstance(value, str) or contract is None or every):
                valid[name] = ANY.store(value)
    return valid


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", name[:200])]


def _likeness(asked: str, name: str) -> float:
    """A name that has all the other's words, as `book_flight` has those of `book`, is nearer than any that has not."""
    one, other = _words(asked), _words(name)
    includes = bool(one and other) and (set(one) <= set(other) or set(other) <= set(one))
    return includes + SequenceMatcher(None, "_".join(one), "_".join(other)).ratio()


def _is_a_slip(asked: str, name: str) -> bool:
    """`book_flight` is much like `get_flight`, and is no read."""
    one, other = _words(asked), _words(name)
    return one[:1] == other[:1] or SequenceMatcher(None, "_".join(one), "_".join(other)).ratio() >= _A_SLIP
