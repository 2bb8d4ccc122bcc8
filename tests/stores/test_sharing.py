"""Many processes on one journal."""

from saga import Coordinator
from tests.settling.children import CONTEXT, exit_code


def orders(url, world, start, name):
    tools = [world.tool("charge", undo=True), world.tool("mail")]
    # With so short a wait for SQLite's lock, the journal is often found busy.
    with Coordinator(f"{url}?timeout=0.001" if url.startswith("sqlite") else url, tools) as coordinator:
        start.wait(60)
        for n in range(10):
            with coordinator.saga(f"{name}{n}"):
                for tool in tools:
                    tool()


def test_eight_processes_start_on_an_empty_database_and_no_tool_runs_twice(url, world, children):
    start = CONTEXT.Barrier(8)
    processes = [children.start(orders, url, world, start, name) for name in "abcdefgh"]
    assert [exit_code(process) for process in processes] == [0] * 8
    assert [world.of(f"{name}{n}", "request") for name in "abcdefgh" for n in range(10)] == [["charge", "mail"]] * 80
