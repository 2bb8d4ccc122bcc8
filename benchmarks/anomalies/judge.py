"""Verdicts, from the services' ledger alone. What each caller was told is a line in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.service import Entry
from saga.testing import Anomaly, History, Record, anomalies

from .api import IRREVERSIBLE, READ, STOCK, UNDO
from .scenarios import Order, Trial

TOLD = "told"
_FINAL = ("committed", "aborted")
_UNDONE = {undo: tool for tool, undo in UNDO.items()}

Outcome = Literal["finished", "gave up", "person", "silent"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    """`silent`: an anomaly in an order whose caller was told "committed" or "aborted". `person`: a caller was told
    neither. `gave up`: a clean abort of an order that no service turned down. `finished`: none of these."""
    anomalies: list[Anomaly]
    told: list[str]


def order_of(entry: Entry) -> str:
    return entry.intention.partition("/")[0]


def judge(trials: Iterable[Trial], ledger: Sequence[Entry]) -> dict[str, Verdict]:
    lines = defaultdict(list)
    for at, entry in enumerate(ledger):
        lines[order_of(entry)].append((at, entry))
    return {trial.id: _verdict(trial, lines) for trial in trials}


def _verdict(trial: Trial, lines: dict[str, list[tuple[int, Entry]]]) -> Verdict:
    records, histories = [], []
    for order in trial.orders:
        records += [_record(trial, order, at, entry) for at, entry in lines[order.id] if entry.tool != TOLD]
        at, told = next((at, entry.args[TOLD]) for at, entry in lines[order.id] if entry.tool == TOLD)
        wanted = [f"{order.id}/{step}" for step in order.steps if step != READ]
        histories.append(History(order.id, told, wanted, settled=at if told in _FINAL else None))
    found, states = anomalies(records, histories), {history.saga: history.state for history in histories}
    outcome: Outcome = "finished"
    if any(states[anomaly.saga] in _FINAL for anomaly in found):
        outcome = "silent"
    elif any(state not in _FINAL for state in states.values()):
        outcome = "person"
    elif any(order.can_commit and states[order.id] == "aborted" for order in trial.orders):
        outcome = "gave up"
    return Verdict(outcome, found, list(states.values()))


def _record(trial: Trial, order: Order, at: int, entry: Entry) -> Record:
    tool = entry.tool
    if tool == "reaction":
        return Record(at, order.id, entry.intention, "reaction")
    if tool in _UNDONE:
        return Record(at, order.id, f"{order.id}/{_UNDONE[tool]}", "undo")
    return Record(
        at,
        order.id,
        entry.intention,
        "read" if tool == READ else "do",
        partial=trial.scripts[entry.intention].reply == "partial",
        irreversible=tool in IRREVERSIBLE,
        resources=[order.item] if order.item and tool in (READ, *STOCK) else (),
    )
