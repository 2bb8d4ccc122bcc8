"""From what a tool, a probe or a webhook gave, to the fields of an `outcome` event."""

from __future__ import annotations

import logging
import reprlib
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any, get_args

from ..._rules.events import NOT_RECORDED, Reply
from ..._rules.redactor import MASK
from ..._rules.state import Leg
from ..._rules.transitions import NO_REPLY, LegKind, OutcomeKind
from ...effects import envelopes, refusals, replies
from ...effects._http.attempt import beside_other_writes
from ...effects.call import Call
from ...effects.contract import Action, Contract
from ...effects.expansion import shown
from ...effects.lost import Lost
from ...effects.outcomes import (
    Absent,
    Denied,
    Failure,
    NotSent,
    Partial,
    Pending,
    Refusal,
    Rejected,
    Unknown,
    describe,
    pause_if_unbounded,
)
from ...effects.probe_by import Seen
from ...effects.replies import Sign
from ...effects.shapes import ANY, Shape, same, store_with_classes
from ...effects.signatures import Function
from ...effects.values import Encoder, TooLarge, Unstorable, decode, is_plain

log = logging.getLogger("saga")

_MISSHAPEN = "the reply does not have the declared shape"
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 500


def of_tool(
    action: Action, value: Any, error: BaseException | None, call: Call, *, others_open: bool = False
) -> tuple[Reply, Any]:
    """The outcome, and the validated result if it has one. `others_open`: another attempt may have had an effect."""
    if (action.classify or action.refuses) and isinstance(error, Exception | None) and not isinstance(error, Failure):
        value, error = _as_declared(action, call, value, error)
    error = _as_error(value) if error is None else error
    if isinstance(error, Failure):  # a write may have begun since it was raised
        error = beside_other_writes(error, call)
    if others_open and isinstance(error, Refusal) and error._found_nothing:
        value = error = None
    if error is not None:
        outcome: Reply = {**of_error(error), "reason": _error_reason(action, error)}
        return outcome | {"is": "denied"} if others_open and isinstance(error, Refusal) else outcome, None
    if value is Absent or isinstance(value, Absent):
        return {"is": NO_REPLY, "reason": "the tool returned Absent, which only a probe may say"}, None
    answer = of_value(action.function, value, NO_REPLY, action)
    if sign := _sign(action, value, call):
        contract = call._serves and call._serves[0]
        if sign.says == "unfinished":
            if not (contract and contract.transactional):  # its commit is the end of it, whatever it returns
                return _unfinished(action, value, sign), None
        elif not (contract and contract.verify and action is contract.do and answer[0]["is"] == "done"):
            reason = f"its reply says it failed ({_quoted(action, sign, value)})"
            return {"is": NO_REPLY, "reason": reason, "raw": True}, None
    return without_secrets(action, *answer) if action.sensitive else answer


def _as_declared(action: Action, call: Call, value: Any, error: Exception | None) -> tuple[Any, Exception | None]:
    """What the tool's answer amounts to by its `classify`, or else by its `refuses`."""
    answer = value if error is None else error
    try:
        if action.classify and (verdict := replies.verdict_on(answer, action.classify, call)) is not None:
            return replies.vouch(call, verdict), None
        if action.refuses and (refusal := refusals.match(action.refuses, _said(action, answer), action.function)):
            return None, refusal
    except Exception as raised:
        return None, raised if error is None or isinstance(raised, Failure) else error
    return value, error


def _is_an_outcome(value: Any) -> bool:
    return value is Pending or isinstance(value, (Pending, Partial))


def _opened(action: Action | None, value: Any) -> Any:
    """A reply less what its action's `envelope` keeps for the application. `of_value` refuses one that it raises on."""
    if action is None or action.envelope is None or _is_an_outcome(value) or _as_error(value):
        return value
    try:
        return action.envelope(value)
    except Exception:
        return None


def _said(action: Action, value: Any) -> Any:
    """A reply as `refuses` sees it, and as a reason may quote it."""
    return envelopes.for_model(envelopes.reply_in(_opened(action, value)))


def _sign(action: Action | None, value: Any, call: Call, *, is_report: bool = False) -> Sign | None:
    if _is_an_outcome(value) or replies.is_vouched(call, value):
        return None
    return replies.sign_in(_opened(action, value), call, is_report=is_report)


def _quoted(action: Action, sign: Sign, value: Any) -> str:
    text = envelopes.rendered(value, action.function.rendering)
    return MASK if action.sensitive else describe(sign if text is None or str(sign.found) in text else text)


def _unfinished(action: Action, value: Any, sign: Sign) -> Reply:
    """The reply is the handle, since it has the id that a probe needs."""
    part = envelopes.for_model(_opened(action, value))
    if part is value:
        handle = _with_value("pending", ANY, replies.body_of(value))["value"]
    else:
        stored = _with_envelope("pending", ANY, value, part)
        handle = stored["for_model"] if "cut" in stored else stored["value"]
    reason = f"its reply says it is not finished ({_quoted(action, sign, value)})"
    return {"is": "pending", "handle": handle, "reason": reason, "raw": True}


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


def of_probe(action: Action, kind: LegKind, value: Any, error: BaseException | None, call: Call) -> tuple[Reply, Any]:
    """An effect's probe answers with the result; that of an undo or a confirm, with anything that it found."""
    assert action.probe
    own, error = action.probe.function, _as_error(value) or error
    if isinstance(error, Rejected):
        return of_error(error), None
    if isinstance(error, replies.FailedReply):  # a job's own status, so it is about the call and not about the probe
        refusal = refusals.match(action.refuses, error, action.function)
        return of_error(refusal) if refusal else {"is": "error", "reason": describe(error), "raw": True}, None
    if error is not None:
        return {"is": "error", "reason": f"its probe failed: {_error_reason(action, error)}"}, None
    if value is Absent or isinstance(value, Absent):
        return {"is": "absent"}, None
    if isinstance(value, Seen):
        return _seen(action, kind, value.value, call)
    if not (value is Pending or isinstance(value, Pending | Partial) or replies.is_vouched(call, value)):
        if replies.is_empty(_opened(action, value)):
            if not _is_a_result(action, value):
                found = MASK if action.sensitive else shown(_said(action, value), _brief.repr)
                return {"is": "error", "reason": f"its probe returned {found}; for not found, return Absent()"}, None
        elif doubt := _doubt(action, call, value, is_report=False):
            return doubt, None
    declared = action.function if kind == "do" and action.function.result is not ANY else own
    outcome, result = of_value(declared, value, "error", action)
    if outcome["is"] == "error" and type(value) is list and len(value) == 1 and call.key in shown(value[0]):
        return of_probe(action, kind, value[0], None, call)  # a search's one match, where one record is declared
    return without_secrets(action, outcome, result)


def _is_a_result(action: Action, value: Any) -> bool:
    """An empty answer is a result only if the probe plainly has another way to say "not found"."""
    assert action.probe
    own = action.probe.function
    if own.result is ANY:
        return value is None and own.mentions("Absent") and action.function.result.annotation in (None, NoneType)
    if own.result.annotation in (None, NoneType):
        return value is None
    says_absent = Absent in get_args(own.hint(own.signature.return_annotation))
    return says_absent and of_value(own, value, "error")[0]["is"] == "done"


def _doubt(action: Action | None, call: Call, value: Any, *, is_report: bool) -> Reply | None:
    """The table's word on a probe's answer or a report. `classify` can only clear it: it was written for the tool."""
    sign = _sign(action, value, call, is_report=is_report or call.handle is not None)  # either says how a request ended
    subject = "a report" if is_report else "its probe's reply"
    if sign is None:
        return None
    with suppress(Exception):
        if action and action.classify and replies.verdict_on(value, action.classify, call) is value:
            return None
    quoted = describe(sign) if action is None else _quoted(action, sign, value)
    if sign.says == "unfinished":
        return {"is": "pending", "reason": f"{subject} says it is not finished ({quoted})"}
    return {"is": "error", "reason": f"{subject} says it failed ({quoted})", "raw": True}


def _seen(action: Action, kind: LegKind, value: Any, call: Call) -> tuple[Reply, Any]:
    """A record of the effect's own type stands in for its lost reply.

    Text or a number could mean anything else, and an envelope or a pair has what the read keeps for the application.
    """
    if kind != "do" or action.function.result.annotation in (None, NoneType):
        return {"is": "done", "value": None}, None
    is_verified = call.result is not None and not _sign(action, call.result, call)
    is_a_record = not (value is None or isinstance(value, str | bytes | int | float) or envelopes.contents(value))
    if is_verified or (is_a_record and not action.envelope and type(value) is not tuple):
        outcome, result = of_value(action.function, call.result if is_verified else value, "error", action)
        if outcome["is"] == "done":
            return without_secrets(action, outcome, result)
    why = "it needs the effect's result, which was lost. Work from call.args, or attach a probe that has it"
    return {"is": "done", "value": None, "cut": "its reply was lost, and a read showed that it happened"}, Lost(why)


def of_report(contract: Contract | None, leg: Leg, value: Any, *, by_person: bool) -> Reply:
    """A webhook's or a person's word. It is an `error` that is not `raw` if it cannot be taken."""
    action = contract.action(leg.kind) if contract else None
    if not by_person:
        args = {name: decode(stored) for name, stored in (leg.op.filled or leg.op.args).items()}
        call = Call(leg.key, args, before=decode(leg.op.before), _serves=contract and (contract, leg.kind))
        if action and (refusal := _refusal_in(action, call, value)):
            return of_error(refusal)
        if doubt := _doubt(action, call, value, is_report=True):
            return doubt
    if action is None or leg.kind != "do":
        return of_value(None, value, "error")[0]
    return without_secrets(action, *of_value(action.function, value, "error", action))[0]


def _refusal_in(action: Action, call: Call, report: Any) -> Rejected | None:
    """A report is about the call as a whole, so a refusal in it is final."""
    value, error = _as_declared(action, call, report, None)
    return next((it for it in (value, error) if isinstance(it, Rejected)), None)


def of_error(error: BaseException) -> Reply:
    reason = describe(error)
    if isinstance(error, Rejected):
        return {"is": "rejected", "reason": reason, "raw": True} if error._raw else {"is": "rejected", "reason": reason}
    if isinstance(error, Denied):
        return {"is": "denied", "reason": reason}
    if isinstance(error, NotSent):
        return {"is": "not_sent", "reason": reason, "retry_after": error.retry_after or 0.0}
    if (pause := pause_if_unbounded(error)) is not None:
        return {"is": NO_REPLY, "reason": reason, "retry_after": pause, "settles_within": None}
    if isinstance(error, Unknown) and error.retry_after:
        return {"is": NO_REPLY, "reason": reason, "retry_after": error.retry_after}
    if isinstance(error, replies.FailedReply):
        return {"is": NO_REPLY, "reason": reason, "raw": True}
    return {"is": NO_REPLY, "reason": reason}


def of_value(
    declared: Function | None, value: Any, otherwise: OutcomeKind, action: Action | None = None
) -> tuple[Reply, Any]:
    """`otherwise` is what a reply of the wrong shape amounts to."""
    value = Pending() if value is Pending else value
    if isinstance(value, Pending):
        return {"is": "pending", "handle": _with_value("pending", ANY, value.handle)["value"]}, None
    said: OutcomeKind = "done"
    shape = declared.result if declared else ANY
    if isinstance(value, Partial):
        said, shape, value = "partial", declared.partial if declared else ANY, value.value
    if shape.keeps(value) and not (action and (action.envelope or action.function.rendering)):
        return {"is": said, "value": value}, value
    try:
        opened = action.envelope(value) if action and action.envelope else value
    except Exception as error:  # its words could quote the application's part
        return {"is": otherwise, "reason": f"{_MISSHAPEN} ({type(error).__name__})"}, None
    part = envelopes.for_model(opened, action.function.rendering if action else None)
    if opened is not value or envelopes.is_a_frameworks(value):  # its framework validates none, and needs it as it is
        return _with_envelope(said, shape, value, part), value
    given = value
    try:
        value = shape.validate(value)
    except TooLarge:
        pass  # its shared parts expand too far to be validated, so it is cut below
    except Exception as error:
        detail = str(error) if type(error) is ValueError else error
        return {"is": otherwise, "reason": f"{_MISSHAPEN}: {describe(detail)}"}, None
    if part is not given:
        return _with_envelope(said, shape, value, part), given if same(given, value) else value
    return _with_value(said, shape, value), value


def _with_envelope(said: OutcomeKind, shape: Shape, value: Any, part: Any) -> Reply:
    """A result and the model's part of it. A cut one is no fault, and why it is cut must not quote it."""
    try:
        for_model = Encoder().encode(part)
    except Exception:
        for_model = describe(shown(part, _brief.repr))
    cut = f"this {type(value).__name__} would not come back the same from the journal"
    for store in (shape.store, partial(store_with_classes, shape)):
        try:
            return {"is": said, "value": store(value), "for_model": for_model}
        except TooLarge as error:
            cut = str(error)
            break
        except Unstorable:
            continue
    return {"is": said, "value": describe(shown(value, _brief.repr)), "cut": cut, "for_model": for_model}


def _with_value(said: OutcomeKind, shape: Shape, value: Any) -> Reply:
    """A valid value for the journal: whole, or else a short description marked `cut`."""
    if is_plain(value):
        return {"is": said, "value": value}
    try:
        return {"is": said, "value": shape.store(value)}
    except Unstorable as error:
        log.warning("a %s cannot be journaled whole; its receipt says why", type(value).__name__)
        return {"is": said, "value": describe(shown(value, _brief.repr)), "cut": str(error)}
