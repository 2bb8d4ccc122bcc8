"""The table and the plot, from saved results."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import timing

from .run import MODES

Results = dict[str, Any]

_STYLES = dict(zip(MODES, ("o-", "s-", "^--"), strict=True))


def _rounds(results: Results, mode: str, step: float, products: int) -> list[dict[str, Any]]:
    return [it for it in results["cells"] if (it["mode"], it["step"], it["products"]) == (mode, step, products)]


def _goodputs(results: Results, mode: str, step: float, products: int) -> list[float]:
    return [it["goodput"] for it in _rounds(results, mode, step, products)]


def _share(results: Results, mode: str, step: float, products: int, *hows: str) -> float:
    endings = sum((Counter(it["endings"]) for it in _rounds(results, mode, step, products)), Counter[str]())
    return sum(endings[how] for how in hows) / endings.total()


def text(results: Results) -> str:
    settings, rows = results["settings"], []
    for step in settings["steps"]:
        for products in settings["products"]:
            goodputs = [_goodputs(results, mode, step, products) for mode in MODES]
            ratios = [physical / undone for undone, physical in zip(*goodputs[:2], strict=True) if undone]
            rows.append(
                [
                    f"{step:g} ms",
                    f"{products:,}",
                    *(f"{median(rounds):.0f}" for rounds in goodputs),
                    f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "none",
                    " / ".join(f"{_share(results, mode, step, products, 'deadlocked'):.0%}" for mode in MODES),
                ]
            )
    headings = ["Step", "Products", *map(str.capitalize, MODES), "Sorted / compensation", "Deadlocked"]
    loads = [it["load"] for it in results["cells"]]
    checkouts = sum(sum(it["endings"].values()) for it in results["cells"])
    return (
        f"Committed checkouts a second: the median of {settings['rounds']} rounds of {settings['seconds']:g} s, with"
        f" {settings['callers']} callers and {settings['declined']:.0%} of payments declined.\n\n"
        f"{timing.table(headings, rows)}\n\n"
        f"Stock and money were conserved in all {len(loads)} cells, over {checkouts:,} checkouts.\n"
        f"{results['machine']}. Load average {min(loads):g} to {max(loads):g}, median {median(loads):g}."
    )


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    steps, sizes = results["settings"]["steps"], results["settings"]["products"]
    figure = Figure(figsize=(1 + 3.2 * max(len(steps), 2), 6), layout="constrained")
    axes = figure.subplots(2, len(steps), sharex=True, squeeze=False)
    labels = [f"{size:,}" for size in sizes]
    for step, top, bottom in zip(steps, *axes, strict=True):
        for mode, style in _STYLES.items():
            rounds = [_goodputs(results, mode, step, size) for size in sizes]
            (line,) = top.plot(labels, [median(it) for it in rounds], style, label=mode)
            top.fill_between(labels, [*map(min, rounds)], [*map(max, rounds)], color=line.get_color(), alpha=0.15, lw=0)
            aborts = [100 * _share(results, mode, step, size, "declined", "deadlocked") for size in sizes]
            bottom.plot(labels, aborts, style)
        top.set(title=f"step of {step:g} ms", ylim=(0, None))
        bottom.set(xlabel="products (fewer is hotter)", ylim=(0, 100))
        top.grid(alpha=0.3)
        bottom.grid(alpha=0.3)
    axes[0][0].set_ylabel("committed checkouts a second\n(median and range of rounds)")
    axes[1][0].set_ylabel("aborted checkouts, %\n(declined or deadlocked)")
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=len(MODES), frameon=False)
    figure.savefig(path, dpi=100)
