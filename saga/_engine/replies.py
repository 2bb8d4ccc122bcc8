"""From what a tool or a probe returned or raised, to the fields of an `outcome` event."""

from __future__ import annotations

import logging
import reprlib
from typing import Any

from .._rules.state import Event
from ..effects.contract import Action
from ..effects.outcomes import Absent, Denied, Failure, NotSent, Partial, Pending, Rejected, describe
from ..effects.signatures import Function
from ..effects.values import ANY, Shape, Unstorable, is_plain

log = logging.getLogger("saga")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 500


def of_tool(action: Action, value: Any, error: BaseException | None) -> tuple[Event, Any]:
    """The outcome, and the validated result if it has one."""
    if action.classify and isinstance(error, Exception | None) and not isinstance(error, Failure):
        try:
            verdict = action.classify(value if error is None else error)
        except Exception as raised:
            error = raised if error is None or isinstance(raised, Failure) else error
        else:
            if verdict is not None:
                value, error = verdict, None
    if error is None and isinstance(value, BaseException):
        error = value
    if error is not None:
        return of_error(error), None
    if value is Absent or isinstance(value, Absent):
        return {"is": "lost", "reason": "the tool returned Absent, which only a probe may say"}, None
    return of_value(action.function, value, "lost")


def of_probe(declared: Function, value: Any, error: BaseException | None) -> tuple[Event, Any]:
    error = value if isinstance(value, BaseException) else error
    if isinstance(error, Rejected):
        return of_error(error), None
    if error is not None:
        return {"is": "error", "reason": f"its probe failed: {describe(error)}"}, None
    if value is Absent or isinstance(value, Absent):
        return {"is": "absent"}, None
    return of_value(declared, value, "error")


def of_error(error: BaseException) -> Event:
    reason = describe(error)
    if isinstance(error, Rejected):
        return {"is": "rejected", "reason": reason}
    if isinstance(error, Denied):
        return {"is": "denied", "reason": reason}
    if isinstance(error, NotSent):
        return {"is": "not_sent", "reason": reason, "retry_after": error.retry_after or 0.0}
    return {"is": "lost", "reason": reason}


def of_value(declared: Function | None, value: Any, otherwise: str) -> tuple[Event, Any]:
    """`otherwise` is what a reply of the wrong shape amounts to."""
    value = Pending() if value is Pending else value
    if isinstance(value, Pending):
        return {"is": "pending", "handle": stored(ANY, value.handle)["value"]}, None
    said, shape = "done", declared.result if declared else ANY
    if isinstance(value, Partial):
        said, shape, value = "partial", declared.partial if declared else ANY, value.value
    try:
        value = shape.validate(value)
    except Exception as error:
        detail = str(error) if type(error) is ValueError else error
        return {"is": otherwise, "reason": f"the reply does not have the declared shape: {describe(detail)}"}, None
    return {"is": said, **stored(shape, value)}, value


def stored(shape: Shape, value: Any) -> Event:
    """A valid value for the journal: whole, or else a short description marked `cut`."""
    if is_plain(value):
        return {"value": value}
    try:
        return {"value": shape.store(value)}
    except Unstorable as error:
        log.warning("a %s cannot be journaled whole: %s", type(value).__name__, error)
        return {"value": describe(_brief.repr(value)), "cut": str(error)}
