"""The shop's tables, mapped. `Order` needs `create_orders`."""

import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

everywhere = pytest.mark.parametrize(
    ("url", "backout"),
    [("sqlite", "compensate"), ("postgres", "compensate"), ("postgres", "physical")],
    indirect=["url"],
)


class Base(DeclarativeBase):
    pass


class Counter(Base):
    __tablename__ = "counters"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    item: Mapped[str]
    id: Mapped[int] = mapped_column(primary_key=True)
    revision: Mapped[int] = mapped_column(default=1, onupdate=text("revision + 1"))


def create_orders(shop):
    Order.__table__.create(shop.engine)
