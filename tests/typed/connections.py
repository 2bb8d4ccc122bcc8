"""`call.connection` and `call.session`."""

PROGRAM = """
from collections.abc import Sequence
from typing import assert_type

from sqlalchemy import Connection, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from saga import Call, effect

class Base(DeclarativeBase): ...

class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)

def count(connection: Connection) -> int: raise NotImplementedError
def save(session: Session) -> None: ...
async def asave(session: AsyncSession) -> None: ...

@effect(transactional=True)
def place(call: Call) -> int:
    call.connection.exec_driver_sql("SELECT 1").all()
    assert_type(call.connection.execute(text("DELETE FROM orders"), {"id": 1}).rowcount, int)
    assert_type(call.connection.execute(select(Order.id)).scalar_one(), int)
    with call.connection.begin_nested(), Session(call.connection) as own, sessionmaker()(bind=call.connection):
        save(own)
    with call.session.begin(), call.session.begin_nested():
        call.session.add(order := Order())
    call.session.flush()
    assert_type(call.session.scalars(select(Order)).all(), Sequence[Order])
    found: Order | None = call.session.get(Order, order.id)
    if (other := call.session.get(Order, 2)) is None:
        return call.session.get_one(Order, 3).id if found else 0
    other.id += 1
    call.session.delete(other)
    save(call.session)
    call.session.commit()
    return count(call.connection) + (call.session.scalar(select(Order.id)) or 0)

@effect(transactional=True)
def adjust(call: Call) -> int:
    cents: int = call.connection.execute(text("SELECT 1")).scalar_one()
    return cents

@effect(transactional=True)
async def aplace(call: Call) -> int:
    (await call.connection.exec_driver_sql("SELECT 1")).all()
    assert_type((await call.connection.execute(select(Order.id))).scalar_one(), int)
    order_id: int | None = await call.connection.scalar(select(Order.id))
    async with call.connection.begin_nested(), AsyncSession(call.connection) as own:
        await asave(own)
    await asave(async_sessionmaker()(bind=call.connection))
    async with call.session.begin(), call.session.begin_nested():
        call.session.add(order := Order())
    await call.session.flush()
    await call.session.refresh(order)
    assert_type(await call.session.get_one(Order, order_id), Order)
    if (found := await call.session.get(Order, 1)) is None:
        return 0
    assert_type((await call.session.scalars(select(Order))).all(), Sequence[Order])
    assert_type((await call.session.execute(select(Order))).scalar_one(), Order)
    await call.session.delete(found)
    await call.session.run_sync(save)
    await asave(call.session)
    return await call.connection.run_sync(count)

async def mistakes(call: Call) -> None:
    call.connection.exceute(text(""))  # type: ignore[attr-defined]
    call.connection.execute("SELECT 1")  # type: ignore[call-overload]
    call.session.ad(Order())  # type: ignore[attr-defined]
    count(call.session)  # type: ignore[arg-type]
    (await call.session.get_one(Order, 1)).total  # type: ignore[attr-defined]
"""
