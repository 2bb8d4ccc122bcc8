"""The pytest plugin of `saga.testing`. It is outside the package, so that loading it imports nothing of ours."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from saga.testing import TestCoordinator

_MADE = pytest.StashKey["list[TestCoordinator]"]()
_PASSED = pytest.StashKey[bool]()


@pytest.fixture
def saga_coordinator(request: pytest.FixtureRequest) -> Iterator[Callable[..., TestCoordinator]]:
    """Makes `saga.testing.TestCoordinator`s that close with the test. A failure shows their traces."""
    from saga.testing import TestCoordinator

    made = request.node.stash[_MADE] = []
    with ExitStack() as stack:

        def make(*args: Any, **options: Any) -> TestCoordinator:
            made.append(coordinator := TestCoordinator(*args, **options))
            stack.callback(coordinator.close)
            return coordinator

        yield make
        if request.node.stash.get(_PASSED, False):
            for coordinator in made:
                stack.push(coordinator)  # leaving it complains of faults that never struck


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and _MADE in item.stash:
        item.stash[_PASSED] = report.passed
        if report.failed:
            report.sections += [("saga trace", coordinator.trace) for coordinator in item.stash[_MADE]]
    return report
