"""The `needs` of a saga's row, which says which processes may take it when it is due.

It is empty for any process, or a name for those that have registered it. For a saga that does not fit some code, it
lists the processes that have tried, so each other one tries once, and a deploy wakes it with nobody's help.
The list stays while a process that it does fit has only put it off. Those on it then take it only once it is overdue.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, bindparam

from .schema import sagas

_UNFIT = "\tunfit"  # no name has a tab in it
_PUT_OFF = f"{_UNFIT}-but-for-some"
_OVERDUE = 60.0  # seconds, after which the processes that it fits are taken to be gone
_MOST_LISTED = 200
_PAUSE_WHEN_FULL = 60.0  # seconds: those that drop off the list try again, so they must take turns


def new_token() -> str:
    """Stands for one coordinator's code. Its forks share it."""
    return os.urandom(5).hex()


def unfit(needs: str | None, token: str) -> tuple[str, float]:
    """The row's next value, with this process listed, and how long to leave the saga alone."""
    tried = _others_listed(needs, token)
    pause = _PAUSE_WHEN_FULL if len(tried) >= _MOST_LISTED else 0.0
    return " ".join([_UNFIT, *tried[1 - _MOST_LISTED :], token]), pause


def put_off(needs: str | None, token: str) -> str | None:
    """The row's next value, for a saga that fits this process and could not go on yet."""
    return " ".join([_PUT_OFF, *tried]) if (tried := _others_listed(needs, token)) else None


def _others_listed(needs: str | None, token: str) -> list[str]:
    return [it for it in needs.split()[1:] if it != token] if needs and needs.startswith(_UNFIT) else []


def met(needs: str | None, names: Collection[str], token: str) -> bool:
    return needs is None or needs in names or (needs.startswith(_UNFIT) and token not in needs)


def met_in_sql() -> ColumnElement[bool]:
    """`met`, or overdue, for a statement that is given `parameters`."""
    needs = sagas.c.needs
    untried = needs.like(bindparam("unfit")) & needs.not_like(bindparam("tried"))
    overdue = needs.like(bindparam("put_off")) & (sagas.c.due <= bindparam("overdue"))
    return needs.is_(None) | needs.in_(bindparam("names", expanding=True)) | untried | overdue


def parameters(names: Collection[str], token: str, now: float) -> dict[str, Any]:
    patterns = {"unfit": f"{_UNFIT}%", "put_off": f"{_PUT_OFF}%", "tried": f"%{token}%"}
    return {"names": list(names), "overdue": now - _OVERDUE, **patterns}
