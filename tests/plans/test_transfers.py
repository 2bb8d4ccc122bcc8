"""16 agents in real processes move money among 4 accounts, at a bank with no locking of its own, under SIGKILL."""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress

import pytest

from saga import Aborted, Coordinator, SagaError
from tests.settling.children import Children, exit_code
from tests.settling.world import Dropped, on_sqlite, until

from .bank import Bank, rows

AGENTS, ACCOUNTS, TRANSFERS = 16, "abcd", 2
# The agents that are killed, each just before or after the bank acts on its nth write.
KILLS = {1: ("before", 3), 2: ("after", 3), 3: ("after", 4)}


def plan(agent, number):
    dice = random.Random(f"{agent} {number}")
    return *dice.sample(ACCOUNTS, 2), dice.randint(1, 20), dice.random() < 0.2


def transfer_all(url, bank, agent, mode):
    get, put = bank.tools(resources=mode != "unguarded", wait=90)
    requests = []

    def maybe_die(call):
        requests.append(call)
        if len(requests) == KILLS[agent][1]:
            os.kill(os.getpid(), signal.SIGKILL)

    if agent in KILLS:
        getattr(bank, KILLS[agent][0]).update({f"put {account}": maybe_die for account in ACCOUNTS})
    coordinator = Coordinator(url, bank.effects, lease=1 if agent in KILLS else 60, background=False)

    def steps(source, target, amount, dropped):
        for account, change in ((source, -amount), (target, amount)):
            balance = (yield get, account).value
            time.sleep(0.01)  # the agent thinks
            yield put, account, balance + change
        if dropped:
            raise Dropped

    def transfer(saga, calls, done=None):
        with saga as s, suppress(StopIteration):
            while True:
                done = s.call(*calls.send(done))

    async def atransfer(saga, calls, done=None):
        async with saga as s:
            with suppress(StopIteration):
                while True:
                    done = await s.acall(*calls.send(done))

    coordinator.recover()
    bank.note("ready", agent)
    until(lambda: len(bank.rows("ready")) == AGENTS, within=90)
    number = 0
    while number < TRANSFERS or agent in KILLS:
        source, target, *_ = terms = plan(agent, number)
        touches = [f"account:{source}", f"account:{target}"] if mode == "touches" else ()
        saga = coordinator.saga(f"{agent} {number}", touches=touches, resume_within=0)
        bank.note("begun", f"{agent} {number}")
        with suppress(Aborted, Dropped, *[SagaError] * (agent in KILLS)):  # a short lease may be lost under load
            asyncio.run(atransfer(saga, steps(*terms))) if agent % 2 else transfer(saga, steps(*terms))
        number += 1


def run_agents(make, url, bank, mode):
    """Returns the balances that the committed transfers should have left, and how many of those there were."""
    bank.tools(resources=mode != "unguarded")
    coordinator = make(bank.effects, background=True)
    coordinator.recover()
    with Children() as children:
        processes = [children.start(transfer_all, url, bank, agent, mode) for agent in range(AGENTS)]
        assert list(map(exit_code, processes)) == [-signal.SIGKILL * (agent in KILLS) for agent in range(AGENTS)]
    expected, committed = dict.fromkeys(ACCOUNTS, 100), 0
    for id in (row["name"] for row in bank.rows("begun")):
        until(lambda: coordinator.receipt(id).state in ("committed", "aborted"))  # noqa: B023
        if coordinator.receipt(id).state == "committed":
            source, target, amount, _ = plan(*id.split())
            assert bank.of(id) == [f"put {source}", f"put {target}"]
            expected[source] -= amount
            expected[target] += amount
            committed += 1
    until(lambda: rows(coordinator) == 0)
    return expected, committed


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "ledger.jsonl")


@pytest.mark.parametrize(("url", "mode"), [("postgres", "touches"), ("sqlite", "optimistic")], indirect=["url"])
def test_money_is_conserved(make, url, bank, mode):
    expected, committed = run_agents(make, url, bank, mode)
    balances = {account: bank.balance(account) for account in ACCOUNTS}
    assert (balances, sum(balances.values())) == (expected, 400)
    wanted = sum(not plan(agent, n)[3] for agent in range(AGENTS) if agent not in KILLS for n in range(TRANSFERS))
    assert committed >= (wanted if mode == "touches" else 1)


@on_sqlite
def test_without_resources_the_same_run_loses_updates(make, url, bank):
    expected, _ = run_agents(make, url, bank, "unguarded")
    assert {account: bank.balance(account) for account in ACCOUNTS} != expected
