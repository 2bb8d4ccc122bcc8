"""HTTP's `Retry-After` header."""

import contextlib
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

_LONGEST_WAIT = 24 * 3600.0


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds, or a date, which is read by the server's own clock if it sent one."""

    def moment(text: str) -> float:
        parsed = parsedate_to_datetime(text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()

    value, now = headers.get("Retry-After", "").strip(), time.time()
    with contextlib.suppress(ValueError, OverflowError):
        now = moment(headers.get("Date", ""))
    try:
        wait = float(value) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) else moment(value) - now
    except (ValueError, OverflowError):
        return None
    return min(max(wait, 0.0), _LONGEST_WAIT)
