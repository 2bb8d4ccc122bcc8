"""Our stand-in for a payment provider, with a ledger of its own in memory. It moves no money and authenticates nobody.

The card `declined` is refused. The card `slow` stays pending until `POST /charges/ID/succeeded` or `/declined`, which
calls the webhook. Any other card is charged at once.
"""

import hmac
import json
import os
from typing import Annotated, Any, Literal

import httpx
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel


class NewCharge(BaseModel):
    order: str
    card: str
    cents: int
    reference: str


def create_app(webhook_url: str = "", secret: str = "") -> FastAPI:
    webhook_url, secret = webhook_url or os.environ["WEBHOOK_URL"], secret or os.environ["WEBHOOK_SECRET"]
    app = FastAPI()
    webhooks = httpx.AsyncClient(timeout=20, limits=httpx.Limits(max_keepalive_connections=0))
    charges: dict[str, dict[str, Any]] = {}
    replies: dict[str, tuple[dict[str, Any], int]] = {}  # by idempotency key

    def find(id: str) -> dict[str, Any]:
        if id not in charges:
            raise HTTPException(404, "there is no such charge")
        return charges[id]

    @app.post("/charges")
    async def charge(new: NewCharge, idempotency_key: Annotated[str, Header()]) -> JSONResponse:
        if idempotency_key in replies:
            return JSONResponse(*replies[idempotency_key], headers={"Idempotent-Replayed": "true"})
        status, code = {"declined": ("declined", 402), "slow": ("pending", 202)}.get(new.card, ("succeeded", 201))
        id = f"ch_{len(charges) + 1}"
        charges[id] = {"id": id, "status": status, "refunds": 0, **new.model_dump()}
        replies[idempotency_key] = {"id": id, "status": status}, code
        return JSONResponse(*replies[idempotency_key])

    @app.post("/charges/{id}/refunds")
    async def refund(id: str, idempotency_key: Annotated[str, Header()]) -> JSONResponse:
        if idempotency_key in replies:
            return JSONResponse(*replies[idempotency_key], headers={"Idempotent-Replayed": "true"})
        find(id)["refunds"] += 1  # a second refund is not refused, so that the ledger would show it
        replies[idempotency_key] = {"charge": id, "status": "succeeded"}, 201
        return JSONResponse(*replies[idempotency_key])

    @app.post("/charges/{id}/{status}")
    async def settle(id: str, status: Literal["succeeded", "declined"]) -> dict[str, int]:
        """The bank's answer. Only the first counts, and a repeat calls the webhook again."""
        charge = find(id)
        if charge["status"] == "pending":
            charge["status"] = status
        body = json.dumps({name: charge[name] for name in ("id", "reference", "status")}).encode()
        signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
        headers = {"Content-Type": "application/json", "Signature": signature}
        try:
            return {"webhook": (await webhooks.post(webhook_url, content=body, headers=headers)).status_code}
        except httpx.TransportError:
            raise HTTPException(502, "the webhook did not answer") from None

    @app.get("/ledger")
    async def ledger() -> list[dict[str, Any]]:
        return list(charges.values())

    return app
