"""A journal with no `schema`, when the search path changes under it."""

import psycopg
import pytest

from saga import Coordinator, StoreError
from tests.journals import restore

pytestmark = pytest.mark.parametrize("url", ["postgres"], indirect=True)


@pytest.fixture
def order(url, world):
    mail = world.tool("mail")
    with psycopg.connect(url) as admin:
        admin.execute("CREATE SCHEMA app; CREATE SCHEMA other")

    def order(path, **options):
        database = f"{url}?options=-csearch_path%3D{path}"
        with Coordinator(database, [mail], background=False, **options) as coordinator, coordinator.saga("order"):
            mail()
        return world.ledger

    return order


@pytest.mark.parametrize(("first", "then"), [("public", "app"), ("app", "public")])
def test_no_second_journal_is_made_by_accident(order, first, then):
    order(first)
    with pytest.raises(StoreError, match=f"Pass schema='{first}' to use it, or schema='{then}'"):
        order(then)
    assert order(then, schema=first) == order(f"{then},{first}") == ["mail"]
    assert order(then, schema=then) == ["mail", "mail"]


def test_journals_that_are_apart_on_purpose_are_made(order):
    order("public", schema="other")
    assert order("public") == ["mail"] * 2


def test_a_released_journal_is_upgraded_where_it_is(order, url):
    restore(url)
    order("app,public")
    with psycopg.connect(url) as admin:
        assert admin.execute("SELECT relname FROM pg_class WHERE relnamespace = 'app'::regnamespace").fetchall() == []


def test_a_post_finds_it_further_along_the_path(order, url):
    order("public")
    with Coordinator(f"{url}?options=-csearch_path%3Dapp,public", background=False) as coordinator:
        coordinator.dispute(coordinator.receipt("order").operations[0].key, by="ops", why="it bounced")
        assert coordinator.receipt("order").needs_attention
