"""Our own stand-ins for services that honour keys, built on `once`. They follow the vendors' docs."""

import json
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, urlsplit

from sqlalchemy import create_engine

from saga.stores import once
from tests.ready_made.services import Reply, Server


def as_json(status, body, headers=()):
    return Reply(status, json.dumps(body).encode(), {"Content-Type": "application/json", **dict(headers)})


class Keyed(Server):
    def __init__(self, folder):
        super().__init__(self.answer)
        self._engine = create_engine(f"sqlite:///{folder / 'tokens.db'}")
        with self._engine.begin() as db:
            once.create_table(db)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._engine.dispose()

    def once(self, token, request, mutate):
        """The first reply under this token, and whether this is a replay of it."""
        ran = []
        with self._engine.begin() as db:
            return once.run(db, token, str(request), lambda db: (ran.append(True), mutate())[1]), not ran

    def forget_keys(self):
        time.sleep(0.01)
        with self._engine.begin() as db:
            assert once.expire(db, 0.001)


class Shop(Keyed):
    """Takes the quoted `Idempotency-Key` of the IETF draft, and no other."""

    def __init__(self, folder):
        super().__init__(folder)
        self.orders = {}

    def answer(self, request):
        key = request.headers.get("Idempotency-Key", "")
        if not (key.startswith('"') and key.endswith('"')):
            return as_json(400, {"title": "Idempotency-Key is missing"})
        try:
            return as_json(*self.once(key, request, lambda: self._change(request))[0])
        except once.Mismatch:
            return as_json(422, {"title": "Idempotency-Key is already used"})

    def _change(self, request):
        if request.method == "DELETE":
            return 200, self.orders.pop(request.path.rpartition("/")[2])
        id = f"o{len(self.requests)}"
        self.orders[id] = {"id": id, **json.loads(request.body)}
        return 201, self.orders[id]


class KeyedStripe(Keyed):
    """It stores the first reply, even a 500. `crash` makes the next write give one "before" or "after" its work."""

    def __init__(self, folder):
        super().__init__(folder)
        self.intents, self.refunds, self.crash, self.refund_status = [], [], None, "succeeded"
        self.now = time.time
        self._unfinished = None

    def answer(self, request):
        url = urlsplit(request.path)
        parts, fields = url.path.split("/")[2:], dict(parse_qsl(url.query or request.body.decode()))
        if request.method == "GET":
            found = self._intent(parts[1]) if parts[1:] else self._page(parts[0], fields)
            return as_json(200, found, {"Date": formatdate(self.now(), usegmt=True)})
        reply, replayed = self.once(request.headers["Idempotency-Key"], request, lambda: self._write(parts, fields))
        headers = {"Idempotent-Replayed": "true"} if replayed else {}
        return as_json(*reply, headers | ({"Stripe-Should-Retry": "false"} if reply[0] == 500 else {}))

    def roll_forward(self):
        """Complete the last write that crashed before its work."""
        self._work(*self._unfinished)

    def capture(self, amount, *, final=True):
        """Somebody else captures some of the newest hold."""
        intent = self.intents[-1]
        left = 0 if final else intent["amount"] - amount
        intent.update(
            status="requires_capture" if left else "succeeded", amount_received=amount, amount_capturable=left
        )

    def _intent(self, id):
        return next(it for it in self.intents if it["id"] == id)

    def _page(self, kind, fields):
        rows = (self.intents if kind == "payment_intents" else self.refunds)[::-1]
        if after := fields.get("starting_after"):
            rows = rows[[it["id"] for it in rows].index(after) + 1 :]
        limit = int(fields["limit"])
        return {"object": "list", "data": rows[:limit], "has_more": len(rows) > limit}

    def _write(self, parts, fields):
        crash, self.crash = self.crash, None
        self._unfinished = (parts, fields) if crash == "before" else self._unfinished
        reply = None if crash == "before" else self._work(parts, fields)
        return (500, {"error": {"type": "api_error", "message": "Something went wrong"}}) if crash else reply

    def add_intent(self, created, key=None, amount=1):
        self.intents.append(
            {"object": "payment_intent", "id": f"pi_{len(self.intents)}", "status": "requires_capture"}
            | {
                "amount": amount,
                "amount_capturable": amount,
                "amount_received": 0,
                "currency": "usd",
                "created": int(created),
                "metadata": {"saga_key": key} if key else {},
            }
        )
        return self.intents[-1]

    def _work(self, parts, fields):
        key = fields.get("metadata[saga_key]")
        if parts == ["payment_intents"]:
            return 200, self.add_intent(self.now(), key, int(fields["amount"]))
        if parts == ["refunds"]:
            self.refunds.append(
                {"object": "refund", "id": f"re_{len(self.refunds)}", "status": self.refund_status}
                | {"amount": int(fields["amount"]), "currency": "usd", "metadata": {"saga_key": key}}
            )
            return 200, self.refunds[-1]
        intent = self._intent(parts[1])
        if intent["status"] != "requires_capture":
            return 400, {"error": {"type": "invalid_request_error", "message": f"It is {intent['status']}"}}
        intent["status"] = {"capture": "succeeded", "cancel": "canceled"}[parts[2]]
        intent["amount_received"] += intent["amount_capturable"] * (parts[2] == "capture")
        intent["amount_capturable"] = 0
        return 200, intent


def ec2_error(status, code):
    return Reply(
        status,
        f"<Response><Errors><Error><Code>{code}</Code><Message>No</Message></Error></Errors></Response>".encode(),
    )


class KeyedEc2(Keyed):
    """Honours `ClientToken`. While `lagging`, it knows of no instance. Nor does it know one that is `forgotten`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.instances, self.lagging, self.first_state = {}, False, "running"
        self.reason, self.forgotten, self.untagged = "", False, False

    def answer(self, request):
        fields = dict(parse_qsl(request.body.decode()))
        known = () if self.lagging or self.forgotten else self.instances
        if fields["Action"] == "RunInstances":
            id, replayed = self.once(fields["ClientToken"], request, self._launch)
            if replayed and self.instances[id] == "terminated":
                return ec2_error(400, "IdempotentInstanceTerminated")
            xml = self._items([id])
        elif (id := fields.get("InstanceId.1")) and id not in known:
            return ec2_error(400, "InvalidInstanceID.NotFound")
        elif fields["Action"] == "DescribeInstances":
            found = [id] if id else () if self.untagged else known
            xml = f"<reservationSet><item>{self._items(found)}</item></reservationSet>"
        else:
            self.instances[id] = "terminated"
            xml = "<instancesSet><item><currentState><name>shutting-down</name></currentState></item></instancesSet>"
        return Reply(200, f"<Response>{xml}</Response>".encode())

    def _launch(self):
        id = f"i-{len(self.instances):08x}"
        self.instances[id] = self.first_state
        return id

    def _items(self, ids):
        reason = f"<stateReason><code>{self.reason}</code><message>{self.reason}: so</message></stateReason>"
        item = "<item><instanceId>{}</instanceId><instanceState><name>{}</name></instanceState>{}</item>"
        items = (item.format(id, self.instances[id], reason if self.reason else "") for id in ids)
        return f"<instancesSet>{''.join(items)}</instancesSet>"
