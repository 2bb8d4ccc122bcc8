"""With no fault, the same scripted agent does and says the same with us as without us.

Each kind of agent and mode has seeds of its own. SAGA_DIFFERENTIAL_SEEDS sets how many.
"""

import os
import re
from random import Random

import pytest

import saga

from ..frameworks import load
from . import everywhere
from .shop import Shop, random_chat

SEEDS = int(os.environ.get("SAGA_DIFFERENTIAL_SEEDS", "1"))


def serve(chat, framework, mode, url=None, **options):
    """The model answers with every code that it has been shown, so its answer depends on the writes' real results."""

    def answer():
        return " ".join(["Done.", *sorted(set(re.findall(r"CODE-\w{8}", agent.prompts[-1])))])

    shop = Shop()
    tools = [framework.tool(method) for method in shop.tools]
    coordinator = url and saga.Coordinator(
        url, framework.as_effects(tools, reads=["get_*", "find_*"]), background=False
    )
    agent = framework(tools, coordinator, mode=mode, **options)
    try:
        replies = [agent.ask(*responses, answer) for responses in chat]
    finally:
        if coordinator:
            coordinator.close()
    return shop, agent, replies


@everywhere
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "alone"])
def test_with_no_fault_we_change_nothing(kind, mode, seed, atomic, journal):
    chat, framework = random_chat(Random(f"{kind} {mode} {atomic} {seed}")), load(kind)
    shop, agent, replies = serve(chat, framework, mode)
    our_shop, our_agent, our_replies = serve(chat, framework, mode, journal, atomic=atomic)
    assert our_shop.writes == shop.writes
    assert sorted(our_shop.reads) == sorted(shop.reads)
    assert our_shop.orders == shop.orders
    assert [it.shown for it in our_replies] == [it.shown for it in replies]
    if not atomic:
        assert our_agent.requests == agent.requests
        assert our_replies == replies
