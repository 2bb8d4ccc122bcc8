"""Test your own sagas and contracts. See docs/testing.md."""

from ._clock import Clock
from ._coordinator import TestCoordinator
from ._explore import Counterexample, Exploration, explore
from ._faults import Crash

__all__ = ["Clock", "Counterexample", "Crash", "Exploration", "TestCoordinator", "explore"]
