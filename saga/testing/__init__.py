"""Test your own sagas and contracts. See docs/testing.md."""

from ._anomalies import Anomaly, History, Record, anomalies
from ._clock import Clock
from ._contracts import BrokenContract, check_contract
from ._coordinator import TestCoordinator
from ._explore import Counterexample, explore
from ._faults import Crash
from ._histories import histories

__all__ = [
    "Anomaly", "BrokenContract", "Clock", "Counterexample", "Crash", "History", "Record", "TestCoordinator",
    "anomalies", "check_contract", "explore", "histories",
]  # fmt: skip
