"""Audits and disputes flag a call. Neither sends anything."""

import json
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from saga import Absent, Coordinator, InvalidCall, NotFound, Partial, Pending, Rejected, effect


@pytest.fixture
def coordinator(make, bank):
    return make(bank.effects)


def charged(coordinator, bank, id=None):
    with coordinator.saga(id):
        return bank.charge(5).key


@pytest.mark.parametrize(
    ("record", "outcome"),
    [
        ("charged", "held"),
        (Absent(), "mismatch"),
        (Rejected("charged back"), "mismatch"),
        (Partial("half"), "mismatch"),
        (Pending(), "inconclusive"),
        (ConnectionError("down"), "inconclusive"),
    ],
    ids=lambda it: it if isinstance(it, str) else type(it).__name__,
)
@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_only_the_services_word_against_a_call_flags_it(coordinator, bank, record, outcome):
    key = charged(coordinator, bank, "order")
    bank.books[key] = record
    assert [(it.saga_id, it.key, it.outcome) for it in coordinator.audit().findings] == [("order", key, outcome)]
    coordinator.recover()
    receipt = coordinator.receipt("order")
    assert (receipt.state, receipt.needs_attention) == ("committed", outcome == "mismatch")
    assert ("not known whether" in str(receipt)) == (outcome == "mismatch")
    assert bank.sent == [key]


def test_a_mismatch_is_announced_once_and_a_waiver_ends_it(make, bank):
    heard = []
    coordinator = make(bank.effects, on_event=lambda event: heard.append(event.kind))
    key = charged(coordinator, bank, "order")
    bank.books.clear()
    for _ in range(2):
        assert len(coordinator.audit().mismatches) == 1
        coordinator.recover()
    assert heard.count("attention") == 1
    coordinator.waive(key, by="ops", why="the service archived it")
    coordinator.recover()
    assert not coordinator.audit().findings
    assert not coordinator.receipt("order").needs_attention


def test_what_was_undone_is_audited_by_its_undo(coordinator, bank):
    with suppress(Rejected), coordinator.saga():
        key = bank.charge(5).key
        bank.charge(-1)
    assert [(it.key, it.outcome) for it in coordinator.audit().findings] == [(f"{key}-undo", "held")]
    bank.books.clear()
    assert [it.effect for it in coordinator.audit().mismatches] == ["the undo of charge"]


def test_not_found_counts_only_past_a_bound(make):
    lagging, unbounded = (effect(name=name)(lambda: "done") for name in ("lagging", "unbounded"))
    lagging.probe(settles_within=3600)(lambda call: Absent())
    unbounded.probe(lambda call: Absent())
    coordinator = make([lagging, unbounded])
    with coordinator.saga():
        lagging()
        unbounded()
    assert [(it.effect, it.outcome) for it in coordinator.audit().findings] == [("unbounded", "inconclusive")]
    assert not coordinator.audit(settles_within=3600).findings
    assert [it.effect for it in coordinator.audit(settles_within=0).mismatches] == ["unbounded"]


def test_a_sample_is_spread_over_settled_sagas(coordinator, bank):
    with coordinator.saga("large"):
        for cents in range(10):
            bank.charge(cents)
    for id in "ab":
        charged(coordinator, bank, id)
    with coordinator.saga("open") as s:
        bank.charge(5)
        s.suspend(3600)
    assert sorted(it.saga_id for it in coordinator.audit(4).findings) == ["a", "b", "large", "large"]
    assert len(coordinator.audit(since=3600).findings) == 12
    assert not coordinator.audit(since=0).findings
    with pytest.raises(InvalidCall, match="whole number"):
        coordinator.audit(0)


@pytest.mark.parametrize(("found", "state"), [("charged", "confirmed"), (Rejected("it never arrived"), "failed")])
def test_a_dispute_stands_until_a_verdict(coordinator, bank, found, state):
    key = charged(coordinator, bank, "order")
    coordinator.dispute(key, by="ops", why="not on the statement")
    coordinator.recover()
    (entry,) = coordinator.receipt("order").operations
    assert (entry.needs_attention, entry.reason) == (True, "ops disputes it: not on the statement")
    with pytest.raises(InvalidCall, match="resolve or waive"):
        coordinator.retry(key, by="ops")
    coordinator.resolve(key, found, by="ops")
    coordinator.recover()
    receipt = coordinator.receipt("order")
    assert (receipt.needs_attention, receipt.operations[0].state, bank.sent) == (False, state, [key])


def test_a_dispute_needs_an_outcome_and_a_reason(coordinator, bank):
    with coordinator.saga("order") as s:
        paid, staged = bank.charge(5).key, bank.mail().key
        s.suspend(3600)
    with pytest.raises(InvalidCall, match="is staged; only a call that has an outcome"):
        coordinator.dispute(staged, by="ops", why="late")
    with pytest.raises(InvalidCall, match="give why"):
        coordinator.dispute(paid, by="ops", why=" ")
    with pytest.raises(NotFound):
        coordinator.dispute("nothing", by="ops", why="late")
    assert not coordinator.receipt("order").needs_attention


@pytest.fixture
def audit(saga_command, url, bank, monkeypatch):
    def run(*words):
        module = SimpleNamespace(coordinator=Coordinator(url, bank.effects, background=False))
        monkeypatch.setitem(sys.modules, "the_bank", module)
        with module.coordinator:
            return saga_command("audit", "the_bank:coordinator", *words)

    return run


def test_the_audit_command_fails_on_a_mismatch_or_when_it_could_check_nothing(audit, saga_command, url, make, bank):
    assert "there is no journal" in audit().stderr
    key = charged(make(bank.effects), bank, "order")
    done = audit("--sample", "5", "--since", "1d")
    assert (done.exit_code, done.stdout) == (0, "Read 1 saga and probed 1 call: 1 held, 0 not held, 0 inconclusive.\n")
    bank.books[key] = ConnectionError("\x1b[2Jdown")
    done = audit()
    assert (done.exit_code, "inconclusive: charge" in done.stdout, "\x1b" in done.stdout) == (1, True, False)
    bank.books.clear()
    done = audit("--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["mismatches"], report["findings"][0]["key"]) == (3, 1, key)
    assert "audit found that" in saga_command("attention", "--database", url).stdout
    assert [audit(*bad).exit_code for bad in (["--sample", "0"], ["--since", "7"])] == [2, 2]


def test_the_dispute_command_needs_only_the_database(saga_command, url, coordinator, bank):
    key = charged(coordinator, bank, "order")
    assert saga_command("dispute", key, "--why", " ", "--by", "ops", "--database", url).exit_code == 2
    done = saga_command("dispute", f" {key}\n", "--why", "not on the statement", "--by", "ops", "--database", url)
    assert (done.exit_code, "ops disputes charge, in saga 'order'" in done.stdout) == (0, True)
    assert "not on the statement" in saga_command("attention", "--database", url).stdout


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("recorded", "found", "outcome"),
    [
        ({"cents": 900, "status": "paid"}, {"cents": 1, "status": "paid"}, "inconclusive"),
        ({"cents": 900, "status": "paid"}, {"cents": 900, "status": "settled"}, "held"),
        (900, 1, "inconclusive"),
        (900, 900, "held"),
        ("receipt 1", "receipt 1, printed", "held"),
    ],
)
def test_a_record_with_another_amount_is_not_taken_to_hold(make, recorded, found, outcome):
    @effect
    def charge(cents: int):
        return recorded

    charge.probe(settles_within=0)(lambda call: found)
    coordinator = make([charge])
    with coordinator.saga():
        charge(900)
    assert [it.outcome for it in coordinator.audit().findings] == [outcome]
