"""The anomalies benchmark: its judge, and a few trials of every contestant, with the real packages and real kills."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest

from benchmarks import postgres, service, temporal, timing
from benchmarks.anomalies import __main__ as command
from benchmarks.anomalies import contestants, report, run, scenarios
from benchmarks.anomalies.contestants import CONTESTANTS
from benchmarks.anomalies.judge import TOLD, judge
from benchmarks.anomalies.worker import ANSWERS
from benchmarks.service import Entry, Script

TIMEOUT = 10


def trial_of(scenario, offer="probe", kill=None):
    trial = next(trial for trial in scenarios.trials(1, offer, 1) if trial.scenario == scenario)
    trial.kill = kill
    return trial


@pytest.fixture(scope="module")
def everyone():
    missing = [name for name in ("dbos", "langgraph", "temporalio", "matplotlib") if find_spec(name) is None]
    if missing := missing + ["the temporal command"] * (temporal.find_binary() is None):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the peers need {', '.join(missing)}")
    run.preload(CONTESTANTS)
    return list(CONTESTANTS)


@pytest.mark.timeout(600)
def test_every_contestant_meets_a_kill_a_rival_and_a_false_success(everyone, postgres_server):
    trials = [trial_of("control", kill=("charge", "after")), trial_of("A7"), trial_of("dropped")]
    with run.side_by_side(6) as pool:
        cells = pool.map(lambda name: run.run(name, "probe", trials, postgres_server, TIMEOUT), reversed(everyone))
        cells = dict(zip(reversed(everyone), cells, strict=True))
    assert {name: cell["control"]["killed"] for name, cell in cells.items()} == dict.fromkeys(everyone, 1)

    def seen(scenario):
        return {name: [*cell[scenario]["outcomes"], *cell[scenario]["silent"]] for name, cell in cells.items()}

    careful = [name for name in everyone if name.endswith("-advised") or CONTESTANTS[name].promises]
    finished = dict.fromkeys(careful, ["finished"])  # noqa: RUF024
    assert seen("control") == {name: ["silent", "A1"] for name in everyone} | finished | {"saga": ["person"]}
    assert seen("dropped") == {name: ["silent", "A2"] for name in everyone} | finished
    assert {name: seen("A7")[name] for name in careful} == finished
    assert ["silent", "A7"] in seen("A7").values()  # a rival that the machine holds up misses its chance


@pytest.mark.timeout(600)
def test_with_neither_keys_nor_a_probe_careful_peers_send_at_most_once(everyone, postgres_server):
    trials = [trial_of("control", "neither", kill=("charge", "after")), trial_of("A2", "neither")]
    trials[1].scripts = {name: replace(it, faults=["unavailable"]) for name, it in trials[1].scripts.items()}
    for name in ("dbos-advised", "langgraph-advised"):
        cell = run.run(name, "neither", trials, postgres_server, TIMEOUT)
        assert (cell["control"]["outcomes"], cell["control"]["flagged"]) == ({"person": 1}, 0)
        assert cell["control"]["why"].keys() <= ANSWERS
        assert cell["A2"]["outcomes"] == {"finished": 1}  # what was not looked at is sent again


@pytest.mark.parametrize(("fault", "end", "landed"), [("queued", "done", 1), ("queued_then_failed", "failed", 0)])
def test_sending_a_queued_key_again_does_not_run_its_job(fault, end, landed):
    with service.start() as client:
        client.script({"pay": Script(faults=[fault], delay=0), "ship": Script(faults=[fault], delay=3600)})
        assert [client.write("pay", "charge", {}, key="a").status for _ in range(3)] == ["queued", end, end]
        assert len(client.ledger()) == landed
        assert [client.write("ship", "ship", {}, key="b", tag="b").status for _ in range(3)] == ["queued"] * 3
        assert client.find("b").status == "queued"


@pytest.mark.timeout(600)
def test_the_command_holds_us_to_our_promise_and_resumes(everyone, postgres_server, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv(postgres.URL_VARIABLE, postgres_server)
    options = [f"--out={tmp_path}", "--only", "saga-declared", "--trials=1", f"--timeout={TIMEOUT}"]
    assert command.main([*options, "--columns-at-once=4"]) == 0
    printed, result = capsys.readouterr().out, timing.load(tmp_path / "saga-declared.json")
    assert report.total(result, "outcomes", report.FIXABLE, ["both"]) == {"finished": 13}
    assert report.total(result, "outcomes", report.FIXABLE, ["neither"]).keys() == {"finished", "person"}
    assert report.total(result, "outcomes", ["irreversible"]) == {"person": 4}
    assert report.total(result, "silent", ["wrong"]) == {"A1": 1}
    assert (tmp_path / "anomalies.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(run, "run")
    options += ["--resume", "--no-plot"]
    assert command.main(options) == 0 and capsys.readouterr().out == printed
    for scenario, field, spoiled, complaint in [
        ("A1", "seen", {"silent": "a trial"}, "silent anomaly"),
        ("control", "seen", {"person": "a trial"}, "no fault"),
        ("A2", "why", {"PoolTimeout": 1}, "PoolTimeout"),
    ]:
        cell = result["cells"]["both"]
        cells = result["cells"] | {"both": cell | {scenario: cell[scenario] | {field: spoiled}}}
        timing.save(tmp_path / "saga-declared.json", result | {"cells": cells})
        assert command.main(options) == 1 and complaint in capsys.readouterr().err


def test_a_batch_that_stalls_is_never_judged(postgres_server, monkeypatch):
    monkeypatch.setattr(run, "_TRIES", 1)
    monkeypatch.setattr(run, "judge", None)
    with pytest.raises(run.Stalled, match="--timeout"):
        run.run("retry-loop", "probe", [trial_of("control")], postgres_server, timeout=0)


@pytest.mark.parametrize(
    ("scenario", "lines", "outcome", "codes"),
    [
        ("A8", "book cancel aborted", "finished", []),
        ("A8", "book aborted", "silent", ["A4"]),
        ("A8", "book aborted cancel", "silent", ["A4"]),
        ("A8", "cancel aborted", "silent", ["A3"]),
        ("A8", "book post committed", "silent", ["A2"]),
        ("A8", "book post reaction retract cancel aborted", "silent", ["A8"]),
        ("A5", "book email cancel aborted", "silent", ["A4", "A5"]),
        ("A5", "book book NeedsPerson", "person", ["A1"]),
        ("control", "aborted", "gave up", []),
    ],
)
def test_the_judge_reads_only_the_ledger(scenario, lines, outcome, codes):
    trial = trial_of(scenario)

    def entry(word):
        tool = TOLD if word in ("committed", "aborted", "NeedsPerson") else word
        return Entry(f"{trial.id}/{'post' if word == 'reaction' else tool}", tool, {TOLD: word}, None, None)

    verdict = judge([trial], [*map(entry, lines.split())])[trial.id]
    assert (verdict.outcome, [anomaly.code for anomaly in verdict.anomalies]) == (outcome, codes)


def test_trials_follow_from_their_seed():
    assert scenarios.trials(1, "both", 8) == scenarios.trials(1, "both", 8) != scenarios.trials(2, "both", 8)


def test_only_code_counts_as_a_line():
    assert contestants.count('"""Why."""\nfrom a import (\n    b,\n)\n\n# how\ndef f():\n    return b  # so\n') == 2


def test_a_report_without_results_names_the_place(tmp_path, capsys):
    assert command.main([f"--out={tmp_path}", "--report", "--no-plot"]) == 2
    assert str(tmp_path) in capsys.readouterr().err
