"""A short chaos run, and proof that its judge can fail."""

import re

import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.__main__ import main
from benchmarks.chaos.judge import judge
from benchmarks.chaos.plans import Plan, Settings, Step
from benchmarks.chaos.run import run
from benchmarks.service import Entry


def test_sagas_survive_every_kind_of_fault(postgres_binaries, tmp_path):
    settings = Settings(sagas=120, faults=len(faults.KINDS), callers=8, lease=1.0)
    with (tmp_path / "log").open("ab") as log:
        report = run(settings, log, print)
    assert report.violations == [], (tmp_path / "log").read_text()[-5000:]
    assert report.faults == dict.fromkeys(faults.KINDS, 1)
    assert not (report.lost or report.torn)
    assert report.connections and report.endings["killed"] and report.reruns
    assert all(report.outcomes[f"committed: {style}"] for style in ("compensating", "physical", "enqueued"))
    assert report.outcomes["aborted, as planned"] > 10


def test_false_contracts_fail_the_run(postgres_binaries, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.NamedTemporaryFile", lambda *_, **__: (tmp_path / "log").open("ab"))
    lies = [f"--lie={lie}" for lie in ("key", "undo", "reply", "settles_within")]
    assert main(["--sagas=60", "--faults=0", "--processes=1", "--slack=3", *lies]) == 1
    printed = capsys.readouterr().out
    for kind in ("duplicate", "lost", "left behind", "half done"):
        assert re.search(rf"^ +[1-9]\d*  {kind}:", printed, re.MULTILINE), printed


def verdict(history, journal, ending="commit", first="charge", **loss):
    """Two sagas, `a` and `b`, each of a charge, a hold and one coupon. `b` never began unless the journal has it."""
    plans = [
        Plan(id, (Step(first, f"{id}/c"), Step("hold", f"{id}/h"), Step("coupon", "k")), ending, "sync", False, {})
        for id in "ab"
    ]
    ledger = []
    for word in history.split():
        intention, _, state = word.partition("=")
        ledger.append(Entry(intention, intention.rpartition("/")[2], {"state": state}, None, None))
    return {violation.kind for violation in judge(plans, ledger, [], journal, **loss)}


WHOLE = "a/c/do a/h/do k/do a/h/confirm"


@pytest.mark.parametrize(
    ("history", "state", "expected"),
    [
        (f"{WHOLE} a/told=committed", "committed", set()),
        ("a/c/do k/do k/undo a/c/undo a/told=aborted", "aborted", set()),
        (f"k/do k/undo {WHOLE}", "committed", set()),
        (f"{WHOLE} a/h/confirm", "committed", {"duplicate"}),
        (f"{WHOLE} k/do", "committed", {"duplicate"}),
        ("a/c/do a/c/undo a/c/undo", "aborted", {"duplicate"}),
        (f"a/told=enqueued {WHOLE}", "committed", set()),
        ("a/told=enqueued", None, {"lost"}),
        ("a/told=committed", "aborted", {"lost"}),
        (f"{WHOLE} k/undo", "committed", {"lost"}),
        ("a/c/do a/h/do", "committed", {"lost", "half done"}),
        (f"{WHOLE} a/told=aborted", "committed", {"left behind"}),
        (WHOLE, None, {"left behind"}),
        ("k/do", "aborted", {"left behind"}),
        ("a/c/undo a/c/do", "aborted", {"out of order"}),
        ("a/c/do a/told=aborted a/c/undo", "aborted", {"out of order"}),
        (WHOLE, "committing", {"stuck"}),
        (WHOLE, "committed, flagged", {"stuck"}),
    ],
)
def test_the_judge_names_each_violation(history, state, expected):
    assert verdict(history, {"a": state} if state else {}) == expected


@pytest.mark.parametrize(
    ("first", "history", "state", "torn", "expected"),
    [
        ("charge", f"{WHOLE} a/told=committed a/c/do k/do", "committed", False, set()),
        ("charge", f"{WHOLE} a/told=committed", "aborted", False, set()),
        ("charge", "a/c/do", "committed", False, {"lost"}),
        ("charge", WHOLE, "committing", False, {"stuck"}),
        ("charge", "b/c/do", "aborted", False, {"left behind", "half done"}),
        ("debit", f"{WHOLE} a/c/do", "committed", False, {"duplicate"}),
        ("debit", f"{WHOLE} a/c/undo", "committed", False, {"lost"}),
        ("debit", WHOLE, "aborted", False, {"left behind"}),
        ("debit", WHOLE, "aborted", True, set()),
    ],
)
def test_a_saga_that_lost_commits_is_held_to_what_is_still_promised(first, history, state, torn, expected):
    assert verdict(history, {"a": state}, first=first, lost={"a"}, torn={"a"} if torn else ()) == expected


def test_only_a_saga_that_lost_commits_may_be_torn_and_none_may_release_without_a_decision():
    assert verdict("", {"a": "aborted"}, torn={"a"}) == {"stuck"}
    assert verdict("a/c/do", {"a": "aborted"}, "raise", "email", lost={"a"}) == {"wrongly committed"}


def test_a_plan_that_raised_must_not_take_effect():
    assert verdict(WHOLE, {"a": "committed"}, ending="raise") == {"wrongly committed"}


@pytest.mark.parametrize("option", ["--sagas=0", "--sagas=many", "--lease=nan", "--faults=-1", "--lie=other"])
def test_a_bad_option_is_refused_by_name(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err
