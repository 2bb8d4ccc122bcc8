"""Durations are seconds or a `timedelta`, everywhere."""

import math
from datetime import timedelta

Duration = float | timedelta


def seconds(value: Duration, name: str, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not math.isfinite(number) or number < 0 or (positive and number == 0):
        raise ValueError(f"{name} must be finite and {'above zero' if positive else 'not negative'}, not {value!r}")
    return float(number)
