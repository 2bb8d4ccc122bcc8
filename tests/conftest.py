"""Fixtures that give a test an empty store, and coordinators on it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from benchmarks import postgres
from tests.missing import skip_or_fail

if TYPE_CHECKING:
    import saga

_SKIP_PREFIX = "needs PostgreSQL: "


def pytest_collection_finish() -> None:
    gc.freeze()  # a full collection of all that was imported stops every thread, which can cost a test its short lease


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # Read from the reports, since under xdist the skips happen in other processes.
    skips = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])]
    if count := sum(_SKIP_PREFIX in skip for skip in skips):
        terminalreporter.section(f"PostgreSQL tests NOT RUN: {count}", sep="!", yellow=True, bold=True)
        terminalreporter.line(f"To run them, {postgres.HOW_TO_GET_ONE}.")
        terminalreporter.line("Tests that restart the server need it installed.")


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[str]:
    """The URL of a server that tests share, so none may stop it. Its crash safety is not under test."""
    with ExitStack() as stack:
        try:
            server = stack.enter_context(postgres.find_server({"fsync": False}))
        except postgres.PostgresUnavailable as error:
            skip_or_fail(f"{_SKIP_PREFIX}{error}")
        yield server


@pytest.fixture(scope="session")
def postgres_binaries() -> Path:
    """Ask for this in a test that runs a `Cluster` of its own."""
    return postgres.find_binaries() or skip_or_fail(f"{_SKIP_PREFIX}its server programs are not installed")


@pytest.fixture
def postgres_url(postgres_server: str) -> Iterator[str]:
    """An empty database for this test alone."""
    with postgres.fresh_database(postgres_server) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def url(request: pytest.FixtureRequest, tmp_path: Path) -> str:
    """An empty store. The test runs once on each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'saga.db'}"
    return str(request.getfixturevalue("postgres_url"))


@pytest.fixture
def make(url: str) -> Iterator[Callable[..., saga.Coordinator]]:
    """Make coordinators that share one store and close with the test. Background recovery is off by default."""
    import saga

    with ExitStack() as stack:

        def factory(effects: Iterable[Any] = (), **options: Any) -> saga.Coordinator:
            coordinator = saga.Coordinator(url, effects=effects, **{"background": False, **options})
            stack.callback(coordinator.close)
            return coordinator

        yield factory
