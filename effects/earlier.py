"""What a ready-made effect is told of the attempts before a call, as `call._earlier`."""

from typing import NamedTuple


class Earlier(NamedTuple):
    """It comes from the journal, so it holds after a crash and in any process. Times are seconds before the call."""

    in_doubt: bool = False  # an attempt with this key may have had an effect
    first_sent: float = 0.0  # at most: when the first attempt with this key left
    last_landed: float = 0.0  # at least: when the effect's last attempt that may have landed ended, or else its first
    rests_on_timer: bool = False  # `Absent` would count now, though a re-send can still ask, or its bound is withdrawn
