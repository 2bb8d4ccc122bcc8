"""python -m benchmarks.speed: time sagas against DBOS and LangGraph, on one PostgreSQL with fsync on."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import postgres, timing
from benchmarks.timing import number

from . import peers, report
from .bench import PEERS, Bench, Settings
from .isolation import PROCESSES
from .measures import MEASURES

# What every trial would otherwise import for itself.
_PRELOADED = ["benchmarks.speed.measures", "alembic.command", "sqlalchemy.dialects.postgresql", "networkx"]


def _parser() -> argparse.ArgumentParser:
    titles = (f"  {name:<16}{it.title.format(**asdict(Settings()))}" for name, it in MEASURES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__.partition(": ")[2],
        epilog="\n".join(["measures:", *titles]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    usual = [name for name, it in MEASURES.items() if it.by_default]
    add("--only", nargs="+", choices=MEASURES, default=usual, metavar="MEASURE", help="default: all but bloat")
    for option, kind, meaning in (
        ("scale", number(0, float, 10), "multiplies the counts of sagas, calls, waiters and rows, and the long waits"),
        ("seconds", number(0.01, float), "of one timed trial; the lesser measures take about half"),
        ("rounds", number(1), "of every contestant in turn; the longest measures take one"),
        ("callers", number(1, most=200), "threads or tasks, where there are many"),
        ("latency", number(0, float, 1000), "milliseconds added to a round trip, in the measure of that name"),
        ("limit", number(0.01, float, 86400), "seconds after which a trial is stopped; half for hand-over and wake"),
    ):
        default = getattr(Settings, option)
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
    PROCESSES.set_forkserver_preload([*_PRELOADED, *(name for peer in settings.peers for name in peers.MODULES[peer])])
    with postgres.Cluster() as cluster:  # the measures need a server to themselves, and its log
        bench = Bench(cluster, settings, partial(print, flush=True))
        setup = {
            "began": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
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
    loaded = {name: timing.load(path) for name in MEASURES if (path := out / f"{name}.json").exists()}
    saved = {name: result for name, result in loaded.items() if "began" in result}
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
