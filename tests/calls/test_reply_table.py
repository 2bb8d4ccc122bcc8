"""The table of replies, one shape at a time: what it must stop, and what it must let through."""

import subprocess
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from types import SimpleNamespace

import httpx
import pytest
from pydantic import BaseModel

from saga import Call, effect
from saga._internal import contract_of
from saga.effects import replies


class Status(Enum):
    FAILED = auto()
    PENDING = auto()


class Reply(BaseModel):
    ok: bool
    detail: str = ""


@dataclass(slots=True)
class Order:
    id: str
    address: str
    status: object


@dataclass
class BookingError:
    why: str


ORDER = {"order_id": "W1", "address": {"city": "York"}, "items": ["lamp"]}
MONEY = {"amount_money": {"amount": 900, "currency": "USD"}, "location_id": "L1"}

FAILED = [
    *(
        "Error: no seats", "  error: no seats", "ERROR", "error", "Error - no seats", "[ERROR] no seats",
        "**Error**: no", "Error 404: no order", "Error executing tool pay: boom",
        "Error while paying", "❌ No seats", "Error booking flight: sold out",
        "An error occurred while running the tool. Please try again.",
        "Failed to send", "failed", "FAILED: quota", "Failure: declined", "fatal: not a repository", "partial",
        "ValueError: bad date", "requests.exceptions.HTTPError: 500", "Traceback (most recent call last):\n  File",
        "Could not find the order", "Unable to charge the card", "Cannot cancel a shipped order", "Invalid order id",
        "Insufficient funds", "Permission denied", "Not found", "Order W1 not found", "Payment failed",
        "Payment failed: card expired", "Card declined.", "Request timed out", "HTTP 503", "500 Internal Server Error",
        "Sorry, that did not work", "API error: quota", '{"error": "declined"}', b"Error: no seats",
        "Unexpected error: boom", "Message not sent", "Booking was unsuccessful", "Rate limit exceeded",
        "No seats available", "{'error': 'no seats'}",
    ),
    False,
    {"error": "card declined"},
    {"error": {"code": 5, "message": "no"}},
    {"errors": [{"message": "no"}], "data": None},
    {"ok": False, "error": "channel_not_found"},
    {"success": False},
    {"status": False, "message": "no"},
    {"status": "failed"},
    {"state": "CREATE_FAILED"},
    {"status": "Error: no seats"},
    {"statusCode": 500, "body": ""},
    {"code": 404, "message": "gone"},
    {"errcode": 40001, "errmsg": "bad token"},
    {"exit_code": 2, "stdout": ""},
    {"result": "Error: no seats"},
    {"message": "Failed to send"},
    {"jsonrpc": "2.0", "id": 1, "result": {"ok": False}},
    {"isError": True, "content": []},
    {"content": [{"type": "text", "text": "Error: no seats"}]},
    {"id": "5O1", "status": "DECLINED", "amount": {"value": "9.00"}, "seller_protection": {}},
    {"pspReference": "P1", "resultCode": "Refused"},
    {"payment": {"id": "p1", "status": "FAILED", **MONEY}},
    {"refund": {"id": "r1", "status": "REJECTED", **MONEY}},
    {"data": {"refundCreate": {"refund": None, "userErrors": [{"message": "no"}]}}, "extensions": {"cost": 1}},
    {"sid": "SM1", "status": "undelivered", "to": "+1555", "body": "hi"},
    {"Successful": [{"Id": "1"}], "Failed": [{"Id": "2"}], "ResponseMetadata": {"HTTPStatusCode": 200}},
    [{"to": "a", "status": "sent"}, {"to": "b", "status": "failed"}],
    {"id": "pi_1", "object": "payment_intent", "status": "canceled", "customer": "c1"},
    {"id": "O", "status": "COMPLETED", "purchase_units": [{"payments": {"captures": [{"status": "DECLINED"}]}}]},
    {"batch_header": {"payout_batch_id": "1", "batch_status": "DENIED"}},
    {"id": "1", "name": "vm", "properties": {"provisioningState": "Failed"}},
    {"message": "Bad credentials", "documentation_url": "x", "status": "401"},
    {"errorMessages": ["Issue does not exist"], "errors": {}},
    {"multicast_id": 1, "success": 0, "failure": 1},
    (None, "Error: no seats"),
    ({"msg": "bad"}, 400),
    (False, "no seats"),
    (None, ValueError("no seats")),
    [Future()],
    Reply(ok=False),
    Order("o1", "York", Status.FAILED),
    SimpleNamespace(success=False),
    BookingError("sold out"),
    Status.FAILED,
    httpx.Response(500),
    httpx.Response(302),
    httpx.Response(200, json={"ok": False}),
    subprocess.CompletedProcess(["pay"], 1),
    (n for n in range(3)),
]  # fmt: skip

UNFINISHED = [
    "queued", "Queued.", "pending", "ACCEPTED", "in progress", "Email queued for delivery", "202 Accepted",
    {"status": "queued"},
    {"status": "pending"},
    {"ok": True, "status": "processing", "message": "We are on it"},
    {"job_id": "j1", "state": "RUNNING", "status_url": "/jobs/j1"},
    {"data": {"id": "r1", "status": "pending"}},
    {"id": "5O1", "status": "PENDING", "status_details": {"reason": "ECHECK"}, "seller_protection": {}},
    {"pspReference": "P1", "resultCode": "Received"},
    {"merchantAccount": "M", "paymentPspReference": "P0", "pspReference": "P1", "status": "received"},
    {"payment": {"id": "p1", "status": "PENDING", **MONEY}},
    {"id": "re_1", "object": "refund", "status": "pending", "charge": "ch_1"},
    {"sid": "SM1", "status": "queued", "to": "+1555", "body": "hi", "error_code": None},
    {"sid": "SM1", "status": "accepted", "to": "+1555", "messaging_service_sid": "MG1"},
    {"id": "pi_1", "object": "payment_intent", "status": "requires_action", "customer": "c1"},
    {"name": "operations/1", "done": False},
    {"kind": "compute#operation", "name": "op-1", "status": "RUNNING"},
    {"status_code": 202},
    httpx.Response(202),
    Status.PENDING,
]  # fmt: skip

DONE = [
    *(
        "", "ok", "Done.", "ch_1", "error_123", "Transfer successful", "cancelled", "Order cancelled", "No errors",
        "Error report filed", "Errors fixed: 3", "Error handling enabled", "Error-free build", "Failover complete",
        "Exception approved", "Failed payments retried: 3", "Invalid entries removed", "10 sent, 0 failed",
        "Marked as failed", "Ticket created: Error: cannot log in", "Pending orders cancelled", "Terrorism cover added",
        "Certificate 31 added to user kim with amount 50.", "404 rows deleted", "[1] saved", "Sent. Failed: 0",
    ),
    None, True, 0, 500, 202, [], {}, ["error", "warning"], ("kim", False),
    {**ORDER, "status": "pending"},
    {**ORDER, "status": "cancelled"},
    {**ORDER, "status": "pending (item modified)"},
    {**ORDER, "status": "processing", "payments": [{"status": "failed"}], "last_payment": {"status": "failed"}},
    {"id": "o1", "status": "confirmed", "last_payment": {"status": "declined"}},
    {"order": {**ORDER, "status": "pending"}},
    {"success": True, "order": {"id": "o1", "status": "pending"}},
    {"data": {**ORDER, "status": "pending"}},
    {"status": "cancelled"},
    {"id": "b1", "error": None, "errors": [], "error_code": 0, "failed": 0},
    {"errcode": 0, "errmsg": "ok"},
    {"error": {"code": 0, "message": ""}},
    {"model": "m1", "error": 0.03},
    {"room": "Blue", "code": 404},
    {"title": "Crash", "body": "Error: it crashes", "number": 7},
    {"name": "dark mode", "status": False},
    {"id": 1, "title": "Buy milk", "done": False},
    {"ok": True, "channel": "C1", "ts": "1.2", "message": {"text": "Error: the build broke"}},
    {"data": {"refundCreate": {"refund": {"id": "r1"}, "userErrors": []}}},
    {"Successful": [{"Id": "1"}], "Failed": [], "ResponseMetadata": {"HTTPStatusCode": 200}},
    {"pspReference": "P1", "resultCode": "Authorised"},
    {"city": "York", "state": "ND"},
    {"data": {"id": 1}, "error": {"code": "ok", "message": "", "log_id": "1"}},
    {"id": 1, "type": "login.failed", "user": "kim"},
    {"id": "ch_1", "object": "charge", "status": "succeeded", "refunded": False, "paid": True, "failure_code": None},
    Reply(ok=True),
    Order("o1", "York", Status.PENDING),
    httpx.Response(201, json={**ORDER, "status": "pending"}),
    subprocess.CompletedProcess(["pay"], 0, stderr="error: only a warning"),
]  # fmt: skip


def says(reply, name="act", kind="do", before=None, **args):
    def tool(force: bool = False, **others): ...

    declared = effect(tool, name=name)
    declared.compensate(lambda call: None)
    sign = replies.sign_in(reply, Call("k", args, before=before, _serves=(contract_of(declared), kind)))
    return sign.says if sign else "done"


@pytest.mark.parametrize(("shapes", "expected"), [(FAILED, "failed"), (UNFINISHED, "unfinished"), (DONE, "done")])
def test_each_shape(shapes, expected):
    assert [(reply, found) for reply in shapes if (found := says(reply)) != expected] == []


@pytest.mark.parametrize(
    ("reply", "call", "expected"),
    [
        ("Error: cannot log in", {"title": "Error: cannot log in"}, "done"),
        ("Error: cannot log in (#7)", {"title": "Error: cannot log in"}, "done"),
        ("Created the folder failed", {"path": "failed"}, "done"),
        ("Error: disk full", {"level": "Error"}, "failed"),
        ({"id": 1, "status": "FAILED"}, {"changes": {"status": "failed"}}, "done"),
        ({"status": "queued"}, {"status": "queued"}, "done"),
        ({"id": 1, "error": "disk full"}, {"message": "disk full"}, "done"),
        ({"id": 1, "error": "no such job"}, {"message": "disk full"}, "failed"),
        (False, {"enabled": False}, "done"),
        (False, {"force": False}, "failed"),
        ({"ok": False}, {"enabled": False}, "failed"),
        (False, {"kind": "undo", "enabled": False}, "failed"),
        ("pending", {"kind": "undo", "before": {"status": "pending"}}, "done"),
        ({"status": "rejected"}, {"name": "reject_claim"}, "done"),
        ({"status": "failed"}, {"name": "reject_claim"}, "failed"),
        ("Invitation declined", {"name": "declineInvitation"}, "done"),
        ({"id": 1, "status": "rejected"}, {"decision": "reject"}, "done"),
        ({"id": 1, "status": "declined"}, {"attending": False}, "done"),
        ({"id": 1, "status": "declined"}, {"capture": False}, "failed"),
        ({"merged": False, "message": "It has conflicts"}, {"name": "merge_request"}, "failed"),
        ({"id": 1, "cancelled": False}, {"name": "book"}, "done"),
        ({"id": 1, "cancelled": False}, {"name": "book", "kind": "undo"}, "failed"),
        ({"id": 1, "deleted": False}, {"name": "delete_user", "kind": "undo"}, "done"),
        ({"object": "payment_intent", "status": "canceled"}, {"kind": "undo"}, "done"),
        ({"object": "refund", "status": "canceled"}, {"kind": "undo"}, "failed"),
        ({"object": "payment_intent", "status": "requires_payment_method"}, {"name": "create_intent"}, "done"),
        ("accepted", {"name": "accept_invite"}, "done"),
        ({"id": "i-1", "state": "running"}, {"name": "start_server"}, "done"),
        ({"job_id": "j1", "state": "running"}, {"name": "start_export"}, "unfinished"),
    ],
)
def test_what_the_call_asked_for_is_no_sign(reply, call, expected):
    assert says(reply, **call) == expected


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ({"id": "evt", "type": "charge.failed", "livemode": False}, "failed"),
        ({"id": "evt", "type": "refund.updated", "created": 1, "data": {"object": {"status": "failed"}}}, "failed"),
        ({"id": "WH", "event_type": "PAYMENT.CAPTURE.PENDING", "resource": {"status": "PENDING"}}, "unfinished"),
        ({"live": "false", "notificationItems": [{"NotificationRequestItem": {"success": "false"}}]}, "failed"),
        ({"MessageSid": "SM1", "MessageStatus": "undelivered"}, "failed"),
        ({"id": "j1", "status": "expired"}, "failed"),
        ({"status": "completed", "conclusion": "failure"}, "failed"),
        ({"id": "evt", "type": "charge.succeeded", "created": 1, "data": {"object": {"status": "succeeded"}}}, None),
    ],
)
def test_a_webhooks_event(report, expected):
    sign = replies.sign_in(report, Call("k"), is_report=True)
    assert (sign and sign.says) == expected


def test_a_reply_that_holds_itself_is_read_to_an_end():
    reply = {"status": "ok"}
    reply["data"] = reply
    assert says(reply) == "done" and not replies.is_empty(reply)


def test_an_empty_look_up():
    empty = [None, False, 0, "", [], {}, (), b"", "[]", "null", "Not found", "No results.", "No matching orders found"]
    empty += [{"data": [], "has_more": False, "object": "list"}, {"total": 0}, {"order": None}, {"found": False}]
    empty += [httpx.Response(200, json=[]), {"data": {"orders": {"edges": []}}}]
    empty += [{"ResponseMetadata": {"HTTPStatusCode": 200}}, {"startAt": 0, "maxResults": 50, "total": 0, "issues": []}]
    empty += [{"kind": "calendar#events", "summary": "work", "items": []}, {"status": "unknown"}]
    found = [
        {"id": 1, "items": []},
        True,
        1,
        "T-1",
        [{}],
        {"id": 1},
        {"id": 0, "name": "kim"},
        {"data": [1]},
        {"status": "sent"},
        {"total": 1},
    ]
    assert [it for it in empty if not replies.is_empty(it)] == []
    assert [it for it in found if replies.is_empty(it)] == []
