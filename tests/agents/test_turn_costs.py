"""What a turn costs, in round trips and function calls. It does not grow with the turn, and hardly with the chat."""

import asyncio
import cProfile
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import pytest

from benchmarks.proxy import Proxy
from saga import Coordinator, effect
from saga._engine.session import keeping
from saga.stores.errors import StoreError
from tests.settling.world import on_sqlite, until

from .conformance import on
from .conformance.conftest import airline_for
from .frameworks import KINDS, call
from .test_turns import Awaited

ITEMS = itertools.count()


def tool(item: int) -> int:
    """Do something with an item."""
    return item


EFFECTS = [
    effect(name="step", idempotent=True)(tool),
    effect(name="reserve", idempotent=True, writes="stock:{item}")(tool),
    effect(name="keyless")(tool),
    effect(name="staged", idempotent=True)(tool),
]
for undoable in EFFECTS[:3]:
    undoable.compensate(idempotent=True)(lambda call, result: None)


@pytest.fixture(autouse=True)
def calls_follow_at_once(monkeypatch):
    """However slow the machine is."""
    monkeypatch.setattr("saga._runtime.Runtime.release_after", 3600)
    monkeypatch.setattr(keeping, "BRIEF", 3600)


def play(turn, name="step"):
    turn.news()
    for n in range(3):
        assert turn.invoke(name, {"item": next(ITEMS)}, f"call-{n}").state != "failed"
    while (answer := turn.finish("Done.")).feedback:
        pass
    assert answer.text == "Done."


def function_calls(work):
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def test_round_trips(postgres_url):
    with Proxy(postgres_url) as proxy, Coordinator(proxy.url, EFFECTS, background=False) as coordinator:

        def trips(name, chat=None, way=lambda turn: turn, **options):
            def turn(n):
                play(way(coordinator.turn(chat or f"chat-{next(ITEMS)}", **options)), name)

            return min(proxy.count(turn, runs=1, warm_up=0) for _ in range(6))

        assert trips("step") == trips("step", id="1") == trips("step", way=Awaited) == trips("reserve") == 7
        assert trips("keyless") == 10
        assert trips("staged") <= 13
        assert trips("step", atomic=False) <= 12
        for _ in range(35):
            play(coordinator.turn("long"))
        assert trips("step", "long") == 7

        with Coordinator(postgres_url, EFFECTS, background=False) as other:
            counts = []
            for _ in range(3):
                play(other.turn("long"))
                counts.append(proxy.count(lambda n: play(coordinator.turn("long")), runs=1, warm_up=0))
        assert min(counts) == 8


@on(*(kind for kind in KINDS if kind != "plain"))
def test_round_trips_in_a_framework(kind, mode, postgres_url, tmp_path):
    def step(item: int) -> str:
        """Do something with an item."""
        return airline.write(f"step {item}")

    def ask(n):
        assert agent.ask(*(call("step", item=next(ITEMS)) for _ in range(3)), "Done.").output == "Done."

    with Proxy(postgres_url) as proxy:
        with closing(airline_for(kind, guarded=True).open(tmp_path, mode, proxy.url)) as airline:
            airline.add(step, undo=lambda call: None, idempotent=True)
            agent = airline.agent()
            assert min(proxy.count(ask, runs=1, warm_up=0) for _ in range(5)) == 7  # a heartbeat can add one
        assert len(airline.ledger) == 15


@on_sqlite
@pytest.mark.parametrize(
    ("name", "atomic", "how"),
    [
        ("step", True, "new"),
        ("step", True, "the same arguments"),
        ("step", True, "the same call id"),
        ("reserve", True, "new"),
        ("staged", True, "new"),
        ("step", False, "new"),
    ],
)
def test_a_call_costs_the_same_in_a_long_turn(make, name, atomic, how):
    turn = make(EFFECTS).turn("chat", atomic=atomic)

    def one():
        n = next(ITEMS)
        item, id = 0 if how == "the same arguments" else n, "call" if how == "the same call id" else f"call-{n}"
        assert turn.invoke(name, {"item": item}, id).state != "failed"

    costs = [function_calls(one) for _ in range(120)]
    assert median(costs[-15:]) < 1.05 * median(costs[5:20])


@on_sqlite
def test_a_turn_costs_little_more_in_a_long_chat(make):
    coordinator = make(EFFECTS)
    costs = [function_calls(lambda: play(coordinator.turn("chat"))) for _ in range(45)]
    assert min(costs[-5:]) < 1.5 * min(costs[1:5])


@pytest.mark.parametrize("fails", [False, True])
def test_chats_that_are_read_at_once_share_a_statement(make, fails):
    coordinator = make(EFFECTS)
    for n in range(6):
        coordinator.turn(f"chat-{n}", "1").invoke("staged", {"item": n})
    runtime, batches, go = coordinator._runtime, [], threading.Event()
    read = runtime.store.heads.read

    def slowly(asks):
        batches.append(len(asks))
        go.wait(30)
        if fails and len(asks) > 1:
            raise StoreError("the database is down", True)
        return read(asks)

    def news(n):
        turn = coordinator.turn(f"chat-{n}", "2")
        return asyncio.run(turn.anews()) if n % 2 else turn.news()

    runtime.store.heads.read = slowly
    with ThreadPoolExecutor(6) as pool:
        told = pool.map(news, range(6))
        until(lambda: batches and batches[0] + len(runtime._shared_reads._queue) == 6)
        go.set()
    assert max(batches[:2]) >= 3
    assert [f'staged({{"item":{n}}})' in text for n, text in enumerate(told)] == [True] * 6
