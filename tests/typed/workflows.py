"""Workflows, `enqueue` and the coordinator's awaited forms."""

PROGRAM = """
from collections.abc import Generator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import assert_type

import psycopg
from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from saga import Call, Coordinator, Receipt, effect, workflow

@effect
def notify(call: Call, to: str) -> None: ...

@workflow
def fulfil(order: int) -> str: raise NotImplementedError

@workflow(name="later")
async def refund(order: int) -> bytes: raise NotImplementedError

@contextmanager
def around(call: Call) -> Generator[None]:
    yield

coordinator = Coordinator(effects=[notify], workflows=[fulfil, refund], around_call=around)

def view(session: Session, connection: Connection, plain: psycopg.Connection[tuple[int]], call: Call) -> None:
    assert_type(coordinator.saga().run(fulfil, 7), str)
    assert_type(coordinator.saga().run(refund, order=7), bytes)
    assert_type(coordinator.enqueue(session, notify, "a"), Receipt)
    assert_type(coordinator.enqueue(plain, refund, 7), Receipt)
    assert_type(coordinator.saga(not_before=datetime.now(UTC)).enqueue(connection, fulfil, 7), Receipt)
    assert_type(coordinator.enqueue(call.session, notify, "a").id, str)
    assert_type(coordinator.settled("s", timeout=5), Receipt)
    coordinator.saga().run(fulfil, "7")  # type: ignore[call-overload]
    coordinator.enqueue(session, notify, 7)  # type: ignore[call-overload]
    coordinator.receipt(name="s")  # type: ignore[call-arg]

async def handler(session: AsyncSession, call: Call) -> None:
    assert_type(await coordinator.saga().arun(fulfil, 7), str)
    assert_type(await coordinator.saga().arun(refund, 7), bytes)
    assert_type(await coordinator.enqueue(session, fulfil, 7), Receipt)
    assert_type(await coordinator.enqueue(call.connection, notify, "a"), Receipt)
    assert_type(await coordinator.asettled("s", timeout=5), Receipt)
    await coordinator.aapprove("key", by="ops")
    await coordinator.aapprove("key")  # type: ignore[call-arg]
    coordinator.enqueue(session, notify, "a")  # type: ignore[unused-coroutine]
"""
