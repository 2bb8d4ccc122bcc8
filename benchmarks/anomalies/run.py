"""One contestant in one column: a life that is killed, a life that finishes, and the verdicts."""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import service as stand_in
from benchmarks import temporal, timing
from benchmarks.postgres import fresh_database

from .api import SETTLES
from .contestants import CONTESTANTS, Servers
from .judge import TOLD, Verdict, judge, order_of
from .scenarios import Trial
from .worker import Life, live

_PATIENCE = 240.0  # with no trial ending, beyond the waits that follow from the timeout
_PER_KILL = 100  # trials
_TRIES = 3
_PROCESSES = multiprocessing.get_context("forkserver")
_abandoned = threading.Event()

_Judged = tuple[dict[str, Verdict], set[str]]  # by trial, and the trials that were killed


class Stalled(timing.CannotRun):
    """The machine held a contestant up for so long that its verdicts might be the machine's doing."""


@contextmanager
def side_by_side(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for calls of `run`. After Ctrl-C or a failure, the others clean up and do not go on."""
    with ThreadPoolExecutor(count) as pool:
        try:
            yield pool
        except BaseException:
            _abandoned.set()
            pool.shutdown(cancel_futures=True)
            _abandoned.clear()
            raise


def preload(contestants: Iterable[str]) -> None:
    """Import the frameworks once, and not in each life."""
    modules = {module for name in contestants for module in CONTESTANTS[name].imports}
    _PROCESSES.set_forkserver_preload([live.__module__, *sorted(modules)])


def run(contestant: str, offer: str, trials: list[Trial], server: str, timeout: float) -> dict[str, dict[str, Any]]:
    """By scenario: the count of each outcome, of each anomaly and of kills, with an example of each outcome."""
    tallies: dict[str, dict[str, Any]] = defaultdict(
        lambda: {"outcomes": Counter(), "silent": Counter(), "flagged": 0, "killed": 0, "why": Counter(), "seen": {}}
    )
    for batch in _batches(trials):
        verdicts, killed = _undisturbed(partial(_run_batch, contestant, offer, batch, server, timeout))
        for trial in batch:
            verdict, tally = verdicts[trial.id], tallies[trial.scenario]
            tally["outcomes"][verdict.outcome] += 1
            tally["killed"] += trial.id in killed
            if verdict.outcome == "silent":
                tally["silent"].update({anomaly.code for anomaly in verdict.anomalies})
            else:
                tally["flagged"] += bool(verdict.anomalies)
            tally["why"].update(told.partition(":")[0] for told in verdict.told)
            example = {"trial": trial.id, "kill": trial.kill, "told": verdict.told}
            tally["seen"].setdefault(verdict.outcome, example | {"anomalies": [*map(repr, verdict.anomalies)]})
    return dict(tallies)


def _batches(trials: list[Trial]) -> Iterator[list[Trial]]:
    count = max(1, -(-sum(bool(trial.kill) for trial in trials) // _PER_KILL))
    ordered = sorted(trials, key=lambda trial: not trial.kill)
    return (ordered[n::count] for n in range(count))


def _undisturbed(batch: Callable[[], _Judged]) -> _Judged:
    """A batch that stalls is dropped before it is judged, so its verdicts have no say in that."""
    for _ in range(_TRIES - 1):
        try:
            return batch()
        except Stalled as error:
            print(f"Starting again: {error}", file=sys.stderr)
    return batch()


def _run_batch(contestant: str, offer: str, trials: list[Trial], server: str, timeout: float) -> _Judged:
    with ExitStack() as stack:
        service = stack.enter_context(stand_in.start())
        service.script({name: script for trial in trials for name, script in trial.scripts.items()})
        address = stack.enter_context(temporal.Server()).address if CONTESTANTS[contestant].on_temporal else ""
        servers = Servers(stack.enter_context(fresh_database(server)), address)
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        doomed = [trial for trial in trials if trial.kill]
        first = Life(contestant, offer, servers, service.port, log, timeout, doomed, doomed=True)
        killed = _live(first) if first.trials else set()
        time.sleep(SETTLES)  # a restart that outran the replica would defeat a peer's look-up
        ledger = service.ledger()
        told = {order_of(entry) for entry in ledger if entry.tool == TOLD}
        _live(replace(first, trials=trials, doomed=False, told=told, begun={*map(order_of, ledger)}))
        return judge(trials, service.ledger()), killed


def _live(life: Life) -> set[str]:
    """Run until each trial has ended or is frozen, then SIGKILL. Returns those that were frozen."""
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=live, args=(life, theirs))
    process.start()
    theirs.close()
    waiting, frozen = {trial.id for trial in life.trials}, set()
    try:
        heard = time.monotonic()
        while waiting:
            if _abandoned.is_set():
                raise timing.CannotRun("the run was abandoned")
            if not ours.poll(1):
                if time.monotonic() - heard > _PATIENCE + 4 * life.timeout:
                    raise _broken(life, f"gave no answer for {', '.join(sorted(waiting)[:5])}")
                continue
            (what, detail), heard = ours.recv(), time.monotonic()
            if what == "stalled":
                raise Stalled(
                    f"{life.contestant}, with {life.offer}, was held up for {detail}."
                    " The machine is too busy: wait, or raise --timeout"
                )
            if what == "error":
                print(f"{life.contestant} gave no answer to {detail[:300]}", file=sys.stderr)
            waiting.discard(detail)
            if what == "frozen":
                frozen.add(detail)
        time.sleep(SETTLES)  # for checkpoints that are written in the background, and anything sent after an answer
    except EOFError:
        raise _broken(life, "ended by itself") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    return frozen


def _broken(life: Life, what: str) -> timing.WrongResult:
    log = life.log.read_text(errors="replace")[-3000:] if life.log.exists() else ""
    return timing.WrongResult(f"{life.contestant}, with {life.offer}, {what}. Its log ends:\n{log}")
