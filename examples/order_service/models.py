"""The service's own tables. The journal's are in the same database."""

import os
from uuid import UUID

from sqlalchemy import ForeignKey, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

DATABASE_URL = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"

    sku: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    stock: Mapped[int]


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[UUID] = mapped_column(primary_key=True)  # the client's idempotency key
    sku: Mapped[str] = mapped_column(ForeignKey("products.sku"))
    quantity: Mapped[int]
    card: Mapped[str]  # the provider's token for it
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="pending")  # then confirmed or cancelled
    charge_id: Mapped[str | None]
