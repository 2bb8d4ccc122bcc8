"""Metrics as Prometheus scrapes them, and the alert rules over those very series."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import saga
from saga import Coordinator, Rejected, StoreError, Unresolved
from saga.stores import statistics
from saga.stores.store import Store
from tests.missing import skip_or_fail

from .watching import Watcher

RULES = Path(saga.__file__).parent / "otel" / "alerts.yml"


@pytest.fixture
def coordinator(make, bank, watcher):
    return make(bank.effects, telemetry=watcher.telemetry)


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(coordinator, seconds):
        now = coordinator._runtime.store.now
        monkeypatch.setattr(coordinator._runtime.store, "now", lambda: now() + seconds)

    return skip


def claims(watcher):
    found = (it for it in watcher.samples() if it.name == "saga_claims_total" and it.value)
    return {(it.labels["saga_source"], it.labels["saga_status"]): it.value for it in found}


def lose_a_wire(coordinator, bank):
    with pytest.raises(Unresolved) as raised, coordinator.saga():
        bank.wire()
    return raised.value.operation.key


def test_what_happens_is_counted_once_however_often_it_is_replayed(coordinator, bank, watcher):
    for _ in range(2):
        with coordinator.saga("order"):
            bank.charge(5)
    with suppress(Rejected), coordinator.saga():
        bank.charge(5)
        bank.charge(-1)
    assert [watcher.value("saga_settled_total", state=it) for it in ("committed", "aborted")] == [1, 1]
    assert watcher.value("saga_outcomes_total", effect="charge", call="do", outcome="done", via="reply") == 2
    assert watcher.value("saga_outcomes_total", outcome="rejected") == 1
    assert [watcher.value("saga_confirmation_duration_seconds_count", call=it) for it in ("do", "undo")] == [2, 1]


def test_the_time_to_confirmation_runs_from_the_first_attempt_of_any_owner(
    make, coordinator, bank, watcher, skip_ahead
):
    with make(bank.effects).saga() as s:
        key = s.start(bank.ship).key
        s.commit_later(7200)
    skip_ahead(coordinator, 1000)
    coordinator.report(key, "delivered")
    coordinator.recover()
    assert watcher.value("saga_confirmation_duration_seconds_sum", effect="ship") == pytest.approx(1050, abs=51)


def test_a_tools_false_success_is_an_unconfirmed_claim(coordinator, bank, watcher):
    with pytest.raises(Rejected), coordinator.saga():
        bank.book(True)
        bank.book(False)
    assert claims(watcher) == {("tool", "confirmed"): 1, ("tool", "unconfirmed"): 1}


@pytest.mark.parametrize(
    ("call", "stated", "expected"),
    [
        (None, [], None),
        (("charge", {"cents": 5}), [], ("implied", "confirmed")),
        (("mail", {}), [], ("implied", "confirmed")),
        (("charge", {"cents": -1}), [], ("implied", "unconfirmed")),
        (("ship", {}), [], ("implied", "premature")),
        (("charge", {"cents": 5}), ["charge"], ("stated", "confirmed")),
        (None, ["charge"], ("stated", "unconfirmed")),
        (("ship", {}), ["ship"], ("stated", "premature")),
        (("ship", {}), ["charge"], ("stated", "unconfirmed")),
    ],
)
@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_answers_claims_are_counted_by_how_they_stand(coordinator, watcher, call, stated, expected):
    turn = coordinator.turn("chat")
    if call:
        turn.invoke(*call)
    turn.finish("All done.", claims=stated)
    assert claims(watcher) == ({expected: 1} if expected else {})
    assert watcher.value("saga_answers_total") == 1


def test_the_gauges_see_what_other_processes_left(make, coordinator, bank, watcher, skip_ahead):
    def gauges():
        return [
            watcher.value(f"saga_{it}") for it in ("unknown", "unknown_age_seconds", "outbox_lag_seconds", "attention")
        ]

    other = make(bank.effects)
    assert gauges() == [0, 0, 0, 0]
    key = lose_a_wire(other, bank)
    with other.saga() as s:
        bank.mail()
        s.commit_later(7200)
    skip_ahead(coordinator, 1000)
    assert gauges() == [1, pytest.approx(1050, abs=51), pytest.approx(1050, abs=51), 1]
    other.resolve(key, Rejected("it never arrived"), by="ops")
    other.recover()
    assert gauges() == [0, 0, 0, 0]


def test_disputes_are_counted_by_source_and_stay_on_the_gauge_until_a_verdict(coordinator, bank, watcher):
    with coordinator.saga():
        doubted, missing, contradicted = (bank.charge(cents).key for cents in (1, 2, 3))
    del bank.books[missing]
    coordinator.dispute(doubted, by="ops", why="the customer says so")
    coordinator.report(contradicted, Rejected("charged back"))
    coordinator.audit()
    assert [watcher.value("saga_disputed", source=it) for it in ("person", "audit", "evidence")] == [1, 1, 1]
    coordinator.recover()
    for key in (doubted, missing, contradicted):
        coordinator.waive(key, by="ops")
    coordinator.recover()
    assert [watcher.value("saga_disputes_total", source=it) for it in ("person", "evidence")] == [1, 1]
    assert (watcher.value("saga_audit_mismatches_total"), watcher.value("saga_disputed")) == (1, 0)
    assert len(watcher.spans("probe charge")) == 3


def test_a_collection_reads_a_bounded_number_of_sagas_and_none_twice(coordinator, bank, watcher, monkeypatch):
    for _ in range(3):
        lose_a_wire(coordinator, bank)
    read, load_many = [], Store.load_many
    monkeypatch.setattr("saga.otel._gauges.MOST", 2)
    monkeypatch.setattr(Store, "load_many", lambda store, uids: read.extend(uids) or load_many(store, uids))
    scrapes = [{it.name: it.value for it in watcher.samples()} for _ in range(3)]
    assert [(it["saga_unknown"], it["saga_unread"]) for it in scrapes] == [(2, 1), (3, 0), (3, 0)]
    assert len(read) == 3


def test_a_journal_is_reported_once_while_a_coordinator_is_open_on_it(make, coordinator, bank, watcher):
    from saga.otel import OpenTelemetry

    second, quiet = make(telemetry=OpenTelemetry(meter_provider=watcher.meters)), Watcher(gauges=False)
    make(telemetry=quiet.telemetry)
    lose_a_wire(coordinator, bank)
    assert (watcher.value("saga_unknown"), quiet.value("saga_unknown")) == (1, None)
    coordinator.close()
    assert watcher.value("saga_unknown") == 1
    second.close()
    assert watcher.value("saga_unknown") is None


def promtool(*words):
    if not shutil.which("promtool"):
        skip_or_fail("needs promtool, which comes with Prometheus")
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def history(before, after):
    """Twenty minutes of one scrape and an hour of the next. A series that is new begins there."""

    def series(samples):
        labelled = ((it, ",".join(f"{k}={json.dumps(v)}" for k, v in sorted(it.labels.items()))) for it in samples)
        return {f"{it.name}{{{labels}}}": it.value for it, labels in labelled if it.name.startswith("saga_")}

    old, new = series(before), series(after)
    return [
        {"series": name, "values": " ".join([f"{old[name]:f}" if name in old else "_"] * 20 + [later] * 60)}
        for name, later in ((name, f"{new[name]:f}" if name in new else "stale") for name in old | new)
    ]


def firing(minute, *alerts):
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
    return {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": expected,
    }


def test_each_alert_fires_on_what_is_really_exported_and_on_nothing_else(tmp_path, bank, skip_ahead, monkeypatch):
    def healthy(coordinator):
        turn = coordinator.turn("chat")
        turn.invoke("book", {"honestly": True})
        turn.finish("Booked.", claims=["book"])

    def honest_failure(coordinator):
        turn = coordinator.turn("other")
        turn.invoke("charge", {"cents": -1})
        turn.finish("That did not work.")

    def false_claims(count):
        return lambda coordinator: [coordinator.turn(str(n)).finish("Paid.", claims=["charge"]) for n in range(count)]

    def early_claim(coordinator):
        turn = coordinator.turn("other")
        turn.invoke("ship")
        turn.finish("Shipped.", claims=["ship"])

    def mismatch(coordinator):
        bank.books.clear()
        coordinator.audit()
        coordinator.recover()

    def old_unknown(coordinator):
        lose_a_wire(coordinator, bank)
        skip_ahead(coordinator, 1000)

    def no_worker(coordinator):
        with coordinator.saga() as s:
            bank.mail()
            s.commit_later(7200)
        skip_ahead(coordinator, 100)

    def outage(coordinator):
        def down(store):
            raise StoreError("down")

        monkeypatch.setattr(statistics, "longest_due", down)

    unconfirmed, attention, rate = "SagaClaimWithoutConfirmation", "SagaNeedsAttention", "SagaUnconfirmedClaimRateHigh"
    cases = [  # what happens at minute 20, what fires at minute 28, and what at minute 45
        (healthy, [], []),
        (honest_failure, [], []),
        (false_claims(1), [unconfirmed], []),
        (false_claims(25), [unconfirmed, rate], [rate]),
        (early_claim, ["SagaClaimBeforeTerminalStatus"], []),
        (mismatch, ["SagaAuditMismatch"], ["SagaAuditMismatch", attention]),
        (old_unknown, ["SagaOutcomeUnknown"], ["SagaOutcomeUnknown", attention]),
        (no_worker, ["SagaOutboxLag"], ["SagaOutboxLag"]),
        (outage, ["SagaJournalDown"], ["SagaJournalDown"]),
    ]
    tests = []
    for n, (happen, soon, later) in enumerate(cases):
        watcher, url = Watcher(), f"sqlite:///{tmp_path}/{n}.db"
        with Coordinator(url, bank.effects, background=False, telemetry=watcher.telemetry) as coordinator:
            healthy(coordinator)
            before = watcher.samples()
            happen(coordinator)
            after = watcher.samples()
        checks = [firing(19), firing(28, *soon), firing(45, *later)]
        tests.append({"name": str(n), "input_series": history(before, after), "promql_expr_test": checks})
        if soon == [unconfirmed]:  # the process is first scraped after the claim
            tests.append({**tests[-1], "name": "new series", "input_series": history([], after)})
    tested = {alert for _, soon, later in cases for alert in soon + later}
    assert tested == set(re.findall(r"alert: (\w+)", RULES.read_text()))
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [{"interval": "1m", **it} for it in tests]})
    )
    promtool("test", "rules", str(tmp_path / "test.yml"))
