"""An event from a later release makes its own saga unreadable, and no other."""

import json

import pytest

from saga import StoreError
from tests.settling.world import on_sqlite, recovered

PAUSED = {"e": "paused_by_a_later_release"}
REFUSAL = r"saga 'newer'.*later release of staged-saga wrote\. Upgrade"


@pytest.mark.parametrize("where", ["append", "post"])
@pytest.mark.parametrize(
    "event", [PAUSED, {"e": "moved", "to": "sleeping"}, {"e": "outcome", "op": 0, "is": "done", "leg": "extend"}]
)
def test_nothing_is_sent_or_changed_for_it(shop, later, where, event):
    key, coordinator = shop.unapproved("newer"), shop.coordinator
    coordinator.approve(key, by="operator")
    getattr(later, where)("newer", event)
    before = later.rows()
    for action in (coordinator.receipt, coordinator.commit, coordinator.abort):
        with pytest.raises(StoreError, match=REFUSAL):
            action("newer")
    with pytest.raises(StoreError, match=REFUSAL), coordinator.saga("newer"):
        shop.charge()
    with pytest.raises(StoreError, match=REFUSAL):
        coordinator.deny(key, by="operator")
    assert coordinator.recover() == 0
    assert shop.sent("newer") == ["charge"]
    assert later.rows() | {"saga_sagas": None} == before | {"saga_sagas": None}


def test_a_process_that_can_read_it_finishes_it(shop, later, make):
    shop.coordinator.approve(shop.unapproved("newer"), by="operator")
    shop.coordinator.approve(shop.unapproved("ordinary"), by="operator")
    later.append("newer", PAUSED)
    recovered(shop.coordinator, "ordinary", "committed")
    assert shop.sent("newer") == ["charge"]
    later.sql("DELETE FROM saga_history WHERE events LIKE '%later_release%'")
    recovered(make(shop.world.effects), "newer", "committed")
    assert shop.sent("newer") == ["charge", "payout"]


def test_an_owner_stops_when_one_is_posted(shop, later):
    with pytest.raises(StoreError, match=REFUSAL), shop.coordinator.saga("newer"):
        shop.email()
        later.post("newer", PAUSED)
        shop.charge()
    assert shop.world.requests == []


def test_every_list_shows_the_other_sagas(shop, later, run, console):
    for id in ("newer", "ordinary"):
        shop.unknown(f"{id}-flagged")
        shop.unapproved(id)
    for id in ("newer", "newer-flagged"):
        later.append(id, PAUSED)
    assert [it.saga_id for it in shop.coordinator.approvals()] == ["ordinary"]
    assert "ordinary-flagged" in (shown := run("attention").stdout)
    assert "later release" in " ".join(shown.split())
    assert all(id in run("list").stdout for id in ("newer", "ordinary"))
    for command in (["approvals", "--json"], ["export"]):
        done = run(*command, code=1)
        assert "ordinary" in done.stdout and "newer" not in done.stdout
        assert "later release" in done.stderr
    assert "later release" in run("show", "newer", code=1).stderr
    for page in ("/", "/approvals", "/sagas"):
        assert "ordinary" in console.get(page).raise_for_status().text


def test_it_is_neither_pruned_nor_erased(shop, later):
    for id in ("newer", "ordinary"):
        shop.committed(id)
    later.append("newer", PAUSED)
    with pytest.raises(StoreError, match=REFUSAL):
        shop.coordinator.erase("newer", by="operator")
    with pytest.raises(StoreError, match=r"pruned 1 sagas, and left 1 .* later release"):
        shop.coordinator.prune(0)
    assert PAUSED["e"] in str(later.rows())


@on_sqlite
def test_a_repeat_of_its_business_key_is_not_sent(make, world, later):
    pay = world.tool("pay", undo=True, key="order:{data}")
    with make([pay]).saga("newer"):
        pay(1)
    later.append("newer", PAUSED)
    with pytest.raises(StoreError, match=REFUSAL), make([pay]).saga("again"):
        pay(1)
    assert world.requests == ["pay"]


@on_sqlite
def test_a_saga_that_waits_for_its_business_key_is_named(make, world, later):
    pay = world.tool("pay", undo=True, key="order:{data}")
    coordinator = make([pay])
    with coordinator.saga("newer"):
        pay(1)
    later.append("newer", PAUSED)
    with later.engine.begin() as connection:
        coordinator.enqueue(connection, pay, 1)
    with pytest.raises(StoreError, match=f"waits for its next owner: {REFUSAL}"):
        coordinator.recover()
    assert world.requests == ["pay"]


@on_sqlite
def test_a_conversation_does_not_go_on_without_it(make, world, later):
    coordinator = make([world.tool("pay", undo=True)])
    with coordinator.turn("chat", "first") as turn:
        turn.invoke("pay", {}, call_id="1")
    later.append(later.rows()["saga_sagas"][0].id, PAUSED)
    with pytest.raises(StoreError, match="later release"), coordinator.turn("chat", "second") as turn:
        turn.invoke("pay", {}, call_id="2")
    assert world.requests == ["pay"]


@on_sqlite
def test_an_unknown_field_is_ignored_and_erased(shop, later, run):
    shop.committed("newer")
    later.append("newer", {"e": "announced", "count": 0, "note": "a secret"})
    assert shop.coordinator.receipt("newer").state == "committed"
    assert json.loads(run("show", "newer", "--json").stdout)["state"] == "committed"
    shop.coordinator.erase("newer", by="operator")
    assert "a secret" not in str(later.rows())
