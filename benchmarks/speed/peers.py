"""The five steps on DBOS, and the turn on LangGraph. Each has its defaults, unless they hold back many callers."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any

from benchmarks import timing

from .workloads import ANSWER, SQL, STEPS, AsyncWorkflows, Workflows, async_nothing, new_id, nothing

MODULES = {
    "dbos": ["dbos"],
    "langgraph": ["langgraph.graph", "langgraph.prebuilt", "langgraph.checkpoint.postgres.aio"],
}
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
def dbos(
    url: str, callers: int, ping: bool = True, steps: int = STEPS, step: Callable[[str], str] | None = None
) -> Iterator[Workflows]:
    """A workflow is called directly, which is cheaper than starting or enqueuing it.

    By default DBOS pings a connection each time it takes one from its pool.
    """
    from dbos import DBOS, SetWorkflowID

    each = step or DBOS.step()(nothing)

    @DBOS.workflow()
    def workflow(id: str) -> None:
        for n in range(steps):
            each(f"{id}-{n}")

    def run() -> None:
        with SetWorkflowID(id := new_id()):
            workflow(id)

    with _launched(url, callers, ping):
        yield [run] * callers


@contextmanager
def dbos_transactions(url: str, callers: int, steps: int) -> Iterator[Workflows]:
    from dbos import SQLAlchemyDatasource

    source = SQLAlchemyDatasource.create(url.replace("postgresql://", "postgresql+psycopg://"))

    @source.transaction
    def step(item: str) -> str:
        source.sql_session().execute(SQL)
        return nothing(item)

    with dbos(url, callers, steps=steps, step=step) as workflows:
        yield workflows


@contextmanager
def dbos_in_wal_mode(url: str, callers: int) -> Iterator[Workflows]:
    """DBOS leaves a SQLite file in rollback mode, which syncs more often than the WAL mode that our journal uses."""
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    with dbos(url, callers) as workflows:
        yield workflows


@asynccontextmanager
async def async_dbos(url: str, callers: int, ping: bool = True) -> AsyncIterator[AsyncWorkflows]:
    from dbos import DBOS, SetWorkflowID

    step = DBOS.step()(async_nothing)

    @DBOS.workflow()
    async def workflow(id: str) -> None:
        for n in range(STEPS):
            await step(f"{id}-{n}")

    async def run() -> None:
        with SetWorkflowID(id := new_id()):
            await workflow(id)

    with _launched(url, callers, ping):
        yield [run] * callers


def _model(state: dict[str, Any]) -> dict[str, Any]:
    """Our stand-in for a model: it calls the tool once in each reply, five times after a request, and then answers."""
    from langchain_core.messages import AIMessage

    since_request = next(n for n, message in enumerate(reversed(state["messages"])) if message.type == "human")
    if since_request == 2 * STEPS:
        return {"messages": [AIMessage(ANSWER)]}
    item = f"{state['messages'][-1 - since_request].id}-{since_request // 2}"
    return {"messages": [AIMessage("", tool_calls=[{"name": "step", "args": {"item": item}, "id": f"call-{item}"}])]}


async def _async_model(state: dict[str, Any]) -> dict[str, Any]:
    return _model(state)


def _agent(model: Callable[..., Any], step: Callable[..., Any]) -> Any:
    """The usual agent graph: a model node and a `ToolNode` in a loop, over a list of messages."""
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # of the names that turn tracing on, this one is read first
    from langchain_core.tools import tool
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    graph = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode([tool("step")(step)]))
    return graph.set_entry_point("model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")


def _request() -> dict[str, Any]:
    from langchain_core.messages import HumanMessage

    return {"messages": [HumanMessage("Do the five things.", id=new_id())]}


def _thread(chat: str | None = None) -> dict[str, Any]:
    return {"configurable": {"thread_id": chat or new_id()}}


def _turn(agent: Any, chat: str | None) -> None:
    state = agent.invoke(_request(), _thread(chat), durability="sync")
    timing.expect("the agent's answer", state["messages"][-1].content, ANSWER)


async def _async_turn(agent: Any) -> None:
    state = await agent.ainvoke(_request(), _thread(), durability="sync")
    timing.expect("the agent's answer", state["messages"][-1].content, ANSWER)


def _long_chat(agent: Any, earlier: int) -> str:
    """Save the messages of so many turns at once. LangGraph reads only a thread's latest checkpoint."""
    unsaved = agent.builder.compile()
    messages = [message for _ in range(earlier) for message in unsaved.invoke(_request())["messages"]]
    agent.update_state(_thread(chat := new_id()), {"messages": messages}, as_node="model")
    return chat


@contextmanager
def langgraph(url: str, callers: int, earlier: int = 0) -> Iterator[Workflows]:
    """A saver holds one lock over every query, even on a pool, so each caller gets a saver and a connection."""
    graph = _agent(_model, nothing)
    from langgraph.checkpoint.postgres import PostgresSaver

    with ExitStack() as stack:
        savers = [stack.enter_context(PostgresSaver.from_conn_string(url)) for _ in range(callers)]
        savers[0].setup()
        agents = [graph.compile(saver) for saver in savers]
        yield [partial(_turn, agent, _long_chat(agent, earlier) if earlier else None) for agent in agents]


@asynccontextmanager
async def async_langgraph(url: str, callers: int) -> AsyncIterator[AsyncWorkflows]:
    graph = _agent(_async_model, async_nothing)
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    async with AsyncExitStack() as stack:
        savers = [await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(url)) for _ in range(callers)]
        await savers[0].setup()
        yield [partial(_async_turn, graph.compile(saver)) for saver in savers]
