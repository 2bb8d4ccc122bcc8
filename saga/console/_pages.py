"""What each page shows. These functions block, and return a template's name and its variables."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from starlette.datastructures import QueryParams

from .._rules.transitions import SAGA
from .._views import export, history, listing, queues, values
from .._views.actions import BadInput
from .._views.timeline import step_of
from ..stores.store import Store
from . import _drawing

Page = tuple[str, dict[str, Any]]

AGES = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1), "month": timedelta(days=30)}
CASES, ROWS, OPERATIONS, STEPS = 20, 50, 100, 200  # on one page
_OF_ONE_SAGA = 10  # concerns or approvals


def _after(query: QueryParams) -> str | None:
    after = query.get("after") or None
    if after and not after.isprintable():
        raise BadInput("this link is damaged. Start again from the first page")
    return after


def _slice(query: QueryParams, name: str, total: int, size: int) -> dict[str, Any]:
    text = query.get(name, "")
    start = min(int(text) if text.isascii() and text.isdecimal() and len(text) < 12 else 0, max(total - 1, 0))
    start -= start % size
    stop, last = min(start + size, total), max(total - 1, 0) // size * size
    return {"name": name, "start": start, "stop": stop, "total": total, "size": size, "last": last}


def attention(store: Store, query: QueryParams) -> Page:
    return "attention.html", {
        "page": queues.attention(store, _after(query), CASES, _OF_ONE_SAGA),
        "approvals": queues.approvals(store, None, CASES, _OF_ONE_SAGA),
        "warning": queues.neglect(store),
    }


def approvals(store: Store, query: QueryParams) -> Page:
    return "approvals.html", {"page": queues.approvals(store, _after(query), CASES, _OF_ONE_SAGA), "most": _OF_ONE_SAGA}


def sagas(store: Store, query: QueryParams) -> Page:
    state, age = query.get("state", ""), query.get("age", "")
    if state not in ("", "attention", *SAGA) or age not in ("", *AGES):
        raise BadInput(f"the state must be one of {', '.join(SAGA)}, and the age one of {', '.join(AGES)}")
    search = listing.Search(
        text=query.get("q", "").strip(),
        scope=query.get("scope") or None,
        states=[state] if state in SAGA else (),
        attention=state == "attention",
        since=values.moment(store.now()) - AGES[age] if age else None,
    )
    return "sagas.html", {"page": listing.sagas(store, search, _after(query), ROWS), "states": SAGA, "ages": AGES}


def saga(store: Store, query: QueryParams, name: str) -> Page:
    """A saga by its uid, or one operation by its key."""
    found, only = history.find(store, name, by_id=False, even_torn=True)
    state, now, marks = found.saga, store.now(), found.of[only] if only else found.marks
    steps, ops = _slice(query, "steps", len(marks), STEPS), _slice(query, "ops", len(state.ops), OPERATIONS)
    shown = {
        "saga": export.saga_of(state),
        "case": queues.case_of(found, now, _OF_ONE_SAGA, only),
        "wanted": queues.wanted_in(state, now, _OF_ONE_SAGA, only),
        "steps": [step_of(state, mark) for mark in marks[steps["start"] : steps["stop"]]],
        "step_range": steps,
    }
    if only:
        return "operation.html", {**shown, "op": export.operation_of(found, only)}
    operations = [export.operation_of(found, op) for op in state.ops[ops["start"] : ops["stop"]]]
    drawing = {"drawing": _drawing.draw(state), "node_width": _drawing.WIDTH, "node_height": _drawing.HEIGHT}
    return "saga.html", {**shown, **drawing, "operations": operations, "op_range": ops}
