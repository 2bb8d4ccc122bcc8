"""Staged transactional effects that are next to each other in the release order commit all or none."""

import pytest

from saga import Aborted, Coordinator, NotSent, Retry, Unsettled
from tests.settling.world import on_sqlite, raises, recovered
from tests.stores.servers import on_postgres

from .shop import CommitCutter, Shop, at_commit, die, once_committed, run


@pytest.mark.parametrize("async_caller", [False, True], ids=["sync", "async"])
def test_all_or_none(make, shop, async_caller):
    add, other = shop.tool(), shop.tool("other", is_async=True)
    undoable = shop.tool("undoable", undo=True, stageable=True)
    shop.after["bad"] = raises(ValueError("no stock"))
    coordinator = make(shop.effects)
    with pytest.raises(Aborted, match="no stock") as caught:
        run(coordinator.saga(), [(undoable, "a"), (add, "b"), (other, "bad"), (add, "c")], async_caller)
    assert (shop.runs, shop.entries, caught.value.receipt.residue) == (["a", "b", "bad"], [], [])
    assert {op.state for op in caught.value.receipt.operations} == {"failed"}
    run(coordinator.saga(), [(undoable, "a"), (add, "b"), (other, "c")], async_caller)
    assert shop.entries == ["a", "b", "c"]


def test_they_feed_each_other_and_are_tried_again_together(make, shop):
    @shop.declare()
    def create(call) -> dict[str, str]:
        return {"id": shop.write(call.connection, f"order {call.attempt}")}

    @shop.declare()
    def line(call, order: str) -> None:
        shop.write(call.connection, f"line of {order}")

    shop.after["line of order 1"] = raises(NotSent("later"))
    with make(shop.effects).saga() as s:
        order = create()
        line(order.ref("id"))
    assert shop.entries == ["line of order 2", "order 2"]
    assert (order.value, s.receipt.operations[1].args) == ({"id": "order 2"}, {"order": "order 2"})


@on_sqlite
def test_a_caller_who_waits_for_one_of_them_retries_the_first_although_its_wait_is_over(make, shop):
    hasty, patient = shop.tool("hasty", wait=0), shop.tool("patient", wait=5)
    shop.after["b"] = raises(NotSent("later"), times=1)
    run(make(shop.effects).saga(), [(hasty, "a"), (patient, "b")])
    assert (shop.runs, shop.entries) == (["a", "b"] * 2, ["a", "b"])


@on_sqlite
def test_they_run_out_of_attempts_together(make, shop):
    add = shop.tool(retry=Retry(attempts=2, backoff=0.001))
    shop.after["b"] = raises(NotSent("later"))
    with pytest.raises(Aborted):
        run(make(shop.effects).saga(), [(add, "a"), (add, "b")])
    assert (shop.runs, shop.entries) == (["a", "b"] * 2, [])


def killed(url, committed):
    shop = Shop(url)
    add, shop.after["b"] = shop.tool(), (once_committed if committed else at_commit)(die)
    with Coordinator(url, shop.effects, background=False).saga("order"):
        add(add("a")), add("b")


@pytest.mark.parametrize("committed", [False, True])
def test_across_a_crash(make, shop, url, children, committed):
    assert children.run(killed, url, committed) == -9
    assert shop.entries == ["a", "a", "b"] * committed
    shop.tool()
    shop.end_leases()
    recovered(make(shop.effects), "order", "committed")
    assert (len(shop.runs), shop.entries) == (0 if committed else 3, ["a", "a", "b"])


def test_they_stay_together_after_a_crash(make, shop, url, children):
    assert children.run(killed, url, False) == -9
    shop.tool()
    shop.after["a"] = lambda _: shop.runs.count("a") < 2 or 1 / 0
    shop.end_leases()
    recovered(make(shop.effects), "order", "aborted")
    assert shop.entries == []


@on_postgres
@pytest.mark.parametrize(("lose", "runs"), [("request", 2), ("reply", 1)])
def test_across_a_commit_cut_off(shop, url, lose, runs):
    add = shop.tool()
    with CommitCutter(url) as proxy, Coordinator(proxy.url, shop.effects, background=False) as coordinator:
        shop.after["b"] = lambda _: proxy.cuts or proxy.arm(lose)
        run(coordinator.saga(), [(add, "a"), (add, "b")])
    assert (proxy.cuts, shop.runs, shop.entries) == (1, ["a", "b"] * runs, ["a", "b"])


@pytest.fixture
def stuck(make, shop, world):
    """An outside call splits the releases in two groups, and the second fails. Gives its two keys."""
    add, wire = shop.tool(), world.tool("wire")
    shop.after["d"] = raises(ValueError("no stock"), times=1)
    with pytest.raises(Unsettled) as caught:
        calls = [(add, "a"), (add, "b"), (wire,), (add, "c"), (add, "d")]
        run(make([add, wire]).saga("order"), calls)
    receipt = caught.value.receipt
    assert (receipt.state, receipt.needs_attention) == ("committing", True)
    assert (shop.entries, world.ledger) == (["a", "b"], ["wire"])
    return make([add, wire]), *(op.key for op in receipt.operations[3:])


@pytest.mark.parametrize("which", [1, 2])
def test_retrying_one_retries_its_group(shop, stuck, which):
    stuck[0].retry(stuck[which], by="operator")
    assert not recovered(stuck[0], "order", "committed").needs_attention
    assert shop.entries == ["a", "b", "c", "d"]


def test_waiving_one_lets_the_rest_be_retried_without_it(shop, stuck):
    coordinator, innocent, culprit = stuck
    coordinator.waive(culprit, by="operator")
    coordinator.recover()
    assert (coordinator.receipt("order").state, shop.entries) == ("committing", ["a", "b"])
    coordinator.retry(innocent, by="operator")
    recovered(coordinator, "order", "committed")
    assert shop.entries == ["a", "b", "c"]


@on_sqlite
def test_an_open_world_effect_called_between_them_does_not_split_them(make, shop, world):
    add, mail = shop.tool(), world.tool("mail", open_world=True)
    shop.after["b"] = raises(ValueError("no stock"))
    with pytest.raises(Aborted):
        run(make([add, mail]).saga(), [(add, "a"), (mail,), (add, "b")])
    assert (shop.entries, world.requests) == ([], [])
