"""The tables and the plot, from saved results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from benchmarks import timing

from .contestants import CONTESTANTS
from .scenarios import OFFERS, SCENARIOS

Results = dict[str, dict[str, Any]]  # by contestant

FIXABLE = [name for name, it in SCENARIOS.items() if it.group in ("anomaly", "false success")]
UNFIXABLE = [name for name, it in SCENARIOS.items() if it.group == "unfixable"]

_HEADINGS = {"keys": "Keys", "probe": "A probe", "both": "Both", "neither": "Neither"}
_BARS = {
    "silent": ("silent anomaly (and how many)", "#c0392b"),
    "person": ("left for a person", "#f0c35a"),
    "gave up": ("aborted needlessly", "#999999"),
    "finished": ("finished", "#b9d7ea"),
}


def tallies(result: dict[str, Any], scenarios: Collection[str], offers: Collection[str] = OFFERS) -> Iterator[Any]:
    return (tally for offer in offers for name, tally in result["cells"][offer].items() if name in scenarios)


def total(result: dict[str, Any], field: str, scenarios: Collection[str], offers: Collection[str] = OFFERS) -> Any:
    return sum((Counter(tally[field]) for tally in tallies(result, scenarios, offers)), Counter[str]())


def _cell(outcomes: Counter[str], *shown: str) -> str:
    return " / ".join(str(outcomes[outcome]) for outcome in shown)


def _by_offer(results: Results) -> str:
    sizes = [total(next(iter(results.values())), "outcomes", FIXABLE, [offer]).total() for offer in OFFERS]
    rows = [
        [
            CONTESTANTS[name].title,
            str(result["lines"]),
            *(_cell(total(result, "outcomes", FIXABLE, [offer]), "silent", "finished", "person") for offer in OFFERS),
        ]
        for name, result in results.items()
    ]
    return timing.table(["", "Lines", *(f"{_HEADINGS[it]} ({n})" for it, n in zip(OFFERS, sizes, strict=True))], rows)


def _by_scenario(results: Results, scenarios: list[str]) -> str:
    rows = [
        [CONTESTANTS[name].title, *(_cell(total(result, "outcomes", [it]), "silent", "person") for it in scenarios)]
        for name, result in results.items()
    ]
    return timing.table(["", *(SCENARIOS[name].title for name in scenarios)], rows)


def _by_anomaly(results: Results) -> str:
    codes = [name for name in FIXABLE if SCENARIOS[name].group == "anomaly"]
    rows = [
        [
            CONTESTANTS[name].title,
            *(str(total(result, "silent", FIXABLE)[code]) for code in codes),
            str(sum(tally["flagged"] for tally in tallies(result, FIXABLE))),
            str(total(result, "outcomes", FIXABLE)["gave up"]),
            str(sum(tally["killed"] for tally in tallies(result, FIXABLE))),
        ]
        for name, result in results.items()
    ]
    return timing.table(["", *codes, "Not silent", "Needless aborts", "Killed"], rows)


def text(results: Results) -> str:
    first = next(iter(results.values()))
    versions = {name: version for result in results.values() for name, version in result["versions"].items()}
    loads = [result["load"] for result in results.values()]
    groups = [[name for name in FIXABLE if SCENARIOS[name].group == group] for group in ("anomaly", "false success")]
    parts = [
        "Trials with a silent anomaly / finished / left for a person, by what the services offer:",
        _by_offer(results),
        f"Silent / left for a person, of at least {first['trials']} trials of each scenario:",
        *(_by_scenario(results, scenarios) for scenarios in groups),
        "What nobody can fix, likewise:",
        _by_scenario(results, UNFIXABLE),
        "The silent trials of the first table, by the anomalies found in them:",
        _by_anomaly(results),
        f"Seed {first['seed']}. {'; '.join(sorted({result['machine'] for result in results.values()}))}."
        f" Load average {min(loads):g} to {max(loads):g}. {', '.join(map(' '.join, versions.items()))}",
    ]
    return "\n\n".join(parts)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.5 + 0.33 * len(results)), layout="constrained")
    titles = [f"{CONTESTANTS[name].title} ({result['lines']} lines)" for name, result in results.items()]
    for offer, axes in zip(OFFERS, figure.subplots(1, len(OFFERS), sharey=True), strict=True):
        counts = [total(result, "outcomes", FIXABLE, [offer]) for result in results.values()]
        left = [0.0] * len(counts)
        for outcome, (label, colour) in _BARS.items():
            shares = [100 * count[outcome] / count.total() for count in counts]
            axes.barh(titles, shares, left=left, color=colour, label=label)
            left = [*map(sum, zip(left, shares, strict=True))]
        for row, count in enumerate(counts):
            share = 100 * count["silent"] / count.total()
            x, colour = (3, "white") if share > 20 else (share + 2, _BARS["silent"][1])
            axes.text(x, row, str(count["silent"]), color=colour, va="center", fontsize=9, weight="bold")
        axes.set(title=f"{_HEADINGS[offer]} ({counts[0].total()} trials)", xlim=(0, 100), xlabel="% of trials")
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(_BARS), frameon=False)
    figure.savefig(path, dpi=100)
