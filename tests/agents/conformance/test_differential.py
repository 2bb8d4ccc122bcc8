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

SEEDS = int(os.environ.get("SAGA_DIFFERENTIAL_SEEDS", "2"))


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
def test_with_no_fault_we_change_nothing(kind, mode, seed, tmp_path):
    chat, framework = random_chat(Random(f"{kind} {mode} {seed}")), load(kind)
    shop, agent, replies = serve(chat, framework, mode)
    served = {
        atomic: serve(chat, framework, mode, f"sqlite:///{tmp_path / f'{atomic}.db'}", atomic=atomic)
        for atomic in (True, False)
    }
    for our_shop, _, our_replies in served.values():
        assert our_shop.writes == shop.writes
        assert sorted(our_shop.reads) == sorted(shop.reads)
        assert our_shop.orders == shop.orders
        assert [(it.output, "".join(it.streamed)) for it in our_replies] == [
            (it.output, "".join(it.streamed)) for it in replies
        ]

    _, our_agent, our_replies = served[False]
    assert our_agent.requests == agent.requests
    assert our_replies == replies
