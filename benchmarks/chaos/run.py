"""One run: sagas under faults, then quiet until all is settled, then the verdict."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import IO

from benchmarks import service as stand_in
from saga import Busy, Coordinator, NotFound, Receipt
from saga.stores.errors import Torn

from . import table
from .contracts import declare
from .faults import Faults
from .fleet import Fleet
from .judge import Violation, judge
from .plans import BLIND, Plan, Settings, plan
from .servers import Servers

_PROGRESS_EVERY = 10.0


@dataclass
class Report:
    seconds: float = 0.0
    faults: Counter[str] = field(default_factory=Counter)
    connections: int = 0
    service_faults: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)
    """How each run of a `with` block ended for its caller."""
    reruns: int = 0
    landed: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    for_a_person: dict[str, str] = field(default_factory=dict)
    """Why each saga needed one."""
    lost: set[str] = field(default_factory=set)
    """The sagas of which an asynchronous standby lacked a commit."""
    torn: set[str] = field(default_factory=set)
    harm: Counter[str] = field(default_factory=Counter)
    """What would be violations, had no commit been lost."""
    violations: list[Violation] = field(default_factory=list)


def run(settings: Settings, log: IO[bytes], progress: Callable[[str], None]) -> Report:
    """The processes write their warnings to `log`."""
    plans = [plan(settings, number) for number in range(settings.sagas)]
    report, began = Report(), time.monotonic()
    with ExitStack() as stack:
        servers = stack.enter_context(closing(Servers(synchronous=settings.standby == "sync")))
        servers.start()
        table.create(servers.url)
        service = stack.enter_context(stand_in.start())
        service.script({intention: script for work in plans for intention, script in work.scripts.items()})
        fleet = stack.enter_context(closing(Fleet(settings, plans, servers.url, service.port, log)))
        faults = Faults(settings, servers, fleet)
        _storm(settings, fleet, faults, progress)

        progress("faults are over; waiting for recovery")
        quiet = max(process.stopped_until for process in fleet.processes) + settings.slack
        time.sleep(max(quiet - time.monotonic(), 0))
        effects = declare(settings, service).values()
        coordinator = stack.enter_context(Coordinator(servers.url, effects, lease=settings.lease, background=False))
        report.for_a_person = _settle(settings, plans, fleet, coordinator, service)
        receipts = _receipts(coordinator, (work.id for work in plans))
        unread = _still_torn(coordinator, (work.id for work in plans if work.id not in receipts))
        ledger, report.service_faults = service.ledger(), service.injected()
        rows, locked = table.read(servers.url), servers.lock_holders()

    states = {id: f"{r.state}, flagged" if r.needs_attention else r.state for id, r in receipts.items()}
    report.lost, report.torn = servers.lost, {id for id, receipt in receipts.items() if receipt.torn}
    report.violations = judge(plans, ledger, rows, states, report.lost, report.torn)
    report.harm = Counter(it.kind for it in judge(plans, ledger, rows, states) if it not in report.violations)
    report.violations += [Violation("stuck", id, "it is torn") for id in unread]
    report.violations += [Violation("stuck", id, "it still has locks") for id in locked]
    report.violations += [Violation("error", *error) for error in fleet.errors]
    if unanswered := settings.sagas - fleet.finished:
        report.violations.append(Violation("stuck", "callers", f"{unanswered} sagas never got an answer"))
    report.outcomes = Counter(_outcome(work, receipts.get(work.id)) for work in plans)
    report.faults, report.connections, report.endings = faults.done, faults.connections, fleet.endings
    report.reruns = sum(runs > 1 for runs in fleet.runs.values())
    report.landed = sum(entry.tool != "told" for entry in ledger) + len(rows)
    report.seconds = time.monotonic() - began
    return report


def _storm(settings: Settings, fleet: Fleet, faults: Faults, progress: Callable[[str], None]) -> None:
    shown = moved = time.monotonic()
    while (fleet.finished < settings.sagas or faults.due) and time.monotonic() - moved < settings.patience:
        before = fleet.finished, len(faults.due)
        faults.inject()
        if fleet.begun or all(process.ready for process in fleet.processes):
            fleet.hand_out(faults.limit)
        fleet.listen(0.02)
        now = time.monotonic()
        if before != (fleet.finished, len(faults.due)):
            moved = now
        if now - shown > _PROGRESS_EVERY:
            shown = now
            progress(f"{fleet.finished:,} of {settings.sagas:,} sagas, {faults.done.total()} faults")


def _receipts(coordinator: Coordinator, ids: Iterable[str]) -> dict[str, Receipt]:
    receipts = {}
    for id in ids:
        with suppress(NotFound, Torn):  # its caller was killed, or had no database, before it began
            receipts[id] = coordinator.receipt(id)
    return receipts


def _still_torn(coordinator: Coordinator, ids: Iterable[str]) -> list[str]:
    torn = []
    for id in ids:
        try:
            with suppress(NotFound):
                coordinator.receipt(id)
        except Torn:
            torn.append(id)
    return torn


def _settle(
    settings: Settings, plans: list[Plan], fleet: Fleet, coordinator: Coordinator, service: stand_in.Client
) -> dict[str, str]:
    """Wait for the processes' own recovery. Stand in for a person only where the contract leaves no other way."""
    asked: dict[str, str] = {}
    waiting, moved = [work.id for work in plans], time.monotonic()
    while waiting and time.monotonic() - moved < settings.patience:
        fleet.listen(0.3)
        torn = _still_torn(coordinator, waiting) if settings.standby == "async" else []
        for id in torn:
            with suppress(Busy):  # its owner's lease has yet to run out
                coordinator.abort(id, "a promotion tore it", by="chaos")
        asked |= dict.fromkeys(torn, "it was torn")
        receipts = _receipts(coordinator, waiting)
        unsettled = [id for id, r in receipts.items() if r.needs_attention or r.state not in ("committed", "aborted")]
        unsettled += [id for id in torn if id not in receipts]
        if unsettled != waiting:
            waiting, moved = unsettled, time.monotonic()
        flagged = [(id, op) for id, receipt in receipts.items() for op in receipt.operations if op.needs_attention]
        blind = [(id, op) for id, op in flagged if op.effect == BLIND and op.state == "unknown"]
        landed = {entry.intention for entry in service.ledger()} if blind else set()
        for id, op in blind:
            if f"{op.args['subject']}/do" in landed:
                asked.setdefault(id, f"{BLIND} has no key and no probe; it had landed")
                coordinator.resolve(op.key, "ok", by="chaos", why="it is in the ledger")
            else:
                asked.setdefault(id, f"{BLIND} has no key and no probe; it had not landed")
                coordinator.retry(op.key, by="chaos", why="it is not in the ledger")
    return asked


def _outcome(work: Plan, receipt: Receipt | None) -> str:
    if receipt and receipt.state != "aborted":
        return f"{receipt.state}: {work.style}"
    if receipt and receipt.torn:
        return "closed, as it was torn"
    if not work.may_commit:
        return "aborted, as planned"
    if receipt is None:
        return "never began"
    return "aborted: " + re.sub(r"(raised \w+).*|, in saga '[^']*',| \(.*|(?<!failed):.*", r"\1", receipt.reason or "")
