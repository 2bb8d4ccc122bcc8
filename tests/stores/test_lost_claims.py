"""A failover can lose a claim, and then the next one has the same epoch. Only that one may write."""

from sqlalchemy import select, update

from saga.stores.fenced_write import Write
from saga.stores.schema import sagas


def test_an_owner_whose_claim_was_lost_can_neither_write_nor_commit_a_token(make):
    coordinator = make()
    store = coordinator._runtime.store
    with coordinator.saga("s") as s:
        s.suspend(3600)
    with store.transaction() as connection:
        replicated = connection.execute(select(sagas)).one()._asdict()
    lost = store.claim("s", 30)
    with store.transaction() as connection:
        connection.execute(update(sagas).values(replicated))
    owner = store.claim("s", 30)
    assert owner.epoch == lost.epoch

    def may_act(claim):
        with store.transaction() as connection:
            token = store.post_on(connection, claim.uid, [], claim.epoch, claim.write_no)
        row = "s", claim.uid, claim.epoch, "open", False, True, claim.due, None, 0, store.now()
        return token is not None, claim.uid in store.write([Write(*row, claim.write_no + 1, claim.seq, None)])

    assert [may_act(lost), may_act(owner), may_act(lost)] == [(False, False), (True, True), (False, False)]
