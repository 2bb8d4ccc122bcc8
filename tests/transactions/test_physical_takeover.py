"""A physical call's result reaches its caller before the journal. Whoever takes over must not commit without it."""

from contextlib import suppress

import pytest

from saga import Aborted, Coordinator

from .shop import Shop, die


@pytest.fixture
def url(postgres_url):
    return postgres_url


def killed_with_its_result(url):
    shop = Shop(url)
    add = shop.tool()
    with Coordinator(url, shop.effects, background=False).saga("order", backout="physical"):
        add("a")
        die()


@pytest.fixture
def add(shop, url, children):
    assert children.run(killed_with_its_result, url) == -9
    shop.end_leases()
    return shop.tool()


def test_it_cannot_be_resumed(make, shop, add):
    with pytest.raises(Aborted, match="transaction ended with its owner"), make(shop.effects).resume("order"):
        add("b")
    assert shop.entries == []


def test_it_cannot_be_committed_from_outside(make, shop, add):
    assert (make(shop.effects).commit("order").state, shop.entries) == ("aborted", [])


def test_from_the_top_it_has_all_its_rows_or_none(make, shop, add):
    coordinator = make(shop.effects)
    with suppress(Aborted), coordinator.saga("order", backout="physical"):
        add("a")
        add("b")
    assert (coordinator.receipt("order").state, shop.entries) in [("committed", ["a", "b"]), ("aborted", [])]
