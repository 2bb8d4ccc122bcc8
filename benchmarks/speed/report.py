"""Markdown and plots, from saved results alone."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import timing

from .bench import Samples, figure, is_figure
from .measures import MEASURES, Ratio

Results = dict[str, dict[str, Any]]  # by measure


def _title(name: str, result: dict[str, Any]) -> str:
    settings = result["settings"]
    return MEASURES[name].title.format(**settings) + f" (scale {settings['scale']:g})" * (settings["scale"] != 1)


def _verdict(ratio: Ratio, found: float) -> list[str]:
    if ratio.must is None or ratio.aim is None:
        return ["", "", ""]
    must, aim = (found <= bound if ratio.at_most else found >= bound for bound in (ratio.must, ratio.aim))
    limit = f"{ratio.must:g}x{' at most' * ratio.at_most}"
    return [limit, f"{ratio.aim:g}x", "aim met" if aim else "met" if must else "MISSED"]


def _ratios(results: Results) -> Iterator[list[str]]:
    for name, result in results.items():
        samples = result["samples"]
        for ratio in MEASURES[name].ratios:
            if ratio.of in samples and ratio.to in samples:
                pairs = zip(samples[ratio.of], samples[ratio.to], strict=True)
                rounds = [of[ratio.figure] / to[ratio.figure] for of, to in pairs]
                yield [
                    _title(name, result),
                    f"{ratio.figure}: {ratio.of} / {ratio.to}",
                    f"{median(rounds):.2f}x",
                    f"{min(rounds):.2f} to {max(rounds):.2f}",
                    *_verdict(ratio, median(rounds)),
                ]


def _figures(samples: Samples) -> list[str]:
    """The names of the figures that every contestant has. The first is the main one."""
    first, *others = (rounds[0] for rounds in samples.values())
    return [name for name, value in first.items() if is_figure(value) and all(name in other for other in others)]


def _section(name: str, result: dict[str, Any]) -> Iterator[str]:
    samples, names = result["samples"], _figures(result["samples"])
    first = next(iter(samples.values()))
    yield f"## {_title(name, result)}"
    yield f"`{name}`, rounds: {len(first)}. It took {result['seconds']:.0f} s."
    rows = [[who, *(figure(median(it[name] for it in rounds)) for name in names)] for who, rounds in samples.items()]
    yield timing.table(["", *names], rows)
    if queries := first[0].get("queries"):
        rows = [
            [f"`{textwrap.shorten(it['query'], 70)}`", "; ".join(it["access"]), str(it["buffers"]), figure(it["ms"])]
            for it in queries
        ]
        yield timing.table(["Query", "Access", "Most buffers", "ms"], rows)


def text(results: Results) -> str:
    parts = ["# Speed", "Figures are medians over rounds. A ratio is the median of each round's ratio."]
    if rows := list(_ratios(results)):
        parts.append(timing.table(["Measure", "Ratio", "Found", "Rounds", "Must reach", "Aim", "Verdict"], rows))
    for name, result in results.items():
        parts += _section(name, result)
    setups = {
        ", ".join([result["machine"], *(f"{name} {version}" for name, version in result["versions"].items())]) + "."
        for result in results.values()
    }
    return "\n\n".join([*parts, "## Measured on", *sorted(setups)]) + "\n"


def plot(results: Results, path: Path) -> None:
    """A panel for each measure: its course if it has one, or else its main figure, with the range of the rounds."""
    from matplotlib.figure import Figure

    columns = min(len(results), 4)
    rows = math.ceil(len(results) / columns)
    picture = Figure(figsize=(4.4 * columns, 2.6 * rows), layout="constrained")
    for place, (name, result) in enumerate(results.items(), 1):
        samples, axes = result["samples"], picture.add_subplot(rows, columns, place)
        axes.set_title(textwrap.fill(_title(name, result), 40), fontsize=10)
        if series := next(iter(samples.values()))[0].get("series"):
            x, y, *_ = series[0]
            axes.plot([it[x] for it in series], [it[y] for it in series], ".-")
            axes.set(xlabel=x, ylabel=y, ylim=(0, 1.15 * max(it[y] for it in series)))
            continue
        main = _figures(samples)[0]
        for who, rounds in samples.items():
            values = [it[main] for it in rounds]
            middle = median(values)
            spread = [[middle - min(values)], [max(values) - middle]]
            color = "0.65" if who.startswith(("dbos", "langgraph", "floor")) else "C0"
            axes.bar_label(axes.barh(who, middle, xerr=spread, color=color), [figure(middle)], padding=3)
        axes.set_xlabel(main)
        axes.margins(x=0.2)
        axes.invert_yaxis()
    picture.savefig(path, dpi=100)
