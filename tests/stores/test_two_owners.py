"""A process that lost a lease may claim the saga again itself, so its writer can hold writes of both tenures."""

from contextlib import closing

import pytest

from saga.stores.connect import open_store
from saga.stores.journal import Journal
from saga.stores.writer import write_all


@pytest.mark.parametrize("stale_first", [True, False])
def test_a_former_owner_is_fenced_out_even_in_its_successors_batch(url, stale_first):
    with closing(open_store(url)) as store:
        store.prepare()
        former = Journal("a", "u", lease=-5)
        former.append({"e": "begun"})
        write_all(store, [former])
        claimed = store.claim("a", 600)
        successor = Journal("a", "u", 600, claimed.epoch, claimed.seq, claimed.due)
        successor.write_no = claimed.write_no
        former.append({"e": "stale"})
        successor.append({"e": "claimed"})

        write_all(store, [former, successor] if stale_first else [successor, former])

        assert (former.fenced, successor.fenced, successor.durable) == (True, False, 1)
        assert store.load("a").events == [{"e": "begun"}, {"e": "claimed"}]
