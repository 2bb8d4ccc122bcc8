"""Every view of the journals that the simulator leaves, which have crashes, races, late replies and verdicts."""

from saga._cli import terminal
from saga._engine.core.access import JournalAccess
from saga._views import export, listing, values
from saga._views.timeline import step_of
from saga.console import _guard
from saga.console._app import Console

from .conftest import TOKEN

SEEDS = range(25)


def test_each_saga_is_shown_and_its_timeline_explains_each_state(client_of, capsys, monkeypatch):
    from tests.simulator.world import scratch_store, simulate

    monkeypatch.setattr(export, "began", lambda uid: values.moment(0))  # a simulated uid does not hold a time
    states = set()
    with scratch_store() as store:
        console = client_of(Console(JournalAccess(store), _guard.Guard(TOKEN, "localhost")))
        for seed in SEEDS:
            simulate(store, seed)
            console.get("/").raise_for_status()
            for history in listing.histories(store, listing.Search()):
                saga = history.saga
                for mark in history.marks:  # a kind with no words of its own would be shown by its name
                    assert step_of(saga, mark).text != f"{mark.event['e'].replace('_', ' ').capitalize()}.", seed
                for op in saga.ops:
                    for call in export.operation_of(history, op).calls:
                        steps = [it for it in history.of[op] if it.leg.kind == call.call]
                        assert [it.was for it in steps[1:]] == [it.state for it in steps[:-1]], (seed, call.key)
                        assert steps[-1].state == call.state, (seed, call.key)
                        assert call.evidence or call.state in ("staged", "running"), (seed, call.key)
                    states.add(op.state)
                for name in (saga.uid, f"{saga.uid}/trail.jsonl", *(op.key for op in saga.ops[-1:])):
                    console.get(f"/sagas/{name}").raise_for_status()
                terminal.saga(terminal.Screen(), history, None, store.now(), 10)
                assert f"Saga {saga.id}  {saga.state}" in capsys.readouterr().out
    assert states >= {"confirmed", "compensated", "discarded", "failed"}
