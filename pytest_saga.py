"""The pytest plugin of `saga.testing`.

Every pytest run loads it, so it lies outside the package, imports nothing of ours, and uses only what pytest 6 has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from saga.testing import TestCoordinator

_made: dict[pytest.Item, list[TestCoordinator]] = {}  # by the test that is using the fixture
_passed: set[pytest.Item] = set()


@pytest.fixture
def saga_coordinator(request: pytest.FixtureRequest) -> Iterator[Callable[..., TestCoordinator]]:
    """Makes `saga.testing.TestCoordinator`s that close with the test. A failure shows their traces."""
    from saga.testing import TestCoordinator

    made = _made[request.node] = []
    with ExitStack() as stack:

        def make(*args: Any, **options: Any) -> TestCoordinator:
            made.append(coordinator := TestCoordinator(*args, **options))
            stack.callback(coordinator.close)
            return coordinator

        yield make
        del _made[request.node]
        if request.node in _passed:
            _passed.remove(request.node)
            for coordinator in made:
                stack.push(coordinator)  # leaving it complains of faults that never struck


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.when == "call" and item in _made:
        if call.excinfo is None:
            _passed.add(item)
        else:
            item.add_report_section("call", "saga trace", "\n\n".join(it.trace for it in _made[item]))
