"""The workflow on DBOS and on LangGraph. Each has its defaults, but for what would hold back many callers."""

from __future__ import annotations

import os
import sqlite3
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any, TypedDict

from .workflow import STEPS, AsyncWorkflows, Workflows, async_nothing, nothing

_DBOS_POOL = 20  # its default, which is left for its own threads


@contextmanager
def _launched(url: str, callers: int, ping: bool) -> Iterator[None]:
    from dbos import DBOS

    DBOS(
        config={
            "name": "speed",
            "system_database_url": url,
            "sys_db_pool_size": _DBOS_POOL + callers,
            "db_engine_kwargs": {"pool_pre_ping": ping},
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@contextmanager
def dbos(url: str, callers: int, ping: bool = True) -> Iterator[Workflows]:
    """A workflow is called directly, which is cheaper than starting or enqueuing it.

    By default DBOS pings a connection each time it takes one from its pool.
    """
    from dbos import DBOS

    step = DBOS.step()(nothing)

    @DBOS.workflow()
    def workflow() -> None:
        for n in range(STEPS):
            step(n)

    with _launched(url, callers, ping):
        yield [workflow] * callers


@contextmanager
def dbos_in_wal_mode(url: str, callers: int) -> Iterator[Workflows]:
    """DBOS leaves a SQLite file in rollback mode, which syncs more often than the WAL mode that our journal uses."""
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    with dbos(url, callers) as workflows:
        yield workflows


@asynccontextmanager
async def async_dbos(url: str, callers: int, ping: bool = True) -> AsyncIterator[AsyncWorkflows]:
    from dbos import DBOS

    step = DBOS.step()(async_nothing)

    @DBOS.workflow()
    async def workflow() -> None:
        for n in range(STEPS):
            await step(n)

    with _launched(url, callers, ping):
        yield [workflow] * callers


class _State(TypedDict):
    n: int


def _node(state: _State) -> _State:
    return {"n": nothing(state["n"]) + 1}


async def _async_node(state: _State) -> _State:
    return _node(state)


def _chain(node: Callable[[_State], Any]) -> Any:
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # of the names that turn tracing on, this one is read first
    from langgraph.graph import StateGraph

    return StateGraph(_State).add_sequence([(f"step{n}", node) for n in range(STEPS)]).set_entry_point("step0")


def _in_new_thread(invoke: Callable[..., Any]) -> Any:
    return invoke({"n": 0}, {"configurable": {"thread_id": str(uuid.uuid4())}}, durability="sync")


@contextmanager
def langgraph(url: str, callers: int) -> Iterator[Workflows]:
    """A saver holds one lock over every query, even on a pool, so each caller gets a saver and a connection."""
    chain = _chain(_node)
    from langgraph.checkpoint.postgres import PostgresSaver

    with ExitStack() as stack:
        savers = [stack.enter_context(PostgresSaver.from_conn_string(url)) for _ in range(callers)]
        savers[0].setup()
        yield [partial(_in_new_thread, chain.compile(saver).invoke) for saver in savers]


@asynccontextmanager
async def async_langgraph(url: str, callers: int) -> AsyncIterator[AsyncWorkflows]:
    chain = _chain(_async_node)
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    async with AsyncExitStack() as stack:
        savers = [await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(url)) for _ in range(callers)]
        await savers[0].setup()
        yield [partial(_in_new_thread, chain.compile(saver).ainvoke) for saver in savers]
