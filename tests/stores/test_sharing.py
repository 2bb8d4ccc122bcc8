"""Many processes, and many rows, on one journal."""

import psycopg
import sqlalchemy as sa

from saga import Coordinator, Retry
from tests.settling.children import CONTEXT, exit_code
from tests.settling.world import raises, recovered, until

from .servers import on_postgres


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


def test_a_row_that_always_fails_is_flagged_and_holds_up_only_its_own_saga(make, url, world):
    retry = Retry(attempts=3, backoff=0.005)
    bad, behind = world.tool("bad", idempotent=True, retry=retry), world.tool("behind", open_world=True)
    good = world.tool("good")
    world.before["bad"] = raises(ConnectionError("always"))
    coordinator = make([bad, behind, good])
    with coordinator.saga("stuck") as s:
        bad({"order": 7})
        behind()
        s.commit_later(600)
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        for n in range(50):
            coordinator.enqueue(connection, good, n)
    engine.dispose()

    receipt = recovered(coordinator, "stuck", "flagged")
    until(lambda: coordinator.recover() is not None and len(world.ledger) >= 50)
    assert sorted((row["name"], row["data"]) for row in world.rows("landed")) == [("good", n) for n in range(50)]
    assert [op.args for op in receipt.operations if op.needs_attention] == [{"data": {"order": 7}}]
    assert set(world.of("stuck", "request")) == {"bad"}


@on_postgres
def test_outbox_rows_that_commit_out_of_order_are_sent_and_one_that_rolls_back_is_not(make, url, world):
    mail = world.tool("mail")
    coordinator = make([mail], background=True)
    with psycopg.connect(url) as first, psycopg.connect(url) as second, psycopg.connect(url) as third:
        for n, connection in enumerate((first, second, third), 1):
            coordinator.enqueue(connection, mail, n)
        for sent, connection in enumerate((second, first), 1):
            connection.commit()
            until(lambda sent=sent: len(world.ledger) == sent)
        third.rollback()
    coordinator.recover()
    assert [row["data"] for row in world.rows("request")] == [2, 1]
