"""python -m benchmarks.backout: compare physical backout with compensation, over contention and step length."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import postgres, timing
from benchmarks.timing import number

from . import report, shop
from .run import Settings, run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.backout",
        description=__doc__.partition(": ")[2],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--products", type=number(shop.CART), nargs="+", default=Settings.products, help="fewer means more contention")
    add("--steps", type=number(0, float), nargs="+", default=Settings.steps, help="ms between reserving and paying")
    add("--callers", type=number(1, most=128), default=Settings.callers, help="threads")
    add("--declined", type=number(0, float, 1), default=Settings.declined, help="the share of payments that fail")
    add("--seconds", type=number(0.01, float), default=Settings.seconds, help="of one mode in one cell")
    add("--rounds", type=number(1), default=Settings.rounds, help="over the whole grid")
    add("--seed", type=int, default=Settings.seed, help="of the carts")
    add("--out", type=Path, default=timing.RESULTS, help="the folder for backout.json and backout.png")
    add("--report", action="store_true", help="run nothing, and report the results saved in that folder")
    add("--no-plot", action="store_true", help="do without matplotlib")
    return parser


def _command(out: Path, only_report: bool, plots: bool, settings: Settings) -> None:
    saved, picture = out / "backout.json", out / "backout.png"
    if plots:
        timing.require("matplotlib", "pass --no-plot")
    if not only_report:
        out.mkdir(parents=True, exist_ok=True)
        with postgres.find_server() as server, postgres.fresh_database(server) as url:
            timing.save(saved, run(url, settings, partial(print, flush=True)))
    results = timing.load(saved)
    print(f"\n{report.text(results)}\n\nResults: {saved}")
    if plots:
        report.plot(results, picture)
        print(f"Plot: {picture}")


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    given["products"] = tuple(sorted(set(given["products"]), reverse=True))
    given["steps"] = tuple(sorted(set(given["steps"])))
    options = given.pop("out"), given.pop("report"), not given.pop("no_plot")
    return timing.status(partial(_command, *options, Settings(**given)))


if __name__ == "__main__":
    timing.exit_with(main)
