"""The timed benchmarks at tiny sizes: they do their work, notice when it is wrong, and report what they saved."""

import json
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psycopg
import pytest

from benchmarks import postgres, timing
from benchmarks.backout import __main__ as backout
from benchmarks.backout import run, shop
from benchmarks.proxy import Proxy
from benchmarks.speed import __main__ as speed
from benchmarks.speed import contention, growth, isolation, report, storage, throughput, trips, workers
from benchmarks.speed.bench import Bench, Settings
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


def test_the_proxy_counts_what_is_sent_together_once_and_leaves_out_a_stray_poll(postgres_url):
    with Proxy(postgres_url, latency=0.001) as proxy, psycopg.connect(proxy.url, autocommit=True) as db:

        def work(n):
            for _ in range(5 if n in (0, 9) else 2):
                db.execute("SELECT 1; SELECT 2")

        assert proxy.count(work) == 2
        before = proxy.round_trips
        assert db.execute("SELECT %s::text", ["x" * 3_000_000]).fetchone() == ("x" * 3_000_000,)
        assert proxy.round_trips == before + 1


@pytest.fixture
def inline(monkeypatch):
    """Trials that need only one process run in this one."""
    for module in (growth, storage, throughput, trips):
        monkeypatch.setattr(module, "isolated", lambda trial, *arguments, limit=None: trial(*arguments))


@pytest.fixture
def bench(postgres_url, monkeypatch):
    """Every size is 2, and all trials share one database."""
    isolation.PROCESSES.set_forkserver_preload([*speed._PRELOADED, "pytest"])
    monkeypatch.setattr(Bench, "database", lambda self: nullcontext(postgres_url))
    return Bench(None, Settings(scale=0, seconds=0.01, rounds=1, callers=2, latency=0.1, peers=()), print)


def test_speed_runs_without_peers_and_reports_again(postgres_binaries, inline, monkeypatch, tmp_path, capsys):
    cluster = postgres.Cluster
    monkeypatch.setattr(postgres, "Cluster", lambda: cluster({"fsync": False}))
    monkeypatch.setattr(storage, "_REPEATS", 1)
    where = [f"--out={tmp_path}", "--no-plot", "--only", "sqlite", "stored"]
    assert speed.main([*where, "--peers", "--scale=0", "--seconds=0.01", "--rounds=1", "--callers=2"]) == 0
    printed = capsys.readouterr().out
    assert list(timing.load(tmp_path / "sqlite.json")["samples"]) == ["steps", "order", "turn"]
    (plans,) = timing.load(tmp_path / "stored.json")["samples"]["plans"]
    assert any("SKIP LOCKED" in query["query"] for query in plans["queries"])
    assert speed.main([*where, "--report"]) == 0
    assert printed.endswith(again := capsys.readouterr().out)
    assert "| An order " in again and "With 2 settled sagas" in again and "Round trips" not in again


@pytest.mark.parametrize("measure", ["tasks", "latency", "others-threads", "long-turn", "branches", "long-saga"])
def test_a_measure_does_its_work_and_fills_its_table(measure, bench, inline):
    samples = speed.MEASURES[measure].run(bench)
    assert samples and all(next(iter(rounds[0].values())) > 0 for rounds in samples.values())
    samples["dbos"] = next(iter(samples.values()))
    assert "\n| " in report.text({measure: saved(samples)})


def test_round_trips_are_counted_with_commits(postgres_url):
    plain = trips.count(trips.THREE_CALLS["plain, no id"], postgres_url, 3)
    transactional = trips.count(trips.THREE_CALLS["transactional"], postgres_url, 3)
    assert 4 == plain["round trips"] < transactional["round trips"]
    assert plain["commits"] >= 4 and plain["WAL kB"] > 0  # other tests may share the server
    with pytest.raises(timing.WrongResult, match="steps that ran: found 3, expected 4"):
        trips.count(trips.THREE_CALLS["in a turn, resources"], postgres_url, 4)


def test_a_queue_is_served_across_processes(bench, postgres_url):
    assert contention.trial(postgres_url, waiters=3, processes=2, repeats=1, limit=60)["hand-over ms"] > 0


def test_a_queue_that_loses_a_waiter_fails(monkeypatch):
    monkeypatch.setattr(contention, "together", lambda works, limit: [1.0] * len(works))
    with pytest.raises(timing.WrongResult, match="to themselves: found 0"):
        contention.trial("", waiters=3, processes=1, repeats=1, limit=60)


def test_an_enqueued_call_is_timed_to_its_send_in_another_process(bench):
    (sample,) = workers.wake(bench)["worker"]
    assert 0 < sample["p50 ms"] <= sample["longest ms"]


def saved(samples):
    return {"began": "", "machine": "", "versions": {}, "settings": {}, "seconds": 1, "samples": samples}


def test_a_trial_past_its_limit_is_stopped_once_and_reported_so(bench):
    twice = Bench(None, Settings(rounds=2), print)
    samples = twice.rounds(["2000 in 1"], lambda _: isolation.isolated(time.sleep, 600, limit=0.05))
    assert len(samples["2000 in 1"]) == 1
    assert "| stopped after 0.05 s |" in report.text({"hand-over": saved(samples)})


def test_a_wrong_result_in_a_trials_process_fails_the_run(bench):
    with pytest.raises(timing.WrongResult, match="sums: found 1, expected 2"):
        isolation.isolated(timing.expect, "sums", 1, 2)


def test_a_contestant_that_skips_its_steps_fails():
    @contextmanager
    def lazy(url, callers):
        yield [lambda: None]

    with pytest.raises(timing.WrongResult, match="steps that ran: found 0"):
        throughput.threads_trial(lazy, "", 1, 0.01)


def test_a_sequential_scan_shows_even_if_only_one_run_has_it():
    def logged(node, buffers, **index):
        plan = {"Node Type": node, "Relation Name": "saga_sagas", "Shared Hit Blocks": buffers, "Shared Read Blocks": 1}
        return f"LOG:  duration: 2.5 ms  plan:\n\t{json.dumps({'Query Text': 'SELECT 1', 'Plan': plan | index})}\n"

    (query,) = storage.explained(logged("Seq Scan", 900) + logged("Index Scan", 3, **{"Index Name": "saga_sagas_uid"}))
    assert query["access"] == ["Index Scan on saga_sagas_uid", "Seq Scan on saga_sagas"]
    assert (query["runs"], query["buffers"]) == (2, 901)


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    def rounds(*rates):
        return [{"workflows/s": rate, "p99 ms": 1} for rate in rates]

    text = report.text({"one": saved({"order": rounds(10, 30, 900), "dbos": rounds(10, 5, 300)})})
    assert "| **3.0** (1.0 to 6.0) |" in next(line for line in text.splitlines() if "An order, over DBOS " in line)


def test_the_page_has_the_reports_tables():
    def outline(rows):
        return [rows[0], [row[0] for row in rows[1:]]]

    blocks = (Path(__file__).parents[1] / "docs/speed.md").read_text(encoding="utf-8").split("\n\n")
    tables = [[line for line in block.splitlines() if "---" not in line] for block in blocks if block.startswith("|")]
    on_page = [outline([[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]) for lines in tables]
    printed = [outline(table({})) for section in report.PAGE.values() for table in section]
    assert on_page[: len(printed)] == printed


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
