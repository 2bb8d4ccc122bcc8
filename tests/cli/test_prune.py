"""Pruning: what goes, what stays, and what the remains still protect. `ledger` is what the tools really did."""

import pickle
from contextlib import closing, suppress
from decimal import Decimal
from types import SimpleNamespace

import pytest
from sqlalchemy import event, func, select, update

from saga import Call, Conflict, NotFound, Pruned, Rejected, Unsettled, effect
from saga.stores import pruning, schema
from saga.stores.connect import open_store
from saga.stores.fenced_write import Write

DAY = 86400


@pytest.fixture
def store(url):
    with closing(open_store(url)) as store:
        yield store


@pytest.fixture
def shop(make):
    ledger = []

    @effect(key="refund:{order}")
    def refund(order: str, note: str = "") -> Decimal:
        ledger.append(f"refund {order}")
        return Decimal("9.50")

    @refund.compensate
    def take_back(call: Call, result: Decimal) -> None:
        ledger.append(f"take back {call.args['order']}")

    @effect(open_world=True, wait=0)
    def send(to: str) -> None:
        ledger.append(f"send {to}")
        if to == "nowhere":
            raise ConnectionError

    coordinator = make([refund, send])

    def run(id, *calls, then=None, **options):
        with suppress(ZeroDivisionError, Unsettled), coordinator.saga(id, **options) as s:
            done = [tool(*arguments) for tool, *arguments in calls]
            if then:
                then(s)
        return done

    return SimpleNamespace(ledger=ledger, refund=refund, send=send, coordinator=coordinator, run=run)


def abort(s):
    raise ZeroDivisionError


def suspend(s):
    s.suspend(DAY)


def whole(coordinator, id):
    with suppress(NotFound):
        return coordinator.receipt(id)


def rows(store):
    with store.connection() as connection:
        return {name: connection.execute(select(table)).all() for name, table in schema.metadata.tables.items()}


def test_of_a_mix_of_old_sagas_only_the_settled_go(shop, make, store, url, saga_command):
    coordinator, run = shop.coordinator, shop.run
    run("committed", (shop.refund, "a"), (shop.send, "ada"))
    run("aborted", (shop.refund, "b"), then=abort)
    (disputed,) = run("disputed", (shop.send, "bob"))
    coordinator.report(disputed.key, Rejected("bounced"))
    coordinator.recover()
    run("unknown", (shop.send, "nowhere"))
    run("suspended", (shop.refund, "c"), then=suspend)
    run("for a worker", (shop.send, "cy"), then=lambda s: s.commit_later(DAY))
    for id in ("held", "has mail"):
        (sent,) = run(id, (shop.send, id))
    coordinator.report(sent.key, None)
    store.claim("held", 600)
    with store.connection() as connection:
        connection.execute(update(schema.sagas).values(updated=schema.sagas.c.updated - 40 * DAY))
    run("recent", (shop.send, "di"))
    staying = ["disputed", "unknown", "suspended", "for a worker", "held", "has mail", "recent"]
    receipts, before = [coordinator.receipt(id) for id in staying], rows(store)
    assert (receipts[0].state, receipts[0].needs_attention) == ("committed", True)

    def prune(*words):
        done = saga_command("prune", "--database", url, *words)
        assert done.exit_code == 0
        return done.stdout

    month = ("--older-than", "30d")
    assert "Would remove the history of 2 sagas" in prune(*month, "--dry-run")
    assert rows(store) == before
    assert prune(*month) == (
        "Removed the history of 2 sagas settled more than 30d ago.\n"
        "Removed the ids and business keys of 0 sagas settled more than 365d ago.\n"
    )
    assert not any(whole(coordinator, id) for id in ("committed", "aborted"))
    assert "the history of 0 sagas" in prune(*month)
    assert "business keys of 2 sagas" in prune(*month, "--keep-ids", "35d")
    assert [coordinator.receipt(id) for id in staying] == receipts
    assert "business keys of 1 saga " in prune("--older-than", "0s", "--keep-ids", "0s")
    left = rows(store)
    assert {row.id for row in left["saga_sagas"]} == set(staying) - {"recent"}
    assert {row.uid for table in left.values() for row in table} == {row.uid for row in left["saga_sagas"]}


@pytest.mark.parametrize(("then", "state"), [(None, "committed"), (abort, "aborted")])
def test_a_pruned_id_sends_nothing_until_it_is_forgotten(shop, then, state):
    coordinator = shop.coordinator
    _, sent = shop.run("order", (shop.refund, "a"), (shop.send, "ada"), then=then, scope="eu")
    ledger = shop.ledger.copy()
    assert coordinator.prune(0) == (1, 0)
    for again in (
        lambda: shop.run("order", (shop.refund, "a"), scope="eu"),
        lambda: coordinator.resume("order").__enter__(),
        lambda: coordinator.receipt("order"),
        lambda: coordinator.commit("order"),
        lambda: coordinator.abort("order"),
        lambda: coordinator.report(sent.key, None),
        lambda: coordinator.retry(sent.key, by="ada"),
    ):
        with pytest.raises(Pruned, match=f"saga 'order' was {state}, and its history has since been pruned") as caught:
            again()
        assert pickle.loads(pickle.dumps(caught.value)).state == state
    with pytest.raises(Conflict, match="another scope"):  # another tenant must not take it for their own outcome
        shop.run("order", scope="us")
    assert (coordinator.recover(), shop.ledger) == (0, ledger)

    assert coordinator.prune(0, keep_ids=0) == (0, 1)
    with pytest.raises(NotFound, match="no operation with the key"):
        coordinator.report(sent.key, None)
    shop.run("order", (shop.refund, "a"), scope="eu")
    assert shop.ledger == [*ledger, "refund a"]


def test_a_business_key_outlives_its_saga_and_the_arguments_do_not(shop, store):
    shop.run("first", (shop.refund, "a", "private"), (shop.send, "private"), context={"who": "private"})
    shop.run("undone", (shop.refund, "b"), then=abort)
    assert shop.coordinator.prune(0) == (2, 0)
    assert "private" not in str(rows(store))
    shop.ledger.clear()

    (joined,) = shop.run("second", (shop.refund, "a", "private"))
    assert (joined.value, shop.coordinator.receipt("second").state) == (Decimal("9.50"), "committed")
    with pytest.raises(Conflict, match="pruned saga 'first', with other arguments"):
        shop.run("third", (shop.refund, "a", "other"))
    shop.run("fourth", (shop.refund, "a", "private"), then=abort)
    assert shop.ledger == []
    shop.run("fifth", (shop.refund, "b"))
    assert shop.ledger == ["refund b"]


@pytest.mark.parametrize("keep_ids", [DAY, 0])
@pytest.mark.parametrize(("decide", "state"), [("commit", "committed"), ("abort", "aborted")])
def test_a_joiner_still_learns_what_became_of_its_owner(shop, decide, state, keep_ids):
    coordinator = shop.coordinator
    for id in ("owner", "joiner"):
        shop.run(id, (shop.refund, "a"), then=suspend)
    getattr(coordinator, decide)("owner")
    assert coordinator.prune(0, keep_ids=keep_ids) == (1, 0)
    assert coordinator.commit("joiner").state == state
    assert shop.ledger.count("refund a") == 1
    assert coordinator.prune(0, keep_ids=0) == (1, 2)


@pytest.mark.parametrize("meanwhile", ["reported", "reported and taken in", "claimed", "pruned"])
def test_a_saga_that_changes_after_it_was_chosen_is_left_alone(shop, store, monkeypatch, meanwhile):
    coordinator, remove = shop.coordinator, pruning.remove
    (refunded,) = shop.run("order", (shop.refund, "a"))

    def overtaken(*arguments):
        monkeypatch.undo()
        if meanwhile == "claimed":
            assert store.claim("order", 600)
        elif meanwhile == "pruned":
            assert coordinator.prune(0) == (1, 0)
        else:
            coordinator.report(refunded.key, Decimal("9.50"))
            if meanwhile == "reported and taken in":
                assert coordinator.recover() == 1
        expected.update(rows(store))
        return remove(*arguments)

    expected = {}
    monkeypatch.setattr(pruning, "remove", overtaken)
    assert coordinator.prune(0) == (0, 0)
    assert rows(store) == expected


def test_what_was_under_way_when_a_saga_was_pruned_cannot_revive_it(shop, store, monkeypatch):
    coordinator, post = shop.coordinator, type(store).post
    (sent,) = shop.run("order", (shop.send, "ada"))
    last = store.load("order")

    def pruned_first(*arguments):
        assert coordinator.prune(0) == (1, 0)
        expected.update(rows(store))
        return post(*arguments)

    expected = {}
    monkeypatch.setattr(type(store), "post", pruned_first)
    with pytest.raises(Pruned):
        coordinator.report(sent.key, Rejected("bounced"))
    assert store.claim("order", 600) is None
    again = Write("order", last.uid, last.epoch, "committed", False, False, None, None, 0, 0.0, 99, last.seq, "[]")
    assert store.write([again]) == {}
    assert rows(store) == expected


def test_it_works_in_bounded_transactions(shop, monkeypatch):
    for name, value in {"WINDOW": 7, "BATCH": 3, "BATCH_ROWS": 24}.items():
        monkeypatch.setattr(pruning, name, value)
    for n in range(20):
        shop.run(f"order-{n}", *[(shop.send, "ada")] * (9 if n in (10, 11) else 1), then=suspend if n < 8 else None)
    store, sizes = shop.coordinator._runtime.store, []

    @event.listens_for(store.engine, "after_cursor_execute")
    def count(connection, cursor, statement, *_):
        if statement.startswith("DELETE FROM saga_history"):
            sizes.append(cursor.rowcount)

    assert shop.coordinator.prune(0, keep_ids=0) == (12, 12)
    assert len(sizes) >= 4
    assert max(sizes) <= 24
    with store.connection() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.sagas)) == 8


def test_ids_cannot_be_kept_for_less_than_their_sagas(shop, url, saga_command):
    shop.run("order")
    for words in (["--older-than", "1s", "--keep-ids", "0s"], ["--older-than", "2y"]):
        done = saga_command("prune", "--database", url, *words)
        assert done.exit_code == 2
        assert "cannot be shorter than --older-than" in done.stderr
    with pytest.raises(ValueError, match="cannot be shorter"):
        shop.coordinator.prune(1, keep_ids=0)
    assert whole(shop.coordinator, "order")
