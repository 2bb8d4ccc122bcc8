"""The baseline: a retry loop that is given all that the sagas are given, apart from a journal."""

from __future__ import annotations

import random
import time
import uuid

from benchmarks.service import Answer, Client, NoAnswer, Unavailable

from .scenario import ATTEMPTS, BACKOFF, SETTLES_WITHIN, WAIT, Report, Scenario
from .trajectories import Recorded, Turn, is_error


def play(scenario: Scenario, service: Client, turn: Turn) -> Report:
    report = Report(turn)
    for call in turn.calls:
        if not call.is_write:
            service.read(call.intention)
        elif (answer := _write(scenario, service, call)) is None:
            report.ending, report.reason = "left", f"{call.tool} got no final answer"
        elif answer.status == "failed" or is_error(answer.reply):
            report.not_done.add(call.intention)
        else:
            report.done.add(call.intention)
    return report


def _write(scenario: Scenario, service: Client, call: Recorded) -> Answer | None:
    token = uuid.uuid4().hex  # one for all attempts
    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(BACKOFF * 2 ** (attempt - 1) * random.uniform(0.5, 1))
        try:
            answer = scenario.send(service, call, call.args, token)
        except Unavailable:
            continue
        except NoAnswer:
            if not scenario.probes:
                continue
            time.sleep(SETTLES_WITHIN)
            answer = service.find(token)
            if answer.status == "absent":
                continue
        return _poll(service, token) if answer.status == "queued" and scenario.probes else answer
    return None


def _poll(service: Client, token: str) -> Answer | None:
    deadline = time.monotonic() + WAIT
    while time.monotonic() < deadline:
        if (answer := service.find(token)).status in ("done", "failed"):
            return answer
        time.sleep(BACKOFF)
    return None
