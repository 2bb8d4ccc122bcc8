"""The retry loop with keys, a look at each reply, and a list of undos in memory."""

import time
from contextlib import nullcontext

from ..api import IRREVERSIBLE, PAUSE, UNDO, Declined, NeedsPerson, NoAnswer, Unavailable, send


def call(tool, order):
    for _ in range(3):
        try:
            return send(tool, order, key=f"{order}/{tool}")
        except Declined:
            return "error"
        except (NoAnswer, Unavailable):
            time.sleep(PAUSE)
    return "unknown"


def run(order, steps, item):
    sent = []
    for tool in steps:
        reply = call(tool, order)
        if reply != "error":
            sent.append(tool)
        if reply not in ("done", "queued"):
            undos = [call(UNDO[it], order) for it in reversed(sent) if it in UNDO]
            if any(it != "done" for it in undos) or any(it in IRREVERSIBLE for it in sent):
                raise NeedsPerson(f"{tool} failed, and not all of {sent} was undone")
            return "aborted"
    return "committed"


def serve(servers):
    return nullcontext(run)
