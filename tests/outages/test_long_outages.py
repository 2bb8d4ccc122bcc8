"""What has no way back is tried until its service returns. The clock is the test kit's, so days take no time."""

from contextlib import suppress

import pytest

from saga import Absent, Call, Denied, NotSent, Pending, Retry, SagaError, effect
from saga.testing import TestCoordinator as Kit

HOUR, DAY = 3600, 86400


class Service:
    """Until `down` is cleared, each request raises the next of those errors, and has no effect."""

    def __init__(self, *down):
        self.down, self.tries, self.landed = list(down or [NotSent("connection refused")]), 0, []

    def take(self, key):
        self.tries += 1
        if self.down:
            raise self.down[self.tries % len(self.down)]
        self.landed.append(key)


def seat(service, **undo_terms):
    take = effect(lambda: None, name="take", idempotent=True)

    @take.compensate(**undo_terms)
    def give_back(call: Call, result: None) -> None:
        service.take(call.key)

    return take, give_back


def abort(coordinator, take):
    with suppress(LookupError), coordinator.saga("s"):
        take()
        raise LookupError


def outlasts(coordinator, service, waiting, settled):
    coordinator.advance(DAY)
    receipt = coordinator.receipt("s")
    assert (receipt.state, receipt.needs_attention) == (waiting, True)
    assert 50 < service.tries < 150
    service.down.clear()
    coordinator.advance(HOUR)
    receipt = coordinator.receipt("s")
    assert (receipt.state, receipt.needs_attention, len(service.landed)) == (settled, False, 1)


@pytest.mark.parametrize("terms", [{}, {"idempotent": HOUR}, {"retry": Retry(2, 5, 5), "wait": 0}], ids=str)
def test_an_undo_outlasts_an_outage(terms):
    take, _ = seat(service := Service(), **terms)
    with Kit([take]) as coordinator:
        abort(coordinator, take)
        coordinator.advance(HOUR)
        service.tries = 0
        outlasts(coordinator, service, "aborting", "aborted")


@pytest.mark.parametrize("keyed", [False, True])
def test_an_undo_outlasts_refusals_mixed_with_timeouts(keyed):
    service = Service(NotSent("connection refused"), TimeoutError())
    take, give_back = seat(service, idempotent=keyed)
    if not keyed:
        give_back.probe(settles_within=5)(lambda call: Absent())
    with Kit([take]) as coordinator:
        abort(coordinator, take)
        coordinator.advance(6 * HOUR)
        service.down.clear()
        coordinator.advance(HOUR)
        receipt = coordinator.receipt("s")
        assert (receipt.state, receipt.needs_attention, len(service.landed)) == ("aborted", False, 1)


def test_the_undo_of_a_discarded_branch_outlasts_an_outage():
    take, _ = seat(service := Service())
    with Kit([take]) as coordinator:
        with coordinator.saga("s") as s:
            with suppress(LookupError), s.branch("b"):
                take()
                raise LookupError
            s.commit_later(7 * DAY)
        outlasts(coordinator, service, "open", "committed")


@pytest.mark.parametrize("last", ["release", "confirm"])
def test_a_commit_past_its_point_of_no_return_outlasts_an_outage(last):
    service, wire = Service(), effect(lambda: None, name="wire")
    if last == "release":
        then = effect(lambda: service.take("mail"), name="mail", open_world=True)
    else:
        then, _ = seat(Service())
        then.confirm(lambda call, result: service.take(call.key))
    with Kit([wire, then]) as coordinator:
        with suppress(SagaError), coordinator.saga("s"):
            wire()
            then()
        outlasts(coordinator, service, "committing", "committed")


def test_a_commit_that_can_still_abort_does():
    service = Service()
    mail = effect(lambda: service.take("mail"), name="mail")
    with Kit([mail]) as coordinator:
        with suppress(SagaError), coordinator.saga("s"):
            mail()
        coordinator.advance(DAY)
        assert (coordinator.receipt("s").state, service.tries) == ("aborted", 25)


def test_an_undo_that_is_denied_is_left_to_a_person():
    take, _ = seat(service := Service(Denied("no such permission")))
    with Kit([take]) as coordinator:
        abort(coordinator, take)
        coordinator.advance(DAY)
        assert (coordinator.receipt("s").needs_attention, service.tries) == (True, 1)


def test_an_outage_does_not_use_up_the_life_of_a_key():
    take, give_back = seat(service := Service(), idempotent=2 * HOUR)
    with Kit([take]) as coordinator:
        abort(coordinator, take)
        coordinator.advance(DAY + HOUR)
        service.down.clear()
        coordinator.lose_request(give_back)
        coordinator.advance(2 * HOUR)
        assert (coordinator.receipt("s").state, len(service.landed)) == ("aborted", 1)


def test_an_undo_that_is_accepted_after_an_outage_has_not_been_open_too_long():
    service, take = Service(), effect(lambda: None, name="take", idempotent=True)

    @take.compensate
    def give_back(call, result):
        service.take(call.key)
        return Pending()

    give_back.probe(every=HOUR)(lambda call: Pending())
    with Kit([take]) as coordinator:
        abort(coordinator, take)
        coordinator.advance(DAY + HOUR)
        service.down.clear()
        coordinator.advance(HOUR)
        assert (len(service.landed), coordinator.receipt("s").needs_attention) == (1, False)
        coordinator.advance(DAY)
        assert coordinator.receipt("s").needs_attention
