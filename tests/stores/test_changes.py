"""What changes under a live saga: the code, in a deploy, or the journal, in a failover that loses its last writes."""

from contextlib import nullcontext

import pytest
from sqlalchemy import delete, select

from saga import Call, StoreError, Unresolved, effect
from saga.stores.schema import history, sagas
from tests.settling.world import on_sqlite, raises, recovered


@on_sqlite
def test_a_staged_call_takes_a_new_default_and_is_not_sent_if_its_arguments_no_longer_fit(make, world):
    @effect(name="mail")
    def old(to: str) -> None: ...

    @effect(name="mail")
    def with_default(call: Call, to: str, urgent: bool = True) -> None:
        world.serve(f"{to} {urgent}", call, None)

    @effect(name="mail")
    def renamed(call: Call, address: str) -> None:
        world.serve(address, call, None)

    for new, state in ((with_default, "committed"), (renamed, "flagged")):
        with make([old]).saga(state) as s:
            old("ada")
            s.commit_later(60)
        recovered(make([new]), state, state)
    assert world.requests == ["ada True"]


@on_sqlite
def test_an_undo_that_was_removed_is_flagged_until_it_is_back(make, world):
    old, new = world.tool("charge", undo=True), world.tool("charge")
    with make([old]).saga("s") as s:
        old()
        s.suspend(60)
    receipt = make([new]).abort("s")
    assert (receipt.state, receipt.needs_attention, world.ledger) == ("aborting", True, ["charge"])
    recovered(make([old]), "s", "aborted")
    assert world.ledger == ["charge", "undo charge"]


@on_sqlite
def test_a_key_that_is_declared_later_does_not_cover_an_earlier_attempt(make, world):
    old, new = world.tool("charge", undo=True, wait=0.01), world.tool("charge", undo=True, idempotent=True, wait=0.01)
    world.after["charge"] = raises(TimeoutError(), times=1)
    with make([old]).saga("s") as s:
        with pytest.raises(Unresolved):
            old()
        s.suspend(60)
    assert make([new]).commit("s").needs_attention
    assert world.requests == ["charge"]


@pytest.mark.parametrize("lost", ["its last rows", "all of it"])
def test_a_history_that_lost_rows_under_a_live_owner_is_not_acted_on_and_blocks_no_other(
    url, make, world, caplog, lost
):
    tools = first, second, third, mail = [
        *(world.tool(name, undo=True) for name in ("first", "second", "third")),
        world.tool("mail"),
    ]
    coordinator = make(tools)
    store = coordinator._runtime.store
    # A store refuses a write to a saga whose row is gone, so its owner sends nothing more.
    refused = lost == "all of it"
    with pytest.raises(StoreError, match="lost part") if refused else nullcontext(), coordinator.saga("torn") as s:
        first()
        with store.connection() as connection:
            replicated = max(connection.scalars(select(history.c.seq))) if lost == "its last rows" else 0
        second()
        with store.transaction() as connection:
            connection.execute(delete(history).where(history.c.seq > replicated))
            if not replicated:
                connection.execute(delete(sagas))
        third()
        s.suspend(0)
    with coordinator.saga("whole") as s:
        mail()
        s.commit_later(60)

    recovered(coordinator, "whole", "committed")
    assert world.requests == ["first", "second", *([] if refused else ["third"]), "mail"]
    with pytest.raises(StoreError, match="lost part of the history of saga 'torn'"):
        coordinator.abort("torn")
    with store.connection() as connection:
        assert connection.execute(select(sagas.c.id, sagas.c.due).where(sagas.c.needs_attention)).all() == [
            ("torn", None)
        ]
    assert ["lost part of the history" in it.message for it in caplog.records if it.levelname == "ERROR"].count(
        True
    ) == 1
