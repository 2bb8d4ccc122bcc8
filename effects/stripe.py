"""Card payments through Stripe's SDK: authorize, capture, cancel and refund."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, TypeVar, Unpack

from pydantic import Field

from ._http.earlier import never_connected
from .call import Call
from .clients import Source, client_for, extra, not_found
from .declare import ActionOptions, Effect, SyncEffect, effect
from .durations import Duration
from .outcomes import (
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
    raw,
    unbounded,
)
from .retry_after import retry_after

with extra("stripe", "the Stripe SDK"):
    import stripe

__all__ = ["Payment", "Payments", "Refund", "classify", "request_options"]

TAG = "saga_key"
_DAY = 24 * 3600
_READ = {"max_network_retries": 0}
_SLACK = 15 * 60  # in how far back a probe reads, for the time that its own request takes
_WRONG_ZONE = 15 * 3600  # more slack, where only this machine's clock is at hand
_IN_THE_BROWSER = (None, "use_stripe_sdk", "redirect_to_url")  # actions that nobody is given the means to take
_NEEDS_SYNC = (
    "its StripeClient can make only async requests. Give it the default http_client, or"
    " stripe.HTTPXClient(allow_sync_methods=True)"
)

_Amount = Annotated[int, Field(strict=True, gt=0, description="In the currency's smallest unit, such as cents.")]
_Currency = Annotated[str, Field(pattern=r"^[A-Za-z]{3}$")]
_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,255}$")]
_PaymentId = Annotated[str, Field(pattern=r"^pi_[A-Za-z0-9_]{1,252}$")]


@dataclass(frozen=True)
class Payment:
    """A PaymentIntent, without its client secret."""

    id: str
    amount: int
    currency: str


@dataclass(frozen=True)
class Refund:
    id: str
    amount: int
    currency: str


_Moved = TypeVar("_Moved", Payment, Refund)
_PaymentOutcome = Payment | Pending | Partial[Payment]
_RefundOutcome = Refund | Pending | Partial[Refund]


def request_options(call: Call) -> stripe.RequestOptions:
    """For any write: our key, and no retries by the SDK, whose last error would say nothing of its first try."""
    return {"idempotency_key": call.key, "max_network_retries": 0}


def classify(reply: object) -> Failure | None:
    """For an effect that makes one request with `request_options`.

    A 500 stays unknown, and no probe's `Absent` writes it off, since Stripe may complete the request at any later time.
    """
    if isinstance(reply, stripe.APIConnectionError):
        return NotSent("Stripe could not be reached") if never_connected(reply) else None
    if not isinstance(reply, stripe.StripeError):
        return None
    status, headers = reply.http_status or 0, _headers(reply)
    should_retry, wait = headers.get("Stripe-Should-Retry", "").lower(), retry_after(headers)
    if status >= 500 or status == 424:  # a 424 is a failure beyond Stripe, such as at a bank
        unbounded(reply, retry_after=_DAY if should_retry == "false" else wait)  # the key would only replay it
        return None
    if status == 409 or isinstance(reply, stripe.IdempotencyError):
        unbounded(reply, retry_after=wait)  # another request with this key reached Stripe, and may end as a 500
        return None
    if status < 400 or status in (408, 499):
        return None
    reason = f"Stripe answered {status}" if status == 401 else f"Stripe answered {status}: {describe(str(reply))}"
    if should_retry == "true":
        return NotSent(reason, retry_after=wait)
    intent = getattr(getattr(reply.error, "payment_intent", None), "id", None)  # a decline leaves one, holding nothing
    if status == 402 and (intent or getattr(reply.error, "type", None) == "card_error"):
        return raw(Rejected(f"{reason} ({intent})" if intent else reason))
    if headers.get("Idempotent-Replayed") == "true":
        return raw(Rejected(reason))
    # These can come before the key is looked at, so they say nothing of an earlier attempt.
    if isinstance(reply, stripe.RateLimitError) and should_retry != "false":
        return NotSent(reason, retry_after=wait)
    return raw(Refusal(reason)) if status == 402 else Denied(reason)


def _headers(reply: Any) -> dict[str, str]:
    return {name.title(): value for name, value in (reply.headers or {}).items()}


class Payments:
    """The effects `authorize`, `capture`, `cancel` and `refund`, all of which are in `effects`.

    `authorize` is a hold: a commit captures it, unless `capture_at_commit` is off, and an abort cancels it.
    `parameters` are added to each new PaymentIntent, and `options` apply to every call.

    A reply that was lost may have been a 500, which Stripe can complete at any time. So only a re-send with the key
    settles it, unless `settles_within` says when to take a request that never got a reply for not done.
    """

    def __init__(
        self,
        client: Source[stripe.StripeClient],
        *,
        prefix: str = "",
        capture_at_commit: bool = True,
        expires_in: Duration = 4 * _DAY,
        settles_within: Duration | None = None,
        parameters: Mapping[str, Any] | None = None,
        approval: bool | Callable[[Call], Any] = False,
        **options: Unpack[ActionOptions],
    ) -> None:
        if not (callable(client) or isinstance(client, stripe.StripeClient)):
            raise TypeError("client must be a stripe.StripeClient, or a function from a call to one")
        if not callable(client) and _is_async_only(client):
            raise ValueError(_NEEDS_SYNC)
        stripe.enable_telemetry = False  # the SDK has only this one switch, for the whole process
        self._client, self._parameters = client, dict(parameters or {})
        terms: Any = {"idempotent": _DAY, "classify": classify, **options}
        moving: Any = {**terms, "idempotent": True, **options}  # a hold is captured or canceled once, with any key

        def declare(fn: Any, name: str, probe: Any, terms: Any, writes: str = "stripe:{payment}") -> Any:
            declared = effect(fn, name=prefix + name, writes=writes, approval=approval, **terms)
            declared.probe(settles_within=settles_within)(probe)
            return declared

        self.authorize: SyncEffect[..., Payment] = declare(
            self._authorize, "authorize_payment", self._find_payment, terms, "stripe:{result.id}"
        )
        self.authorize.compensate(**moving)(self._release).probe(settles_within=settles_within)(self._find_cancel)
        if capture_at_commit:
            confirm = self.authorize.confirm(expires_in=expires_in, **moving)(self._collect)
            confirm.probe(settles_within=settles_within)(self._find_capture)
        self.capture: SyncEffect[[str], Payment] = declare(self._capture, "capture_payment", self._find_capture, moving)
        self.cancel: SyncEffect[[str], Payment] = declare(self._cancel, "cancel_payment", self._find_cancel, moving)
        self.capture.preview(self._still_held)
        self.cancel.preview(self._still_held)
        self.refund: SyncEffect[..., Refund] = declare(self._refund, "refund_payment", self._find_refund, terms)
        self.effects: list[Effect[..., Any]] = [self.authorize, self.capture, self.cancel, self.refund]

    def _api(self, call: Call) -> Any:
        if _is_async_only(client := client_for(call, self._client)):
            raise Denied(_NEEDS_SYNC)
        return client.v1

    def _intent(self, call: Call) -> Any:
        """The PaymentIntent that a call is about, as it is now."""
        id = call.args.get("payment") or call.result.id
        return self._api(call).payment_intents.retrieve(id, options=_READ)

    def _authorize(
        self, call: Call, amount: _Amount, currency: _Currency, payment_method: _Id, customer: _Id | None = None
    ) -> _PaymentOutcome:
        """Hold an amount on a customer's saved card."""
        request = {
            "off_session": True,
            **self._parameters,
            **({"customer": customer} if customer else {}),
            "amount": amount,
            "currency": currency.lower(),
            "payment_method": payment_method,
            "capture_method": "manual",
            "confirm": True,
            "metadata": {**self._parameters.get("metadata", {}), TAG: call.key},
        }
        return _authorized(self._api(call).payment_intents.create(request, request_options(call)), amount)

    def _find_payment(self, call: Call) -> _PaymentOutcome | Absent:
        """Stripe's search can lag, so this reads its list, newest first, back to the first attempt."""
        intents, amount = self._api(call).payment_intents, call.args["amount"]
        if call.handle:
            return _authorized(intents.retrieve(call.handle, options=_READ), amount)
        query: dict[str, Any] = {"limit": 100}
        page, untried = intents.list(query, _READ), None
        oldest = _earliest_now(page.last_response) - call._earlier.first_sent - _SLACK
        while True:
            for intent in (it for it in page.data if _is_ours(it, call)):
                if not _never_tried(intent):
                    return _authorized(intent, amount)
                untried = intent
            if not page.has_more or page.data[-1].created < oldest:
                break
            page = intents.list(query | {"starting_after": page.data[-1].id}, _READ)
        if untried:
            raise Unknown(f"Stripe made {untried.id} and has not tried its card, which it may yet do")
        return not_found(call)

    def _capture(self, call: Call, payment: _PaymentId) -> _PaymentOutcome:
        """Take the money that an earlier authorization holds."""
        return self._move(call, "capture", payment, _captured)

    def _cancel(self, call: Call, payment: _PaymentId) -> _PaymentOutcome:
        """Release the money that an earlier authorization holds."""
        return self._move(call, "cancel", payment, _canceled)

    def _collect(self, call: Call, result: Payment) -> _PaymentOutcome:
        return self._capture(call, result.id)

    def _release(self, call: Call, result: Payment) -> _PaymentOutcome:
        return self._cancel(call, result.id)

    def _move(
        self, call: Call, verb: str, id: str, judge: Callable[[Any, Call], _PaymentOutcome | None]
    ) -> _PaymentOutcome:
        try:
            intent = getattr(self._api(call).payment_intents, verb)(id, options=request_options(call))
        except stripe.InvalidRequestError as refusal:
            # It may be there already, or part of the way: a hold expires, and others can capture it.
            intent = self._after(refusal, call)
            if outcome := judge(intent, call):
                return outcome
            if intent.status == "processing":
                raise NotSent(f"{id} is still processing") from refusal
            raise
        if outcome := judge(intent, call):
            return outcome
        if intent.status == "processing":
            return Pending(id)
        raise Unknown(f"Stripe took the request, and {id} is still {intent.status}")

    def _after(self, refusal: Exception, call: Call) -> Any:
        """The PaymentIntent that a write was refused for. An error in reading it must not pass for the write's."""
        try:
            return self._intent(call)
        except stripe.StripeError as error:
            if isinstance(classify(error), Denied | Rejected):
                raise refusal from None
            raise NotSent(f"Stripe refused it, and the payment could not be read: {describe(error)}") from None

    def _find_capture(self, call: Call) -> _PaymentOutcome | Absent:
        return _captured(self._intent(call), call) or not_found(call)

    def _find_cancel(self, call: Call) -> _PaymentOutcome | Absent:
        intent = self._intent(call)
        if call.handle and intent.status == "processing":
            return Pending(intent.id)
        return _canceled(intent, call) or not_found(call)

    def _still_held(self, call: Call) -> Payment | None:
        if not isinstance(call.args["payment"], str):
            return None  # a ref, which is filled in at release
        try:
            intent = self._intent(call)
        except stripe.StripeError as error:
            raise classify(error) or error from None
        if intent.status == "succeeded":
            raise _already_captured(intent)
        if intent.status != "requires_capture":
            raise raw(Rejected(f"{intent.id} holds no money: its status is {intent.status}"))
        return _payment(intent)

    def _refund(self, call: Call, payment: _PaymentId, amount: _Amount | None = None) -> _RefundOutcome:
        """Give back a captured payment: `amount` of it, or else all that is left."""
        request = {"payment_intent": payment, "metadata": {TAG: call.key}, **({"amount": amount} if amount else {})}
        return _refunded(self._api(call).refunds.create(request, request_options(call)), amount)

    def _find_refund(self, call: Call) -> _RefundOutcome | Absent:
        refunds, query = self._api(call).refunds, {"payment_intent": call.args["payment"], "limit": 100}
        while True:
            page = refunds.list(query, _READ)
            for refund in page.data:
                if _is_ours(refund, call) or refund.id == call.handle:
                    return _refunded(refund, call.args.get("amount"))
            if not page.has_more:
                return not_found(call)
            query["starting_after"] = page.data[-1].id


def _is_async_only(client: Any) -> bool:
    http = getattr(getattr(client, "_requestor", None), "_client", None)
    return isinstance(http, stripe.AIOHTTPClient) or (isinstance(http, stripe.HTTPXClient) and http._client is None)


def _earliest_now(response: Any) -> float:
    """The time on Stripe's clock, by which it dates what it makes, or a time before that."""
    date = _headers(response).get("Date")
    return parsedate_to_datetime(date).timestamp() if date else time.time() - _WRONG_ZONE


def _is_ours(it: Any, call: Call) -> bool:
    return getattr(it.metadata, TAG, None) == call.key


def _payment(intent: Any, amount: int | None = None) -> Payment:
    return Payment(intent.id, intent.amount if amount is None else amount, intent.currency)


def _received(intent: Any) -> int:
    """`amount` is what was asked for, and stays so when less is captured."""
    return int(getattr(intent, "amount_received", intent.amount if intent.status == "succeeded" else 0))


def _measured(moved: _Moved, asked: int) -> _Moved | Partial[_Moved]:
    if moved.amount > asked:
        raise Unknown(f"{moved.id} is for {moved.amount}, where {asked} was asked. Put it right, and give a verdict")
    return moved if moved.amount == asked else Partial(moved)


def _never_tried(intent: Any) -> bool:
    """A request that broke half way can leave a PaymentIntent that no card has been asked about."""
    waiting = intent.status in ("requires_confirmation", "requires_payment_method")
    return waiting and not getattr(intent, "last_payment_error", None)


def _holds_nothing(intent: Any) -> Rejected:
    why = getattr(getattr(intent, "last_payment_error", None), "message", None) or f"it is {intent.status}"
    return raw(Rejected(f"{intent.id} holds no money: {why}"))


def _already_captured(intent: Any) -> Rejected:
    taken = f"{_received(intent)} of {intent.amount} has been captured from {intent.id}"
    return raw(Rejected(f"{taken}, and no more is held. Only a refund gives that back"))


def _authorized(intent: Any, asked: int) -> _PaymentOutcome:
    secured = _received(intent)
    if intent.status == "requires_capture":
        secured += getattr(intent, "amount_capturable", intent.amount - secured)
    if secured or intent.status in ("requires_capture", "succeeded"):
        return _measured(_payment(intent, secured), asked)
    action = getattr(getattr(intent, "next_action", None), "type", None)
    # The customer can take some actions without us, as in their bank's app.
    if intent.status == "processing" or (intent.status == "requires_action" and action not in _IN_THE_BROWSER):
        return Pending(intent.id)
    if intent.status in ("requires_payment_method", "requires_action", "canceled"):
        raise _holds_nothing(intent)
    raise Unknown(f"{intent.id} is {intent.status}")


def _captured(intent: Any, call: Call) -> _PaymentOutcome | None:
    """None if it can still be captured. A confirm is measured against its hold."""
    if intent.status == "succeeded" or (intent.status == "canceled" and _received(intent)):
        asked = intent.amount if "payment" in call.args else call.result.amount
        return _measured(_payment(intent, _received(intent)), asked)
    if intent.status == "canceled":
        raise raw(Rejected(f"{intent.id} has been canceled"))
    if intent.status == "requires_payment_method" and not _never_tried(intent):
        raise _holds_nothing(intent)
    return Pending(intent.id) if intent.status == "processing" else None


def _canceled(intent: Any, call: Call) -> _PaymentOutcome | None:
    """None if it has been neither canceled nor captured."""
    taken = _received(intent)
    if intent.status == "succeeded":
        raise _already_captured(intent)
    return _measured(_payment(intent, intent.amount - taken), intent.amount) if intent.status == "canceled" else None


def _refunded(refund: Any, asked: int | None) -> _RefundOutcome:
    if refund.status in ("failed", "canceled"):
        why = getattr(refund, "failure_reason", None)
        raise raw(Rejected(f"the refund {refund.id} is {refund.status}{f' ({why})' if why else ''}"))
    if refund.status != "succeeded":
        return Pending(refund.id)
    return _measured(Refund(refund.id, refund.amount, refund.currency), asked or refund.amount)
