"""With no fault, the same scripted agent does and says the same with us as without us.

Each kind of agent and mode has seeds of its own. SAGA_DIFFERENTIAL_SEEDS sets how many.
"""

import os
import re
from contextlib import nullcontext
from random import Random

import pytest

import saga

from ..frameworks import HAND_OFF, Reading, call, delegate, load
from . import everywhere
from .shop import Shop, random_chat

SEEDS = int(os.environ.get("SAGA_DIFFERENTIAL_SEEDS", "1"))


def answer(request):
    """Every code that the model has been shown, so that its answer depends on the writes' real results."""
    return " ".join(["Done.", *sorted(set(re.findall(r"CODE-\w{8}", request.prompt)))])


def random_work(random, kind):
    """The script of each turn, and who serves them. Some responses of the last turn may be another agent's."""
    first, last = random_chat(random)
    at = random.randrange(len(last))
    teams = [{}, {"hand_off": True}, {"sub_agent": "guarded"}, *([] if kind == "plain" else [{"sub_agent": "bare"}])]
    team = random.choice(teams)
    if "hand_off" in team:
        last.insert(at, call(HAND_OFF))
    elif team:
        last[at:] = [delegate(*last[at:], Reading(answer))]
    return [[*first, Reading(answer)], [*last, Reading(answer)]], team


def serve(scripts, framework, mode, url=None, **options):
    shop = Shop()
    tools = [framework.tool(method) for method in shop.tools]
    effects = framework.as_effects(tools, reads=["get_*", "find_*"]) if url else None
    with saga.Coordinator(url, effects, background=False) if url else nullcontext() as coordinator:
        agent = framework(tools, coordinator, mode=mode, **options)
        replies = [agent.ask(*script) for script in scripts]
    return shop, replies, [*agent.requests, *(agent.sub_agent.requests if agent.sub_agent else ())]


@everywhere
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "alone"])
def test_with_no_fault_we_change_nothing(kind, mode, seed, atomic, journal):
    scripts, team = random_work(Random(f"{kind} {mode} {atomic} {seed}"), kind)
    shop, replies, requests = serve(scripts, load(kind), mode, **team)
    our_shop, our_replies, our_requests = serve(scripts, load(kind), mode, journal, atomic=atomic, **team)
    assert our_shop.writes == shop.writes
    assert sorted(our_shop.reads) == sorted(shop.reads)
    assert our_shop.orders == shop.orders
    assert [it.output for it in our_replies] == [it.output for it in replies]
    if not atomic:
        assert our_requests == requests
        assert our_replies == replies
