"""What the durable engines' manuals leave to the user: a step that is safe to run again, and a safe order of steps."""

import time

from ..api import IRREVERSIBLE, KEYS, PAUSE, PROBE, PUBLIC, READ, SETTLES, Declined, NoAnswer, find, send


def attempt(tool, order):
    """Answers "done", "partial", "failed" or "unknown". It raises only if running it again is safe."""
    key = f"{order}/{tool}"
    if tool == READ:
        return send(tool, order)
    if PROBE and find(key) != "absent":
        return verify(key)
    try:
        reply = send(tool, order, key=key, tag=key)
    except Declined:
        return "failed"
    except NoAnswer:
        if not (KEYS or PROBE):
            return "unknown"
        time.sleep(0 if KEYS else SETTLES)  # the next attempt's look-up must be able to see this one
        raise
    if reply == "error":
        return "failed"
    if PROBE:
        return verify(key)
    if reply == "queued" and KEYS:
        raise NoAnswer("it is only queued")
    return "unknown" if reply == "queued" else reply


def verify(key):
    deadline = time.monotonic() + SETTLES
    while True:
        late, seen = time.monotonic() > deadline, find(key)
        if seen == "absent" and late:
            return "failed"
        if seen not in ("absent", "queued"):
            return seen
        time.sleep(PAUSE)


def safest_first(steps):
    return sorted(steps, key=lambda tool: (tool in PUBLIC, tool in IRREVERSIBLE))
