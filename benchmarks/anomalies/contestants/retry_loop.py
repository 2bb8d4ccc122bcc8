"""Each call is tried three times, and any 2xx is a success."""

import time
from contextlib import nullcontext

from ..api import PAUSE, NoAnswer, Unavailable, send


def call(tool, order):
    for attempts_left in (2, 1, 0):
        try:
            return send(tool, order)
        except (NoAnswer, Unavailable):
            if not attempts_left:
                raise
            time.sleep(PAUSE)


def run(order, steps, item):
    for tool in steps:
        call(tool, order)
    return "committed"


def serve(servers):
    return nullcontext(run)
