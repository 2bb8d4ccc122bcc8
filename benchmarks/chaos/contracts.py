"""The effects of `plans.KINDS`, as an application would declare them over the stand-in service and its table."""

from __future__ import annotations

import asyncio
import random
import time
from typing import Any

from benchmarks.service import Client, Unavailable
from saga import Absent, Call, Effect, NotSent, Pending, Rejected, Retry, effect

from .plans import DECLINED, Settings
from .table import INSERT

_TRAVEL = 0.02  # the most that a request, or its reply, spends on the way: faults need time to fall there
_RETRY = Retry(max_backoff=2)


def declare(settings: Settings, service: Client) -> dict[str, Effect[..., Any]]:
    def send(call: Call, leg: str, *, keyed: bool = False, tagged: bool = False) -> Any:
        time.sleep(random.uniform(0, _TRAVEL))
        key, tag = call.key if keyed else None, call.key if tagged else None
        try:
            answer = service.write(f"{call.args['subject']}/{leg}", leg, {}, key=key, tag=tag)
        except Unavailable as error:
            raise NotSent(str(error)) from error
        time.sleep(random.uniform(0, _TRAVEL))
        if answer.reply == DECLINED:
            raise Rejected("the service declined it")
        return Pending() if answer.status == "queued" else answer.reply

    def find(call: Call) -> str | Pending | Absent:
        answer = service.find(call.key)
        return {"done": answer.reply, "queued": Pending(), "absent": Absent()}[answer.status]

    def undo(call: Call, result: str) -> str:
        return send(call, "undo", keyed=True)

    @effect(idempotent=True, writes="{subject}", retry=_RETRY)
    def charge(call: Call, subject: str) -> str:
        return send(call, "do", keyed="key" not in settings.lies)

    @effect(writes="{subject}", retry=_RETRY)
    def ship(call: Call, subject: str) -> str | Pending:
        return send(call, "do", tagged=True)

    @ship.compensate(retry=_RETRY)
    def recall(call: Call, result: str) -> str | Pending:
        return "ok" if "undo" in settings.lies else send(call, "undo", tagged=True)

    @effect(idempotent=3600, retry=_RETRY)
    async def hold(call: Call, subject: str) -> str:
        return await asyncio.to_thread(send, call, "do", keyed=True)

    @hold.confirm(expires_in=3600, idempotent=True, retry=_RETRY)
    async def book(call: Call, result: str) -> str:
        return await asyncio.to_thread(send, call, "confirm", keyed=True)

    @effect(idempotent=True, key="{subject}", writes="{subject}", retry=_RETRY)
    def coupon(call: Call, subject: str) -> str:
        return send(call, "do", keyed=True)

    @effect(open_world=True, writes="{subject}", retry=_RETRY)
    def email(call: Call, subject: str) -> str | Pending:
        return send(call, "do", tagged=True)

    @effect(open_world=True, idempotent=True, writes="{subject}", retry=_RETRY)
    async def notify(call: Call, subject: str) -> str:
        return await asyncio.to_thread(send, call, "do", keyed=True)

    @effect(open_world=True)
    def fax(call: Call, subject: str) -> str:
        return send(call, "do")

    def insert(call: Call, leg: str) -> None:
        call.connection.exec_driver_sql(INSERT, (call.args["subject"], leg))
        time.sleep(random.uniform(0, _TRAVEL))

    @effect(transactional=True, retry=_RETRY)
    def debit(call: Call, subject: str) -> None:
        insert(call, "do")

    @debit.compensate(retry=_RETRY)
    def reverse(call: Call, result: None) -> None:
        insert(call, "undo")

    @effect(transactional=True, retry=_RETRY)
    async def credit(call: Call, subject: str) -> None:
        await call.connection.exec_driver_sql(INSERT, (subject, "do"))
        await asyncio.sleep(random.uniform(0, _TRAVEL))

    for keyed in (charge, hold, coupon):
        keyed.compensate(idempotent=True, retry=_RETRY)(undo)
    for probed in (ship, recall, email):
        probed.probe(settles_within=settings.settles_within, every=0.5)(find)
    return {e.name: e for e in (charge, ship, hold, coupon, email, notify, fax, debit, credit)}
