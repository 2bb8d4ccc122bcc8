"""The `needs` of a saga's row, which says which processes may take it when it is due.

It is empty for any process, or a name for those that have registered it. For a saga that does not fit some code, it
lists the processes that have tried, so each other one tries once, and a deploy wakes it with nobody's help.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, bindparam

from .schema import sagas

_UNFIT = "\tunfit"  # no name has a tab in it
_MOST_LISTED = 200
_PAUSE_WHEN_FULL = 60.0  # seconds: those that drop off the list try again, so they must take turns


def new_token() -> str:
    """Stands for one coordinator's code. Its forks share it."""
    return os.urandom(5).hex()


def unfit(needs: str | None, token: str) -> tuple[str, float]:
    """The row's next value, with this process listed, and how long to leave the saga alone."""
    tried = [it for it in needs.split()[1:] if it != token] if needs and needs.startswith(_UNFIT) else []
    pause = _PAUSE_WHEN_FULL if len(tried) >= _MOST_LISTED else 0.0
    return " ".join([_UNFIT, *tried[1 - _MOST_LISTED :], token]), pause


def met(needs: str | None, names: Collection[str], token: str) -> bool:
    return needs is None or needs in names or (needs.startswith(_UNFIT) and token not in needs)


def met_in_sql() -> ColumnElement[bool]:
    """`met`, for a statement that is given `parameters`."""
    needs = sagas.c.needs
    untried = needs.like(bindparam("unfit")) & needs.not_like(bindparam("tried"))
    return needs.is_(None) | needs.in_(bindparam("names", expanding=True)) | untried


def parameters(names: Collection[str], token: str) -> dict[str, Any]:
    return {"names": list(names), "unfit": f"{_UNFIT}%", "tried": f"%{token}%"}
