"""The PostgreSQL that tests and benchmarks find or start for themselves."""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import psycopg
import pytest

from benchmarks import postgres
from benchmarks.postgres import Cluster, find_server, fresh_database

ROOT = Path(__file__).parent.parent
needs_binaries = pytest.mark.usefixtures("postgres_binaries")


def ask(url, query):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


def test_a_fresh_database_is_empty_and_is_dropped_under_its_clients(postgres_server):
    with fresh_database(postgres_server) as url:
        assert url.startswith("postgresql://")
        assert ask(url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 0
        lingering = psycopg.connect(url)
        name = lingering.info.dbname
    lingering.close()
    assert ask(postgres_server, f"SELECT count(*) FROM pg_database WHERE datname = '{name}'") == 0


@needs_binaries
def test_a_cluster_keeps_its_port_and_commits_through_a_crash():
    with Cluster({"work_mem": "7MB"}) as cluster:
        url = cluster.url
        expected = {"fsync": "on", "max_connections": "300", "listen_addresses": "127.0.0.1", "work_mem": "7MB"}
        assert {name: ask(url, f"SHOW {name}") for name in expected} == expected
        ask(url, "CREATE TABLE kept AS SELECT 42 AS answer")
        cluster.restart(immediate=True)
        assert "automatic recovery" in cluster.log()
        assert ask(url, "SELECT answer FROM kept") == 42
    assert not cluster.running
    assert not cluster.data_dir.exists()


@needs_binaries
def test_a_given_data_directory_outlives_the_cluster():
    with tempfile.TemporaryDirectory() as folder:
        with Cluster({"fsync": False}, data_dir=folder) as first:
            ask(first.url, "CREATE TABLE kept AS SELECT 42 AS answer")
        with Cluster({"fsync": False}, data_dir=folder) as second:
            assert ask(second.url, "SELECT answer FROM kept") == 42


@needs_binaries
def test_a_failed_start_shows_the_log_and_leaves_nothing():
    cluster = Cluster({"no_such_setting": 1})
    with pytest.raises(RuntimeError, match="no_such_setting"), cluster:
        pass
    assert not cluster.data_dir.exists()


@needs_binaries
def test_a_cluster_left_open_is_removed_at_exit():
    script = "from benchmarks.postgres import Cluster; c = Cluster(); c.start(); print(c.data_dir)"
    data_dir = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip()
    assert not Path(data_dir).exists()


def test_the_environment_comes_first_and_then_docker(monkeypatch):
    monkeypatch.setattr(postgres, "docker_runs", lambda: True)
    monkeypatch.setattr(postgres, "_container", lambda settings: nullcontext("the container"))
    monkeypatch.setenv(postgres.URL_VARIABLE, "postgresql+psycopg://me:p%40ss@db.invalid/x?options=-c%20jit%3Doff")
    with find_server() as url:
        assert url == "postgresql://me:p%40ss@db.invalid/x?options=-c%20jit%3Doff"
    monkeypatch.delenv(postgres.URL_VARIABLE)
    with find_server() as url:
        assert url == "the container"


@pytest.mark.parametrize(("ci", "status", "said"), [("", 0, "PostgreSQL tests NOT RUN: 1"), ("true", 1, "CI must run")])
def test_without_a_server_tests_skip_loudly_but_fail_in_ci(tmp_path, ci, status, said):
    (tmp_path / "test_it.py").write_text(
        "from benchmarks import postgres\n"
        "postgres.docker_runs = postgres.find_binaries = lambda: None\n"
        "def test_it(url): pass\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-n", "1", f"--basetemp={tmp_path / 'tmp'}"],
        cwd=tmp_path,
        env={**os.environ, "CI": ci, postgres.URL_VARIABLE: "", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout
    assert said in done.stdout
    assert postgres.URL_VARIABLE in done.stdout
    assert "1 passed" in done.stdout
