"""python -m benchmarks.anomalies"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import temporal, timing
from benchmarks.postgres import find_server

from . import __doc__ as description
from . import api, report, run, scenarios
from .contestants import CONTESTANTS, lines
from .scenarios import OFFERS
from .worker import ANSWERS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.anomalies", description=description)
    add = parser.add_argument
    add("--only", nargs="+", choices=CONTESTANTS, metavar="NAME", help=f"of {', '.join(CONTESTANTS)}")
    add("--trials", type=timing.number(1), default=36, help="of each scenario, over its columns (default 36)")
    add("--seed", type=int, default=1)
    add("--columns-at-once", type=timing.number(1, most=len(OFFERS)), default=2, metavar="N")
    add("--timeout", type=timing.number(1, float), default=api.TIMEOUT, help="of leases and activities (default 30 s)")
    add("--out", type=Path, default=timing.RESULTS / "anomalies", help="a folder, with a file for each contestant")
    add("--resume", action="store_true", help="skip the contestants that have results there")
    add("--report", action="store_true", help="run nothing, and report the results in that folder")
    add("--no-plot", action="store_true")
    options = parser.parse_args(argv)
    return timing.status(lambda: _command(options))


def _command(options: argparse.Namespace) -> None:
    if not options.no_plot:
        timing.require("matplotlib", "pass --no-plot")
    if not options.report:
        done = _saved(options)[0] if options.resume else {}
        _run(_available([name for name in options.only or CONTESTANTS if name not in done]), options)
    results, others = _saved(options)
    if others:
        print(f"Left out, as they were run with another --seed or --trials: {', '.join(others)}", file=sys.stderr)
    if not results:
        raise timing.CannotRun(f"{options.out} has no results for --seed {options.seed} --trials {options.trials}")
    print(text := report.text(results))
    (options.out / "report.md").write_text(text + "\n")
    if not options.no_plot:
        report.plot(results, options.out / "anomalies.png")
    for name, result in results.items():
        _check(name, result)


def _saved(options: argparse.Namespace) -> tuple[report.Results, list[str]]:
    """The results for this seed and size, and the contestants that have others."""
    paths = {name: options.out / f"{name}.json" for name in CONTESTANTS}
    saved = {name: timing.load(path) for name, path in paths.items() if path.exists()}
    for name in (name for name, result in saved.items() if not {"cells", "seed", "trials"} <= result.keys()):
        raise timing.CannotRun(f"{paths[name]} does not hold this benchmark's results")
    results = {name: it for name, it in saved.items() if (it["seed"], it["trials"]) == (options.seed, options.trials)}
    return results, [name for name in saved if name not in results]


def _available(names: list[str]) -> list[str]:
    if temporal.find_binary() is None and (skipped := [name for name in names if CONTESTANTS[name].on_temporal]):
        print(f"Skipped: {', '.join(skipped)}. To run them, {temporal.HOW_TO_GET_ONE}", file=sys.stderr)
        names = [name for name in names if name not in skipped]
    for module in {module for name in names for module in CONTESTANTS[name].distributions}:
        timing.require(module, "choose other contestants with --only")
    return list(dict.fromkeys(names))


def _run(names: list[str], options: argparse.Namespace) -> None:
    if not names:
        return
    options.out.mkdir(parents=True, exist_ok=True)
    run.preload(names)
    with find_server({"fsync": False}) as server, run.side_by_side(options.columns_at_once) as pool:
        for name in names:
            began = time.monotonic()
            trials = [scenarios.trials(options.seed, offer, options.trials) for offer in OFFERS]
            cells = pool.map(partial(run.run, name, server=server, timeout=options.timeout), OFFERS, trials)
            result = {
                "cells": dict(zip(OFFERS, cells, strict=True)),
                "seconds": round(time.monotonic() - began),
                "seed": options.seed,
                "trials": options.trials,
                "timeout": options.timeout,
                "lines": lines(name),
                "versions": timing.versions(CONTESTANTS[name].distributions),
                "machine": timing.machine(server),
                "load": timing.load_average(),
            }
            timing.save(options.out / f"{name}.json", result)
            print(f"{name}: {sum(map(len, trials))} trials in {result['seconds']} s", file=sys.stderr)


def _check(name: str, result: dict[str, Any]) -> None:
    """Every contestant must work when nothing goes wrong, and we must keep our promise."""
    for error in report.total(result, "why", scenarios.SCENARIOS).keys() - ANSWERS:
        raise timing.WrongResult(f"{name} raised {error}, which no injected fault explains")
    for tally in report.tallies(result, ["control"]):
        for outcome in tally["seen"].keys() - {"finished"}:
            raise timing.WrongResult(f"{name} failed a trial that had no fault: {tally['seen'][outcome]}")
    for tally in report.tallies(result, [*report.FIXABLE, "irreversible"] if CONTESTANTS[name].promises else []):
        if "silent" in tally["seen"]:
            raise timing.WrongResult(f"{name} had a silent anomaly under true declarations: {tally['seen']['silent']}")


if __name__ == "__main__":
    timing.exit_with(main)
