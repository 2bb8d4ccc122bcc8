"""The HTTP API: orders, the provider's webhook, and a manager's approvals."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, Literal
from uuid import UUID

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fulfilment import Charge, coordinator, fulfil
from models import DATABASE_URL, Order, Product
from pydantic import BaseModel, Field
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from saga import Conflict, InvalidCall, NotFound, Rejected, Unsettled

WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"].encode()
MANAGER_TOKEN = os.environ["MANAGER_TOKEN"].encode()
if not (WEBHOOK_SECRET and MANAGER_TOKEN):
    raise RuntimeError("WEBHOOK_SECRET and MANAGER_TOKEN must not be empty")

ANSWERS = {"committed": (200, "confirmed"), "aborted": (409, "cancelled")}

engine = create_async_engine(DATABASE_URL, pool_pre_ping=True)
Session = async_sessionmaker(engine, expire_on_commit=False)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


class NewOrder(BaseModel):
    sku: str = Field(pattern=r"^[\w-]{1,40}$")
    quantity: int = Field(ge=1, le=100)
    card: str = Field(pattern=r"^[\w-]{1,100}$")


@app.post("/orders")
async def place_order(new: NewOrder, idempotency_key: Annotated[UUID, Header()], response: Response) -> dict[str, Any]:
    """200 if it is confirmed, 409 if it is cancelled, and 202 until then. Repeat it with the same key."""
    order_id, saga_id = idempotency_key, f"order-{idempotency_key}"

    # The transaction ends here, and not in a `yield` dependency, so it has committed before we wait or answer.
    with suppress(Conflict):  # the saga exists, so this request is a repeat
        async with Session.begin() as session:
            if (product := await session.get(Product, new.sku)) is None:
                raise HTTPException(422, "there is no such product")
            cents = product.cents * new.quantity
            await coordinator.saga(saga_id).enqueue(session, fulfil, order_id, new.sku, new.quantity, new.card, cents)
            session.add(Order(id=order_id, cents=cents, **new.model_dump()))

    order = await load(order_id)
    if NewOrder.model_validate(order, from_attributes=True) != new:
        raise HTTPException(422, "this Idempotency-Key was used for another order")

    try:
        receipt = await coordinator.asettled(saga_id, timeout=3)
    except Unsettled as unsettled:  # the worker carries on
        receipt = unsettled.receipt
    response.status_code, status = ANSWERS.get(receipt.state, (202, "pending"))
    return {"id": order.id, "status": status, "cents": order.cents, "receipt": str(receipt)}


@app.get("/orders/{order_id}")
async def show_order(order_id: UUID) -> dict[str, Any]:
    order = await load(order_id)
    return {"id": order.id, "status": order.status, "cents": order.cents}


async def load(order_id: UUID) -> Order:
    async with Session() as session:
        if (order := await session.get(Order, order_id)) is None:
            raise HTTPException(404, "there is no such order")
        return order


class PaymentEvent(BaseModel):
    id: str
    reference: str
    status: Literal["succeeded", "declined"]


async def from_the_provider(request: Request, signature: Annotated[str, Header()] = "") -> None:
    expected = hmac.new(WEBHOOK_SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise HTTPException(401, "the signature is wrong")


@app.post("/webhooks/payments", status_code=204, dependencies=[Depends(from_the_provider)])
async def payment_settled(event: PaymentEvent) -> None:
    """It may come twice, or before the reply to the charge. It is in the journal before we answer."""
    outcome = Charge(id=event.id) if event.status == "succeeded" else Rejected("the bank declined it")
    with suppress(NotFound):  # not a charge of ours
        await coordinator.areport(event.reference, outcome)


async def manager(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    """Who is deciding. The journal records this name, and does not check it."""
    if not hmac.compare_digest(credentials.credentials.encode(), MANAGER_TOKEN):
        raise HTTPException(401, "the token is wrong", headers={"WWW-Authenticate": "Bearer"})
    return "manager"


@app.get("/approvals", dependencies=[Depends(manager)])
async def list_approvals() -> list[dict[str, Any]]:
    return [{"key": approval.key, **approval.args} for approval in await coordinator.aapprovals()]


@app.post("/approvals/{key}/{decision}", status_code=204)
async def decide(key: str, decision: Literal["approve", "deny"], name: Annotated[str, Depends(manager)]) -> None:
    try:
        if decision == "approve":
            await coordinator.aapprove(key, by=name)
        else:
            await coordinator.adeny(key, by=name)
    except NotFound:
        raise HTTPException(404, "there is no such approval") from None
    except InvalidCall as error:  # as when it is too late
        raise HTTPException(409, str(error)) from None
