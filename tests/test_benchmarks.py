"""The timed benchmarks at tiny sizes: they do their work, notice when it is wrong, and report what they saved."""

import json
from collections import Counter
from contextlib import contextmanager

import psycopg
import pytest

from benchmarks import postgres, timing
from benchmarks.backout import __main__ as backout
from benchmarks.backout import run, shop
from benchmarks.speed import __main__ as speed
from benchmarks.speed import contention, report, storage, throughput, workflow
from saga import Coordinator


def test_backout_runs_every_mode_and_reports_again_from_its_file(postgres_server, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv(postgres.URL_VARIABLE, postgres_server)
    where = [f"--out={tmp_path}", "--no-plot"]
    sizes = ["--products=20", "--steps=1", "--callers=4", "--declined=0.5", "--seconds=0.1", "--rounds=1"]
    assert backout.main(where + sizes) == 0
    printed = capsys.readouterr().out
    cells = timing.load(tmp_path / "backout.json")["cells"]
    assert [cell["mode"] for cell in cells] == list(run.MODES)
    assert all(cell["endings"]["committed"] and cell["endings"]["declined"] for cell in cells)
    assert backout.main([*where, "--report"]) == 0
    assert printed.endswith(again := capsys.readouterr().out) and "| 1 ms | 20 " in again


def test_the_audit_notices_each_broken_rule(postgres_url):
    with Coordinator(postgres_url, shop.EFFECTS) as coordinator, psycopg.connect(postgres_url, autocommit=True) as db:
        shop.restock(postgres_url, 2)
        told = [run.checkout(coordinator, run.MODES["compensation"], [0, 1], 1, 0).saga]
        assert shop.audit(postgres_url, told) == {}
        assert shop.audit(postgres_url, []) == {"orders that differ from what the caller was told": 1}
        for damage, rules in [
            ("UPDATE products SET stock = stock - 1", ["products"]),
            ("UPDATE customers SET balance = 1 WHERE id = 2", ["products", "customers"]),
            ("UPDATE orders SET payment = -1", ["products", "customers", "orders"]),
        ]:
            db.execute(damage)
            assert [rule.split()[0] for rule in shop.audit(postgres_url, told)] == rules


def test_a_missing_undo_fails_the_cell(postgres_url, monkeypatch):
    plain = shop.text
    monkeypatch.setattr(shop, "text", lambda sql: plain(sql.replace("stock + 1", "stock")))
    settings = run.Settings(callers=1, declined=1, seconds=0.01)
    with Coordinator(postgres_url, shop.EFFECTS) as coordinator, pytest.raises(timing.WrongResult, match="stock"):
        run.cell(coordinator, postgres_url, settings, "compensation", 2, 0, 0)


def test_speed_runs_without_peers(postgres_binaries, monkeypatch, tmp_path, capsys):
    """Between them, these measures use every kind of trial that is quick."""
    monkeypatch.setattr(throughput, "isolated", lambda trial, *arguments: trial(*arguments))  # saves the imports
    monkeypatch.setitem(speed.SERVER, "fsync", False)
    where = [f"--out={tmp_path}", "--no-plot", "--only", "tasks", "sqlite", "counts-one", "long", "plans"]
    assert speed.main([*where, "--peers", "--scale=0", "--seconds=0.05", "--rounds=1", "--callers=3"]) == 0
    printed = capsys.readouterr().out
    samples = {path.stem: timing.load(path)["samples"] for path in tmp_path.glob("*.json")}
    assert list(samples["tasks"]) == ["saga", "floor"]
    commits = {name: rounds[0]["commits/workflow"] for name, rounds in samples["counts-one"].items()}
    assert 6 <= commits["floor"] < 11 <= commits["saga, keyless"] and commits["saga"] >= 6
    assert samples["long"]["long"][0]["steps"] == 200
    queries = " ".join(query["query"] for query in samples["plans"]["saga"][0]["queries"])
    assert "jsonb_to_recordset" in queries and "SKIP LOCKED" in queries
    assert speed.main([*where, "--report"]) == 0
    assert printed.endswith(capsys.readouterr().out)


def test_contention_is_measured_and_notices_writers_that_do_not_take_turns(postgres_url, monkeypatch):
    assert contention.trial("1 shared, touches", postgres_url, 3, 0.05)["workflows"] >= 3
    monkeypatch.setattr(contention, "_steps", Counter({"item:0": 1}))  # as if another saga had made a step
    monkeypatch.setattr(contention, "_interleaved", workflow.Tally())
    with pytest.raises(timing.WrongResult, match="another saga"):
        contention.trial("1 shared", postgres_url, 1, 0.01)


def test_a_contestant_that_skips_its_steps_fails(monkeypatch):
    @contextmanager
    def lazy(url, callers):
        yield [lambda: None]

    monkeypatch.setitem(throughput._SYNC, "lazy", lazy)
    with pytest.raises(timing.WrongResult, match="steps that ran: found 0"):
        throughput.threads_trial("lazy", "", 1, 0.01)


def test_a_sequential_scan_shows_even_if_only_one_run_has_it():
    def logged(node, buffers, **index):
        plan = {"Node Type": node, "Relation Name": "saga_sagas", "Shared Hit Blocks": buffers, "Shared Read Blocks": 1}
        return f"LOG:  duration: 2.5 ms  plan:\n\t{json.dumps({'Query Text': 'SELECT 1', 'Plan': plan | index})}\n"

    (query,) = storage.explained(logged("Seq Scan", 900) + logged("Index Scan", 3, **{"Index Name": "saga_sagas_uid"}))
    assert query["access"] == ["Index Scan on saga_sagas_uid", "Seq Scan on saga_sagas"]
    assert (query["runs"], query["buffers"]) == (2, 901)


@pytest.mark.parametrize(
    ("measure", "figure", "ours", "verdict"),
    [
        ("one", "workflows/s", 24, "MISSED"),
        ("one", "workflows/s", 25, "met"),
        ("one", "workflows/s", 40, "aim met"),
        ("import", "import ms", 11, "MISSED"),
        ("import", "import ms", 10, "met"),
        ("import", "import ms", 5, "aim met"),
    ],
)
def test_a_verdict_follows_the_median_round(measure, figure, ours, verdict):
    samples = {"saga": [{figure: it} for it in (1, ours, 1000)], "dbos": [{figure: 10}] * 3}
    result = {"machine": "", "versions": {}, "settings": {"scale": 1}, "seconds": 1, "samples": samples}
    (row,) = (line for line in report.text({measure: result}).splitlines() if "saga / dbos" in line)
    assert row.split("|")[-2].strip() == verdict


@pytest.mark.parametrize(
    ("command", "option"),
    [(backout, "--products=1"), (backout, "--declined=10"), (speed, "--seconds=nan"), (speed, "--only=all")],
)
def test_a_bad_option_is_refused_by_name(command, option, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("command", [backout, speed])
@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_a_report_without_results_names_the_place(command, content, tmp_path, capsys):
    for name in ("backout.json", "one.json") if content else ():
        (tmp_path / name).write_text(content)
    assert command.main([f"--out={tmp_path}", "--report", "--no-plot"]) == 2
    assert str(tmp_path) in capsys.readouterr().err
