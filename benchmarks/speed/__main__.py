"""python -m benchmarks.speed: time sagas against DBOS, LangGraph and bare appends, on one PostgreSQL with fsync on."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import postgres, timing
from benchmarks.timing import number

from . import report
from .bench import PEERS, SERVER, Bench, Settings
from .measures import MEASURES


def _parser() -> argparse.ArgumentParser:
    titles = (f"  {name:<16}{it.title.format(**asdict(Settings()))}" for name, it in MEASURES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__.partition(": ")[2],
        epilog="\n".join(["measures:", *titles]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=MEASURES, default=list(MEASURES), metavar="MEASURE", help="default: all")
    for option, kind, meaning in (
        ("scale", number(0, float, 10), "multiplies the counts of sagas, steps and rows, and the long waits"),
        ("seconds", number(0.01, float), "of one timed trial"),
        ("rounds", number(1), "of every contestant in turn; the longest measures take fewer"),
        ("callers", number(1, most=200), "threads or tasks, where there are many"),
        ("commit-delay", number(1, most=100_000), "microseconds, for the slow measures"),
    ):
        default = getattr(Settings, option.replace("-", "_"))
        add(f"--{option}", type=kind, default=default, help=f"{meaning} (default {default:g})")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: both. With no name, neither")
    add("--out", type=Path, default=timing.RESULTS / "speed", help="a measure replaces its own file here (%(default)s)")
    add("--report", action="store_true", help="run nothing, and report the results saved in that folder")
    add("--no-plot", action="store_true", help="do without matplotlib")
    return parser


def _run(names: Sequence[str], settings: Settings, out: Path) -> None:
    for peer in settings.peers:
        timing.require(peer, "leave it out with --peers")
    out.mkdir(parents=True, exist_ok=True)
    # The measures need a server to themselves, with its log and pg_stat_statements.
    with postgres.Cluster(SERVER) as cluster:
        bench = Bench(cluster, settings, partial(print, flush=True))
        setup = {
            "machine": timing.machine(cluster.url),
            "versions": timing.versions(["staged-saga", "psycopg", *settings.peers]),
            "settings": asdict(settings),
        }
        for place, name in enumerate(names, 1):
            bench.say(f"[{place}/{len(names)}] {MEASURES[name].title.format(**asdict(settings))}")
            began = time.monotonic()
            samples = MEASURES[name].run(bench)
            timing.save(out / f"{name}.json", {**setup, "seconds": time.monotonic() - began, "samples": samples})


def _command(names: Sequence[str], out: Path, only_report: bool, plots: bool, settings: Settings) -> None:
    if plots:
        timing.require("matplotlib", "pass --no-plot")
    if not only_report:
        _run(names, settings, out)
    saved = {name: timing.load(path) for name in MEASURES if (path := out / f"{name}.json").exists()}
    if not (asked := {name: result for name, result in saved.items() if name in names}):
        raise timing.CannotRun(f"{out} holds no results of those measures. Run without --report first")
    (out / "report.md").write_text(report.text(saved), encoding="utf-8")
    print(f"\n{report.text(asked)}\nReport of all that is saved: {out / 'report.md'}")
    if plots:
        report.plot(saved, out / "speed.png")
        print(f"Plot: {out / 'speed.png'}")


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    options = list(dict.fromkeys(given.pop("only"))), given.pop("out"), given.pop("report"), not given.pop("no_plot")
    return timing.status(partial(_command, *options, Settings(**given)))


if __name__ == "__main__":
    timing.exit_with(main)
