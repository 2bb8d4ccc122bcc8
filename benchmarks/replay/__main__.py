"""`python -m benchmarks.replay FILE`"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import postgres
from saga.effects.outcomes import printable

from . import scoring
from .scenario import LOST_MESSAGES, OFFERS, UNTRUE_REPLIES, Scenario
from .trajectories import BadFile, Turn, load

_FAULTS = (*LOST_MESSAGES, *UNTRUE_REPLIES)
_HEADINGS = (
    ("", "", "", "", "Missing", "False", "False", "Turns", "Turns", "Left for"),
    (
        "Service",
        "Runner",
        "Faults",
        "Duplicates",
        "effects",
        "successes",
        "failures",
        "finished",
        "aborted",
        "a person",
    ),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a saga broke its promise, and 2 if nothing could be replayed."""
    options = _parser().parse_args(argv)
    try:
        turns = load(options.file)
    except BadFile as error:
        print(printable(f"{options.file}: {error}"), file=sys.stderr)
        return 2
    scenario = partial(Scenario, rate=options.rate, seed=options.seed)
    scenarios = [scenario(offers, offers, options.faults or LOST_MESSAGES) for offers in OFFERS]
    if not options.faults:
        scenarios.append(scenario("probes, untrue replies", "probes", UNTRUE_REPLIES))
    with ExitStack() as stack:
        databases: scoring.Databases = _sqlite_file
        if options.store == "postgres":
            try:
                databases = partial(postgres.fresh_database, stack.enter_context(postgres.find_server()))
            except postgres.PostgresUnavailable as error:
                print(error, file=sys.stderr)
                return 2
        print(_census(turns))
        print(f"Store: {options.store}. Fault rate: {options.rate:g}. Seed: {options.seed}.\n")
        if options.gate:
            return _count_interceptions([Scenario("no faults", "keys", (), 0, 0), *scenarios], turns, databases)
        return _compare(scenarios, turns, databases)


def _compare(scenarios: list[Scenario], turns: list[Turn], databases: scoring.Databases) -> int:
    left, breaches = [], []
    for heading in _HEADINGS:
        _print_row(*heading)
    for scenario in scenarios:
        for runner in scoring.RUNNERS:
            s = scoring.run(runner, scenario, turns, databases)
            counts = s.faults, s.duplicates, s.missing, s.false_successes, s.false_failures, s.finished, s.aborted
            _print_row(scenario.name, runner, *counts, len(s.left))
            if s.left:
                left += ["", f"Left for a person ({scenario.name}; {runner}):"]
                left += [printable(f"  {report.turn.name}: {report.reason}") for report in s.left]
            if runner != scoring.LOOP:
                breaches += [f"FAILED ({scenario.name}; {runner}): {breach}" for breach in s.breaches]
    passed = "No saga had a duplicate, a false success or a false failure, or left a turn that it could have settled."
    print("\n".join([*left, "", *(breaches or [passed])]))
    return 1 if breaches else 0


def _count_interceptions(scenarios: list[Scenario], turns: list[Turn], databases: scoring.Databases) -> int:
    from . import gate  # needs the langchain extra

    headings = ("Faults", "Untouched", *gate.REASONS, "Clean", "Clean, stated", "Missed", "Duplicates")
    print(f"{'Service':<22}  {'Writes':<7}", *headings, sep="  ")
    breaches = 0
    for scenario in scenarios:
        for staged in (False, True):
            s = gate.run(scenario, turns, databases, staged=staged)
            reasons = (s.reasons[reason] for reason in gate.REASONS)
            counts = s.faults, s.untouched, *reasons, s.clean, s.clean_stated, s.missed, s.duplicates
            cells = (f"{count:>{len(heading)}}" for count, heading in zip(counts, headings, strict=True))
            print(f"{scenario.name:<22}  {'staged' if staged else 'at once':<7}", *cells, sep="  ", flush=True)
            breaches += s.missed + s.duplicates
    print("\nFAILED: see Missed and Duplicates." if breaches else "\nNo answer passed unchanged over a missing write.")
    return 1 if breaches else 0


def _print_row(service: object, runner: object, *counts: object) -> None:
    cells = (f"{count:>{max(len(heading), 7)}}" for count, heading in zip(counts, _HEADINGS[1][2:], strict=True))
    print(f"{service:<22}  {runner:<12}", *cells, sep="  ", flush=True)


def _census(turns: list[Turn]) -> str:
    writes = [call for turn in turns for call in turn.writes]
    return (
        f"Tool calls: {sum(len(turn.calls) for turn in turns)}, in {len(turns)} turns."
        f" Writes: {len(writes)}, in {sum(bool(turn.writes) for turn in turns)} turns;"
        f" {sum(call.took_effect for call in writes)} of them succeeded when recorded.\n"
        f"Tools that write: {', '.join(sorted({call.tool for call in writes}))}."
    )


@contextmanager
def _sqlite_file() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="saga-replay-") as folder:
        yield f"sqlite:///{Path(folder) / 'saga.db'}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.replay",
        description="Replay recorded agent runs against a failing service, through a retry loop and through sagas.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a tau-bench trajectory file")
    add("--store", choices=("sqlite", "postgres"), default="sqlite", help="a throwaway journal (default: sqlite)")
    add("--rate", type=_rate, default=0.3, help="the chance that a write meets a fault (default: 0.3)")
    add("--seed", type=int, default=1, help="chooses the faults (default: 1)")
    add("--faults", type=_faults, help=f"inject only these, separated by commas: {', '.join(_FAULTS)}")
    add("--gate", action="store_true", help="run them through the LangChain adapter, and count interceptions")
    return parser


def _rate(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number from 0 to 1, such as 0.3, not {text!r}")


def _faults(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if not names or not set(names) <= set(_FAULTS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(_FAULTS)}, not {text!r}")
    return names


if __name__ == "__main__":
    sys.exit(main())
