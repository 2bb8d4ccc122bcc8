"""From what a tool or a probe returned or raised, to the fields of an `outcome` event."""

from __future__ import annotations

import logging
import reprlib
from types import NoneType
from typing import Any

from ..._rules.events import NOT_RECORDED, Reply
from ..._rules.redactor import MASK
from ..._rules.state import Leg
from ..._rules.transitions import NO_REPLY, LegKind, OutcomeKind
from ...effects.contract import Action, Contract
from ...effects.outcomes import Absent, Denied, Failure, NotSent, Partial, Pending, Rejected, Unknown, describe
from ...effects.signatures import Function
from ...effects.values import ANY, Shape, Unstorable, is_plain

log = logging.getLogger("saga")

_MISSHAPEN = "the reply does not have the declared shape"
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 500


def of_tool(action: Action, value: Any, error: BaseException | None) -> tuple[Reply, Any]:
    """The outcome, and the validated result if it has one."""
    if action.classify and isinstance(error, Exception | None) and not isinstance(error, Failure):
        try:
            verdict = action.classify(value if error is None else error)
        except Exception as raised:
            error = raised if error is None or isinstance(raised, Failure) else error
        else:
            if verdict is True and value is not True:
                error = error or TypeError("classify returned True; it must return an outcome, a result or None")
            elif verdict is not None and verdict is not False:
                value, error = verdict, None
    error = _as_error(value) if error is None else error
    if error is not None:
        return {**of_error(error), "reason": _error_reason(action, error)}, None
    if value is Absent or isinstance(value, Absent):
        return {"is": NO_REPLY, "reason": "the tool returned Absent, which only a probe may say"}, None
    answer = of_value(action.function, value, NO_REPLY)
    return without_secrets(action, *answer) if action.sensitive else answer


def _error_reason(action: Action, error: BaseException) -> str:
    """An unforeseen error may quote a sensitive result that never reached us, and so cannot be redacted."""
    if action.sensitive and not isinstance(error, Failure | Unknown | TimeoutError | ConnectionError):
        return f"{type(error).__name__}: {MASK}"
    return describe(error)


def without_secrets(action: Action, outcome: Reply, result: Any) -> tuple[Reply, Any]:
    """What `of_value` gave, less what must not be journaled of a sensitive result."""
    if "reason" in outcome and action.sensitive:
        return outcome | {"reason": _MISSHAPEN}, result
    if "value" in outcome and not action.recorded:
        return {"is": outcome["is"], "cut": NOT_RECORDED}, result
    return outcome, result


def _as_error(value: Any) -> BaseException | None:
    """An exception, or its bare class, that was returned instead of raised."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return value() if issubclass(value, Failure) else TypeError(f"the reply was the class {value.__name__}")
    return value if isinstance(value, BaseException) else None


def of_probe(action: Action, kind: LegKind, value: Any, error: BaseException | None) -> tuple[Reply, Any]:
    """An effect's probe answers with the result; that of an undo or a confirm, with anything that it found."""
    assert action.probe
    own, error = action.probe.function, _as_error(value) or error
    if isinstance(error, Rejected):
        return of_error(error), None
    if error is not None:
        return {"is": "error", "reason": f"its probe failed: {_error_reason(action, error)}"}, None
    if value is Absent or isinstance(value, Absent):
        return {"is": "absent"}, None
    if (value is None or value is False) and not _is_a_result(action, value):
        return {"is": "error", "reason": f"its probe returned {value}; for not found, return Absent()"}, None
    declared = action.function if kind == "do" and action.function.result is not ANY else own
    return without_secrets(action, *of_value(declared, value, "error"))


def _is_a_result(action: Action, value: bool | None) -> bool:
    """A lookup that finds nothing often returns None or False, so only an annotation makes those a success."""
    assert action.probe
    if action.function.result is ANY:
        return value is None and action.probe.function.result.annotation is NoneType
    return of_value(action.function, value, "error")[0]["is"] == "done"


def of_report(contract: Contract | None, leg: Leg, value: Any, *, by_person: bool) -> Reply:
    """A webhook's or a person's word. It is an `error` if it cannot be taken."""
    if contract is None or leg.kind != "do":
        return of_value(None, value, "error")[0]
    return without_secrets(contract.do, *of_value(contract.do.function, value, "error"))[0]


def of_error(error: BaseException) -> Reply:
    reason = describe(error)
    if isinstance(error, Rejected):
        return {"is": "rejected", "reason": reason}
    if isinstance(error, Denied):
        return {"is": "denied", "reason": reason}
    if isinstance(error, NotSent):
        return {"is": "not_sent", "reason": reason, "retry_after": error.retry_after or 0.0}
    if isinstance(error, Unknown) and error.retry_after:
        return {"is": NO_REPLY, "reason": reason, "retry_after": error.retry_after}
    return {"is": NO_REPLY, "reason": reason}


def of_value(declared: Function | None, value: Any, otherwise: OutcomeKind) -> tuple[Reply, Any]:
    """`otherwise` is what a reply of the wrong shape amounts to."""
    value = Pending() if value is Pending else value
    if isinstance(value, Pending):
        return {"is": "pending", "handle": _with_value("pending", ANY, value.handle)["value"]}, None
    said: OutcomeKind = "done"
    shape = declared.result if declared else ANY
    if isinstance(value, Partial):
        said, shape, value = "partial", declared.partial if declared else ANY, value.value
    try:
        value = shape.validate(value)
    except Exception as error:
        detail = str(error) if type(error) is ValueError else error
        return {"is": otherwise, "reason": f"{_MISSHAPEN}: {describe(detail)}"}, None
    return _with_value(said, shape, value), value


def _with_value(said: OutcomeKind, shape: Shape, value: Any) -> Reply:
    """A valid value for the journal: whole, or else a short description marked `cut`."""
    if is_plain(value):
        return {"is": said, "value": value}
    try:
        return {"is": said, "value": shape.store(value)}
    except Unstorable as error:
        log.warning("a %s cannot be journaled whole; its receipt says why", type(value).__name__)
        return {"is": said, "value": describe(_brief.repr(value)), "cut": str(error)}
