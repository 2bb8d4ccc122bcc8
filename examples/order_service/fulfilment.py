"""What happens to an order. `saga worker fulfilment:coordinator` runs it."""

import os
from uuid import UUID

import httpx
from models import DATABASE_URL, Order, Product
from pydantic import BaseModel
from sqlalchemy import create_engine, update

from saga import Call, Coordinator, Event, Pending, Rejected, effect, workflow
from saga.effects.http import Service

LARGE_ORDER = 50_000  # cents. From here up, a manager must approve
KEY_LIFE = 24 * 3600  # seconds for which your provider remembers an idempotency key

engine = create_engine(DATABASE_URL, pool_pre_ping=True)
provider = Service(httpx.Client(base_url=os.environ["PROVIDER_URL"], timeout=20), key="bare")


class Charge(BaseModel):
    id: str


@effect(transactional=True, title="Stock")
def reserve_stock(call: Call, sku: str, quantity: int) -> None:
    product = call.session.get_one(Product, sku, with_for_update=True)
    if product.stock < quantity:
        raise Rejected(f"only {product.stock} left")
    product.stock -= quantity


@reserve_stock.compensate
def return_stock(call: Call, result: None) -> None:
    call.session.get_one(Product, call.args["sku"], with_for_update=True).stock += call.args["quantity"]


@effect(idempotent=KEY_LIFE, title="Payment")
def charge_card(call: Call, order_id: UUID, card: str, cents: int) -> Charge | Pending:
    """A 402 is `Rejected`. A 202 is `Pending`, until the provider's webhook brings `reference` back."""
    body = {"order": str(order_id), "card": card, "cents": cents, "reference": call.key}
    outcome: Charge | Pending = provider.send(call, "POST", "/charges", json=body)
    return outcome


@charge_card.compensate(idempotent=KEY_LIFE)
def refund(call: Call, result: Charge) -> object:
    return provider.send(call, "POST", "/charges/{result.id}/refunds")


@effect(transactional=True, title="Confirmation", approval=lambda call: call.args["cents"] >= LARGE_ORDER)
def confirm_order(call: Call, order_id: UUID, charge_id: str, cents: int) -> None:
    order = call.session.get_one(Order, order_id)
    order.status, order.charge_id = "confirmed", charge_id


@workflow
def fulfil(order_id: UUID, sku: str, quantity: int, card: str, cents: int) -> None:
    """If a step is refused, or the manager says no, the earlier ones are undone."""
    reserve_stock(sku, quantity)
    charge = charge_card(order_id, card, cents).value
    confirm_order(order_id, charge.id, cents)


def mark_cancelled(event: Event) -> None:
    """No undo could do this, since a saga may abort before its first step. An event comes at least once."""
    if event.receipt.state == "aborted" and event.saga_id.startswith("order-"):
        order_id = UUID(event.saga_id.removeprefix("order-"))
        with engine.begin() as connection:
            connection.execute(update(Order).where(Order.id == order_id).values(status="cancelled"))


coordinator = Coordinator(
    DATABASE_URL,
    effects=[reserve_stock, charge_card, confirm_order],
    workflows=[fulfil],
    on_event=mark_cancelled,
    migrate=False,  # `saga migrate` is a step of the deploy
    background=False,  # web processes leave the work to `saga worker`
    lease=float(os.environ.get("LEASE_SECONDS", 30)),  # how long a dead worker's orders wait for another
)
