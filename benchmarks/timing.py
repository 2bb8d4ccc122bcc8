"""What the timed benchmarks share: alternating rounds, a description of the machine, options and saved results."""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil
import psycopg

from benchmarks.postgres import PostgresUnavailable

T = TypeVar("T")

RESULTS = Path("bench-results")


class CannotRun(Exception):
    """Something that the user can put right."""


class WrongResult(Exception):
    """The work was not done correctly, so its speed means nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongResult(f"{what}: found {found}, expected {wanted}")


def alternate(contestants: Sequence[T], round: int) -> Iterator[T]:
    """Each round starts with the next contestant, so that a drift of the machine favours none."""
    for turn in range(len(contestants)):
        yield contestants[(turn + round) % len(contestants)]


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def load_average() -> float:
    return round(os.getloadavg()[0], 2)


def machine(url: str) -> str:
    with psycopg.connect(url) as connection:
        version, fsync, synchronous = (
            connection.execute(f"SHOW {name}").fetchall()[0][0]
            for name in ("server_version", "fsync", "synchronous_commit")
        )
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return (
        f"{os.cpu_count()} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()},"
        f" Python {platform.python_version()}, PostgreSQL {version.split()[0]} with fsync {fsync} and"
        f" synchronous_commit {synchronous}"
    )


def versions(distributions: Iterable[str]) -> dict[str, str]:
    return {name: metadata.version(name) for name in distributions}


def require(module: str, otherwise: str) -> None:
    if util.find_spec(module) is None:
        raise CannotRun(f"{module} is not installed. Use `uv run --group bench python -m ...`, or {otherwise}")


def number(least: float, kind: type = int, most: float = sys.maxsize) -> Callable[[str], Any]:
    """An argparse type."""

    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            limits = f"at least {least}" if most == sys.maxsize else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    lines = [headings, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def save(path: Path, results: dict[str, Any]) -> None:
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)


def load(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise CannotRun(f"{path} is not JSON: {error}") from None
    if not (isinstance(results, dict) and "machine" in results):
        raise CannotRun(f"{path} does not hold a benchmark's results")
    return results


def status(command: Callable[[], object]) -> int:
    """0, or 1 if a result was wrong, or 2 if the benchmark could not run."""
    try:
        command()
    except WrongResult as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    except (CannotRun, PostgresUnavailable, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


def exit_with(main: Callable[[], int]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the server would outlive a sudden end
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
