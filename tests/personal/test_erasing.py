from contextlib import suppress

import pytest

from saga import Conflict, InvalidCall, NotFound, Pruned, Rejected, effect

from .clinic import SECRET, Clinic, has_secret, raw


def shape(receipt):
    return receipt.state, [(it.effect, it.key, it.state, it.after, it.branch) for it in receipt.operations]


def admitted(coordinator, clinic, id="stay"):
    with coordinator.saga(id):
        return clinic.admit(SECRET).key


@pytest.mark.parametrize("sensitive", [False, True])
def test_no_table_holds_a_payload_afterwards_and_the_history_keeps_its_shape(make, url, saga_command, sensitive):
    clinic = Clinic(sensitive)
    coordinator = make(clinic.effects)
    before = {id: shape(coordinator.receipt(id)) for id in clinic.run(coordinator, url)}
    for id in before:
        assert has_secret(raw(url))
        make().erase(id, by="ops", why="request 17")
    assert not has_secret(raw(url))
    assert {id: shape(coordinator.receipt(id)) for id in before} == before
    assert "erased by ops" in saga_command("show", "stay", "--database", url).stdout
    assert saga_command("export", "--database", url).exit_code == 0
    assert coordinator.recover() == 0


def test_a_reader_of_what_another_saga_wrote_is_erased_too(make, url, clinic):
    coordinator = make(clinic.effects)
    for id, call in (("early", clinic.look_up), ("writer", clinic.admit), ("late", clinic.look_up)):
        with coordinator.saga(id) as s:
            call(SECRET)
            s.suspend(3600)
    for id in ("writer", "early", "late"):
        coordinator.abort(id) if id == "early" else coordinator.commit(id)
    coordinator.recover()
    for id in ("writer", "early", "late"):
        coordinator.erase(id)
    assert not has_secret(raw(url))


@pytest.mark.parametrize("steps", ["erase", "erase erase prune", "prune erase"])
def test_its_id_and_business_key_still_stop_a_repeat(make, url, clinic, steps):
    coordinator = make(clinic.effects)
    admitted(coordinator, clinic)
    for step in steps.split():
        coordinator.erase("stay") if step == "erase" else coordinator.prune(0)
    assert not has_secret(raw(url))
    with pytest.raises(Pruned):
        admitted(coordinator, clinic)
    with pytest.raises(Conflict, match="have been erased"):
        admitted(coordinator, clinic, "another")
    assert clinic.done == [f"admit {SECRET}"]


def test_a_saga_that_may_still_need_its_payloads_is_refused(make, clinic):
    coordinator = make(clinic.effects)
    with coordinator.saga("open") as s:
        clinic.admit("Ada")
        s.suspend(3600)
    coordinator.dispute(admitted(coordinator, clinic, "disputed"), by="ops", why="never came")
    for id in ("open", "disputed"):
        with pytest.raises(InvalidCall, match="Nothing was erased"):
            coordinator.erase(id)
    with pytest.raises(NotFound):
        coordinator.erase("nothing")
    coordinator.abort("open")
    assert clinic.done[-1] == "discharge Ada"


def test_a_late_success_after_erasure_is_flagged_and_never_undone_with_masks(make):
    undone = []

    @effect
    def book(name: str) -> str:
        raise Rejected("full")

    book.compensate(lambda call, result: undone.append(call.args))
    coordinator = make([book])
    with suppress(Rejected), coordinator.saga("trip") as s:
        book(SECRET)
    coordinator.erase("trip")
    coordinator.report(s.receipt.operations[0].key, "booked")
    coordinator.recover()
    receipt = coordinator.receipt("trip")
    assert (receipt.state, receipt.needs_attention, undone) == ("aborting", True, [])
    assert "erased" in receipt.operations[0].reason


def test_the_command_asks_first_and_takes_only_a_whole_saga(make, url, clinic, saga_command):
    coordinator = make(clinic.effects)
    key = admitted(coordinator, clinic)

    def erase(*words):
        return saga_command("erase", *words, "--by", "ops", "--database", url).exit_code

    assert [erase("stay"), erase(key, "--yes"), erase("nothing", "--yes")] == [2, 2, 1]
    coordinator.prune(0)
    assert has_secret(raw(url))  # a business key keeps its result
    assert erase("stay ", "--yes") == 0
    assert not has_secret(raw(url))


def test_a_report_that_comes_afterwards_brings_no_payload_back(make, url, clinic):
    coordinator = make(clinic.effects)
    key = admitted(coordinator, clinic)
    coordinator.erase("stay")
    coordinator.report(key, {"id": "chart-1", "name": SECRET})
    coordinator.report(key, Rejected(f"{SECRET} never came"))
    coordinator.recover()
    assert coordinator.receipt("stay").needs_attention
    assert not has_secret(raw(url))
