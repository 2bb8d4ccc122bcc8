"""A shop in PostgreSQL: its tables, the effects of a checkout, and an audit that never reads the journal."""

from __future__ import annotations

from collections.abc import Collection

import psycopg
from sqlalchemy import text

from saga import Call, Rejected, effect

STOCK = 1_000_000  # of each product, so none runs out
PRICE = 700
CART = 2  # products in an order
CUSTOMERS = 10_000
BALANCE = 10**9
BROKE = 0  # the customer whose payment is declined

_TABLES = f"""
DROP TABLE IF EXISTS products, customers, payments, orders;
CREATE TABLE products (id int PRIMARY KEY, stock int NOT NULL);
CREATE TABLE customers (id int PRIMARY KEY, balance bigint NOT NULL);
CREATE TABLE payments (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, customer int NOT NULL, cents int NOT NULL);
CREATE TABLE orders (id text PRIMARY KEY, products int[] NOT NULL, payment bigint NOT NULL);
INSERT INTO customers SELECT n, CASE n WHEN {BROKE} THEN 0 ELSE {BALANCE} END FROM generate_series(0, {CUSTOMERS}) n;
"""

# Each query counts what breaks its rule.
_RULES = {
    "products whose stock and sales do not add up": f"""
        SELECT count(*) FROM products
        LEFT JOIN (SELECT unnest(products) AS id, count(*) AS sold FROM orders GROUP BY 1) sales USING (id)
        WHERE stock + coalesce(sold, 0) <> {STOCK}""",
    "customers whose balance and payments do not add up": f"""
        SELECT count(*) FROM customers
        LEFT JOIN (SELECT customer AS id, sum(cents) AS paid FROM payments GROUP BY 1) paid USING (id)
        WHERE balance + coalesce(paid, 0) <> CASE id WHEN {BROKE} THEN 0 ELSE {BALANCE} END""",
    "orders and payments that do not match": f"""
        SELECT count(*) FROM orders FULL JOIN payments ON payments.id = orders.payment
        WHERE cents IS DISTINCT FROM {PRICE} * cardinality(products)""",
}


@effect(transactional=True)
def reserve(call: Call, product: int) -> int:
    call.connection.execute(text("UPDATE products SET stock = stock - 1 WHERE id = :id"), {"id": product})
    return product


@reserve.compensate
def put_back(call: Call, product: int) -> None:
    call.connection.execute(text("UPDATE products SET stock = stock + 1 WHERE id = :id"), {"id": product})


_PAY = text("""
WITH debit AS (UPDATE customers SET balance = balance - :cents WHERE id = :customer AND balance >= :cents RETURNING id)
INSERT INTO payments (customer, cents) SELECT id, :cents FROM debit RETURNING id""")
_REFUND = text("""
WITH gone AS (DELETE FROM payments WHERE id = :id RETURNING customer, cents)
UPDATE customers SET balance = balance + cents FROM gone WHERE id = customer""")
DECLINED = "the payment was declined"


@effect(transactional=True)
def pay(call: Call, customer: int, cents: int) -> int:
    payment: int | None = call.connection.scalar(_PAY, {"customer": customer, "cents": cents})
    if payment is None:
        raise Rejected(DECLINED)
    return payment


@pay.compensate
def refund(call: Call, payment: int) -> None:
    call.connection.execute(_REFUND, {"id": payment})


@effect(transactional=True)
def place_order(call: Call, products: list[int], payment: int) -> None:
    row = {"id": call.saga_id, "products": products, "payment": payment}
    call.connection.execute(text("INSERT INTO orders VALUES (:id, :products, :payment)"), row)


@place_order.compensate
def cancel_order(call: Call, result: None) -> None:
    call.connection.execute(text("DELETE FROM orders WHERE id = :id"), {"id": call.saga_id})


EFFECTS = (reserve, pay, place_order)


def restock(url: str, products: int) -> None:
    """Start again, with full shelves and no orders."""
    with psycopg.connect(url) as connection:
        connection.execute(_TABLES)
        connection.execute("INSERT INTO products SELECT n, %s FROM generate_series(0, %s - 1) n", (STOCK, products))
        connection.execute("ANALYZE products, customers")


def audit(url: str, committed: Collection[str]) -> dict[str, int]:
    """The rules that are broken, and how often. `committed` are the sagas whose callers were told so."""
    with psycopg.connect(url) as connection:
        broken = {rule: connection.execute(query).fetchall()[0][0] for rule, query in _RULES.items()}
        orders = {id for (id,) in connection.execute("SELECT id FROM orders")}
    broken["orders that differ from what the caller was told"] = len(orders ^ set(committed))
    return {rule: count for rule, count in broken.items() if count}
