"""Our own stand-ins for services that honour keys, built on `once`. They follow the vendors' docs."""

import json
import time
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

    def answer(self, request):
        url = urlsplit(request.path)
        parts, fields = url.path.split("/")[2:], dict(parse_qsl(url.query or request.body.decode()))
        if request.method == "GET":
            return as_json(200, self._intent(parts[1]) if parts[1:] else self._page(parts[0], fields))
        reply, replayed = self.once(request.headers["Idempotency-Key"], request, lambda: self._write(parts, fields))
        return as_json(*reply, {"Idempotent-Replayed": "true"} if replayed else {})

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
        reply = None if crash == "before" else self._work(parts, fields)
        return (500, {"error": {"type": "api_error", "message": "Something went wrong"}}) if crash else reply

    def add_intent(self, created, key=None, amount=1):
        self.intents.append(
            {"object": "payment_intent", "id": f"pi_{len(self.intents)}", "status": "requires_capture"}
            | {
                "amount": amount,
                "currency": "usd",
                "created": int(created),
                "metadata": {"saga_key": key} if key else {},
            }
        )
        return self.intents[-1]

    def _work(self, parts, fields):
        key = fields.get("metadata[saga_key]")
        if parts == ["payment_intents"]:
            return 200, self.add_intent(time.time(), key, int(fields["amount"]))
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
        return 200, intent


def ec2_error(status, code):
    return Reply(
        status,
        f"<Response><Errors><Error><Code>{code}</Code><Message>No</Message></Error></Errors></Response>".encode(),
    )


class KeyedEc2(Keyed):
    """Honours `ClientToken`. While `lagging`, its reads show no instance."""

    def __init__(self, folder):
        super().__init__(folder)
        self.instances, self.lagging, self.first_state = {}, False, "running"

    def answer(self, request):
        fields = dict(parse_qsl(request.body.decode()))
        if fields["Action"] == "RunInstances":
            xml = self._items([self.once(fields["ClientToken"], request, self._launch)[0]])
        elif fields["Action"] == "DescribeInstances":
            xml = f"<reservationSet><item>{self._items(() if self.lagging else self.instances)}</item></reservationSet>"
        else:
            self.instances[fields["InstanceId.1"]] = "terminated"
            xml = "<instancesSet><item><currentState><name>shutting-down</name></currentState></item></instancesSet>"
        return Reply(200, f"<Response>{xml}</Response>".encode())

    def _launch(self):
        id = f"i-{len(self.instances):08x}"
        self.instances[id] = self.first_state
        return id

    def _items(self, ids):
        item = "<item><instanceId>{}</instanceId><instanceState><name>{}</name></instanceState></item>"
        return f"<instancesSet>{''.join(item.format(id, self.instances[id]) for id in ids)}</instancesSet>"
