"""python -m benchmarks.chaos: run sagas under kills, stops and database faults, and judge them by an outside ledger."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from benchmarks.postgres import PostgresUnavailable

from .faults import KINDS
from .judge import VIOLATIONS
from .plans import LIES, Settings
from .run import Report, run

_SAGAS_PER_FAULT = 50
_EXAMPLES = 3


def _at_least(least: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number


def _parse(arguments: Sequence[str] | None) -> Settings:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("--sagas", type=_at_least(1), default=Settings.sagas, help="default %(default)s")
    add("--seed", type=int, default=Settings.seed, help="of the plans and the faults (default %(default)s)")
    add("--faults", type=_at_least(0), help=f"default: one for every {_SAGAS_PER_FAULT} sagas, and one of each kind")
    add("--processes", type=_at_least(1), default=Settings.processes, help="default %(default)s")
    add("--lease", type=_at_least(0.5, float), default=Settings.lease, help="in seconds (default %(default)s)")
    add(
        "--standby",
        choices=("sync", "async"),
        default=Settings.standby,
        help="with async, each promotion loses acknowledged commits (default %(default)s)",
    )
    add(
        "--slack",
        type=_at_least(0, float),
        default=Settings.slack,
        help="the longest that a busy machine holds up a process, in seconds (default %(default)s)",
    )
    add(
        "--lie",
        dest="lies",
        action="append",
        choices=LIES,
        default=[],
        help="make a contract false, to see the judge fail. " + "; ".join(f"{k}: {v}" for k, v in LIES.items()),
    )
    given = vars(parser.parse_args(arguments))
    if given["faults"] is None:
        given["faults"] = max(given["sagas"] // _SAGAS_PER_FAULT, len(KINDS))
    return Settings(**{**given, "lies": tuple(given["lies"])})


def _table(title: str, counts: Mapping[str, int]) -> None:
    print(f"\n{title}")
    for name, count in counts.items() or [("none", 0)]:
        print(f"{count:>9,}  {name}")


def show(report: Report) -> None:
    _table(f"Faults ({report.connections:,} connections dropped)", dict(sorted(report.faults.items())))
    if report.lost:
        print(f"\nPromotions lost commits of {len(report.lost):,} sagas, of which {len(report.torn):,} were found torn")
        _table("What that did to them, as the manual says it can", dict(report.harm.most_common()))
    _table("Faults of the service", dict(sorted(report.service_faults.items())))
    _table(f"What callers got ({report.reruns:,} sagas ran again from the top)", dict(report.endings.most_common()))
    _table("Left for a person, then settled from the ledger", Counter(report.for_a_person.values()))
    _table("Sagas in the end", dict(report.outcomes.most_common()))
    found = {kind: [v for v in report.violations if v.kind == kind] for kind in VIOLATIONS}
    _table(
        f"Violations, among {report.landed:,} writes that landed",
        {f"{kind}: {meaning}": len(found[kind]) for kind, meaning in VIOLATIONS.items()},
    )
    for violations in found.values():
        for violation in violations[:_EXAMPLES]:
            print(f"\n{violation.kind}, {violation.subject}: {violation.detail}")
    print(f"\n{'FAILED' if report.violations else 'Passed'} in {report.seconds:.0f} s")


def main(arguments: Sequence[str] | None = None) -> int:
    settings = _parse(arguments)
    print(f"{settings.sagas:,} sagas, {settings.processes} processes, {settings.faults} faults, seed {settings.seed}")
    for lie in settings.lies:
        print(f"False on purpose: {LIES[lie]}")
    with tempfile.NamedTemporaryFile("ab", prefix="saga-chaos-", suffix=".log", delete=False) as log:
        print(f"The processes log to {log.name}, which is kept if the run fails", flush=True)
        try:
            report = run(settings, log, partial(print, flush=True))
        except PostgresUnavailable as error:
            print(error, file=sys.stderr)
            return 2
    show(report)
    if not report.violations:
        os.unlink(log.name)
    return 1 if report.violations else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a stopped child would outlive a sudden end
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
