"""Card payments through Stripe's SDK: authorize, capture, cancel and refund."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from pydantic import Field

from .call import Call
from .clients import Source, client_for, extra
from .declare import ActionOptions, Effect, SyncEffect, effect
from .durations import Duration
from .http_status import never_connected
from .outcomes import Absent, Denied, Failure, NotSent, Pending, Rejected, Unknown, describe, raw

with extra("stripe", "the Stripe SDK"):
    import stripe

__all__ = ["Payment", "Payments", "Refund", "classify", "request_options"]

TAG = "saga_key"
_DAY = 24 * 3600
_READ = {"max_network_retries": 0}
_CLOCKS_DIFFER = 15 * 60  # at most, between this machine and Stripe
# The names that requests, urllib3, httpx and aiohttp give to a connection that was never made.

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


def request_options(call: Call) -> stripe.RequestOptions:
    """For any write: our key, and no retries by the SDK, whose last error would say nothing of its first try."""
    return {"idempotency_key": call.key, "max_network_retries": 0}


def classify(reply: object) -> Failure | None:
    """For an effect that makes one request with `request_options`. A 500 stays unknown, as Stripe replays it."""
    if isinstance(reply, stripe.APIConnectionError):
        return NotSent("Stripe could not be reached") if never_connected(reply) else None
    if not isinstance(reply, stripe.StripeError) or isinstance(reply, stripe.IdempotencyError):
        return None
    status, headers = reply.http_status or 0, {name.lower(): v for name, v in (reply.headers or {}).items()}
    if status == 409 or not 400 <= status < 500:
        return None
    reason = f"Stripe answered {status}" if status == 401 else f"Stripe answered {status}: {describe(str(reply))}"
    if status == 402 or headers.get("idempotent-replayed") == "true":
        return raw(Rejected(reason))
    # These can come before the key is looked at, so they say nothing of an earlier attempt.
    return NotSent(reason) if isinstance(reply, stripe.RateLimitError) else Denied(reason)


class Payments:
    """The effects `authorize`, `capture`, `cancel` and `refund`, all of which are in `effects`.

    `authorize` is a hold: a commit captures it, unless `capture_at_commit` is off, and an abort cancels it.
    `parameters` are added to each new PaymentIntent, and `options` apply to every call.
    """

    def __init__(
        self,
        client: Source[stripe.StripeClient],
        *,
        prefix: str = "",
        capture_at_commit: bool = True,
        expires_in: Duration = 4 * _DAY,
        settles_within: Duration = 3600,
        parameters: Mapping[str, Any] | None = None,
        approval: bool | Callable[[Call], Any] = False,
        **options: Unpack[ActionOptions],
    ) -> None:
        if not (callable(client) or isinstance(client, stripe.StripeClient)):
            raise TypeError("client must be a stripe.StripeClient, or a function from a call to one")
        stripe.enable_telemetry = False  # the SDK has only this one switch, for the whole process
        self._client, self._parameters = client, dict(parameters or {})
        terms: Any = {"idempotent": _DAY, "classify": classify, **options}

        def declare(fn: Any, name: str, probe: Any, writes: str = "stripe:{payment}") -> Any:
            declared = effect(fn, name=prefix + name, writes=writes, approval=approval, **terms)
            declared.probe(settles_within=settles_within)(probe)
            return declared

        self.authorize: SyncEffect[..., Payment] = declare(
            self._authorize, "authorize_payment", self._find_payment, "stripe:{result.id}"
        )
        self.authorize.snapshot(_now)
        self.authorize.compensate(**terms)(self._release).probe(settles_within=settles_within)(self._find_cancel)
        if capture_at_commit:
            confirm = self.authorize.confirm(expires_in=expires_in, **terms)(self._collect)
            confirm.probe(settles_within=settles_within)(self._find_capture)
        self.capture: SyncEffect[[str], Payment] = declare(self._capture, "capture_payment", self._find_capture)
        self.cancel: SyncEffect[[str], Payment] = declare(self._cancel, "cancel_payment", self._find_cancel)
        self.capture.preview(self._still_held)
        self.cancel.preview(self._still_held)
        self.refund: SyncEffect[..., Refund] = declare(self._refund, "refund_payment", self._find_refund)
        self.effects: list[Effect[..., Any]] = [self.authorize, self.capture, self.cancel, self.refund]

    def _api(self, call: Call) -> Any:
        return client_for(call, self._client).v1

    def _intent(self, call: Call) -> Any:
        """The PaymentIntent that a call is about, as it is now."""
        id = call.args.get("payment") or call.result.id
        return self._api(call).payment_intents.retrieve(id, options=_READ)

    def _authorize(
        self, call: Call, amount: _Amount, currency: _Currency, payment_method: _Id, customer: _Id | None = None
    ) -> Payment | Pending:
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
        return _authorized(self._api(call).payment_intents.create(request, request_options(call)))

    def _find_payment(self, call: Call) -> Payment | Pending | Absent:
        """Stripe's search can lag, so this reads its list, newest first, back to the first attempt."""
        intents = self._api(call).payment_intents
        if call.handle:
            return _authorized(intents.retrieve(call.handle, options=_READ))
        query: dict[str, Any] = {"limit": 100}
        while True:
            page = intents.list(query, _READ)
            for intent in page.data:
                if _is_ours(intent, call) and not _never_tried(intent):
                    return _authorized(intent)
            if not page.has_more or page.data[-1].created < call.before - _CLOCKS_DIFFER:
                return Absent()
            query["starting_after"] = page.data[-1].id

    def _capture(self, call: Call, payment: _PaymentId) -> Payment | Pending:
        """Take the money that an earlier authorization holds."""
        return self._move(call, "capture", payment, "succeeded")

    def _cancel(self, call: Call, payment: _PaymentId) -> Payment | Pending:
        """Release the money that an earlier authorization holds."""
        return self._move(call, "cancel", payment, "canceled")

    def _collect(self, call: Call, result: Payment) -> Payment | Pending:
        return self._capture(call, result.id)

    def _release(self, call: Call, result: Payment) -> Payment | Pending:
        return self._cancel(call, result.id)

    def _move(self, call: Call, verb: str, id: str, goal: str) -> Payment | Pending:
        try:
            intent = getattr(self._api(call).payment_intents, verb)(id, options=request_options(call))
        except stripe.InvalidRequestError:
            # It may be there already: a hold cancels itself when it expires.
            if (intent := self._intent(call)).status != goal:
                raise
        if isinstance(outcome := _reached(intent, goal), Absent):
            raise Unknown(f"Stripe took the request, and {id} is still {intent.status}")
        return outcome

    def _find_capture(self, call: Call) -> Payment | Pending | Absent:
        return _reached(self._intent(call), "succeeded")

    def _find_cancel(self, call: Call) -> Payment | Pending | Absent:
        return _reached(self._intent(call), "canceled")

    def _still_held(self, call: Call) -> Payment | None:
        if not isinstance(call.args["payment"], str):
            return None  # a ref, which is filled in at release
        try:
            intent = self._intent(call)
        except stripe.StripeError as error:
            raise classify(error) or error from None
        if intent.status != "requires_capture":
            raise raw(Rejected(f"{intent.id} holds no money: its status is {intent.status}"))
        return _payment(intent)

    def _refund(self, call: Call, payment: _PaymentId, amount: _Amount | None = None) -> Refund | Pending:
        """Give back a captured payment: `amount` of it, or else all that is left."""
        request = {"payment_intent": payment, "metadata": {TAG: call.key}, **({"amount": amount} if amount else {})}
        return _refunded(self._api(call).refunds.create(request, request_options(call)))

    def _find_refund(self, call: Call) -> Refund | Pending | Absent:
        refunds, query = self._api(call).refunds, {"payment_intent": call.args["payment"], "limit": 100}
        while True:
            page = refunds.list(query, _READ)
            for refund in page.data:
                if _is_ours(refund, call):
                    return _refunded(refund)
            if not page.has_more:
                return Absent()
            query["starting_after"] = page.data[-1].id


def _now(call: Call) -> float:
    return time.time()


def _is_ours(it: Any, call: Call) -> bool:
    return getattr(it.metadata, TAG, None) == call.key


def _payment(intent: Any) -> Payment:
    return Payment(intent.id, intent.amount, intent.currency)


def _never_tried(intent: Any) -> bool:
    """A request that broke half way can leave a PaymentIntent that no card has been asked about."""
    waiting = intent.status in ("requires_confirmation", "requires_payment_method")
    return waiting and not getattr(intent, "last_payment_error", None)


def _authorized(intent: Any) -> Payment | Pending:
    if intent.status in ("requires_capture", "succeeded"):
        return _payment(intent)
    if intent.status == "processing":
        return Pending(intent.id)
    # One that requires action stays so, since nobody is given its client secret.
    if intent.status in ("requires_payment_method", "requires_action", "canceled"):
        why = getattr(getattr(intent, "last_payment_error", None), "message", None) or f"it is {intent.status}"
        raise raw(Rejected(f"{intent.id} holds no money: {why}"))
    raise Unknown(f"{intent.id} is {intent.status}")


def _reached(intent: Any, goal: str) -> Payment | Pending | Absent:
    if intent.status == goal:
        return _payment(intent)
    if intent.status in ("succeeded", "canceled"):
        raise raw(Rejected(f"{intent.id} has been {'captured' if intent.status == 'succeeded' else 'canceled'}"))
    return Pending(intent.id) if intent.status == "processing" else Absent()


def _refunded(refund: Any) -> Refund | Pending:
    if refund.status in ("failed", "canceled"):
        raise raw(Rejected(f"the refund {refund.id} is {refund.status}"))
    return Refund(refund.id, refund.amount, refund.currency) if refund.status == "succeeded" else Pending(refund.id)
