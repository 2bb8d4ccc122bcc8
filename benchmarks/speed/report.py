"""The tables of docs/speed.md, and a plot, from saved results alone."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import timing

from . import contention, growth, storage, trips, workers, workloads
from .bench import STOPPED, Sample, Settings, figure, is_figure
from .measures import MEASURES
from .throughput import RATE

Results = dict[str, dict[str, Any]]  # by measure
Rows = list[list[str]]  # the first holds the headings

NOT_RUN = "not run"

_OURS = {"steps": "Five steps", "order": "An order", "turn": "A chat turn"}
_PEERS = {"dbos": "DBOS, five steps", "dbos, no ping": "DBOS, no ping", "langgraph": "LangGraph agent, a turn"}
_THREE_CALLS = {
    "plain": "Three calls",
    "resources": "Three calls with resources",
    "keys": "Three calls with business keys",
    "transactional": "Three transactional calls",
    "in a turn": "Three calls in a turn",
    "in a turn, resources": "Three calls with resources, in a turn",
    "dbos, three steps": "DBOS, three steps",
    "dbos, three steps, no ping": "DBOS, three steps, no ping",
    "dbos, three transactions": "DBOS, three transactions",
}


class _Measured:
    """One measure's results, as the cells of tables."""

    def __init__(self, results: Results, name: str) -> None:
        result = results.get(name, {})
        self.samples: dict[str, list[Sample]] = result.get("samples", {})
        self.settings = Settings(**result.get("settings", {}))

    def size(self, full: int) -> str:
        return f"{self.settings.size(full):,}"

    def _lacking(self, *contestants: str) -> str | None:
        for who in contestants:
            if who not in self.samples:
                return NOT_RUN
            if limit := self.samples[who][-1].get(STOPPED):
                return f"stopped after {limit:g} s"
        return None

    def median(self, who: str, what: str) -> str:
        return self._lacking(who) or figure(median(sample[what] for sample in self.samples[who]))

    def rate(self, who: str) -> str:
        return self._lacking(who) or f"{self.median(who, RATE)} ({self.median(who, 'p99 ms')})"

    def ratio(self, of: str, to: str, what: str = RATE, *, with_range: bool = False) -> str:
        """The median of the rounds' ratios."""
        if lacking := self._lacking(of, to):
            return lacking
        rounds = [ours[what] / theirs[what] for ours, theirs in zip(self.samples[of], self.samples[to], strict=True)]
        middle = figure(median(rounds))
        return f"**{middle}** ({figure(min(rounds))} to {figure(max(rounds))})" if with_range else middle


def _loads(results: Results, alone: str, *, threads: str, tasks: str | None = None) -> dict[str, _Measured]:
    loads = {"One caller": _Measured(results, alone)}
    for kind, name in (("threads", threads), ("asyncio tasks", tasks)):
        if name:
            measured = _Measured(results, name)
            loads[f"{measured.settings.callers} {kind}"] = measured
    return loads


def _ratios(results: Results) -> Rows:
    loads = _loads(results, "one", threads="threads", tasks="tasks")
    rows = [["Our throughput over the peer's", *loads]]
    for who, label in _OURS.items():
        rows.append([f"{label}, over DBOS", *(it.ratio(who, "dbos", with_range=True) for it in loads.values())])
    cells = (it.ratio("turn", "langgraph", with_range=True) for it in loads.values())
    rows.append(["A chat turn, over the LangGraph agent", *cells])
    for who, label in _OURS.items():
        rows.append([f"{label}, over DBOS with no ping", *(it.ratio(who, "dbos, no ping") for it in loads.values())])
    return rows


def _rates(results: Results) -> Rows:
    loads = _loads(results, "one", threads="threads", tasks="tasks")
    threads, on_threads = list(loads.items())[1]
    return [
        ["Workflows a second (p99, ms)", *loads, f"CPU for each with {threads}, ms"],
        *(
            [label, *(it.rate(who) for it in loads.values()), on_threads.median(who, "CPU ms")]
            for who, label in (_OURS | _PEERS).items()
        ),
    ]


def _others(results: Results) -> Rows:
    loads = _loads(results, "others-one", threads="others-threads")
    alone = loads["One caller"]
    later = f"A turn after {alone.size(workloads.EARLIER_TURNS)} others"
    labels = {"later turn": later, "keyless": "Five steps with no key and no probe", "staged": "Five staged calls"}
    return [
        ["Our throughput over the peer's", *loads],
        *([f"{label}, over DBOS", *(it.ratio(who, "dbos") for it in loads.values())] for who, label in labels.items()),
        [f"{later}, over the LangGraph agent's", alone.ratio("later turn", "langgraph, later turn"), ""],
    ]


def _sqlite(results: Results) -> Rows:
    it = _Measured(results, "sqlite")
    return [
        ["One caller on SQLite", "A second (p99, ms)", "Over DBOS", "Over DBOS in WAL mode"],
        *([label, it.rate(who), it.ratio(who, "dbos"), it.ratio(who, "dbos, WAL")] for who, label in _OURS.items()),
    ]


def _trips(results: Results) -> Rows:
    it = _Measured(results, "trips")
    labels = _THREE_CALLS | _OURS | {who: _PEERS[who] for who in ("dbos", "langgraph")}
    rows = [["One caller", "Round trips", "With no id given", "Commits", "WAL, kB"]]
    for who, label in labels.items():
        unnamed = it.median(f"{who}, no id", "round trips") if f"{who}, no id" in trips.THREE_CALLS else ""
        rows.append(
            [label, it.median(who, "round trips"), unnamed, it.median(who, "commits"), it.median(who, "WAL kB")]
        )
    return rows


def _latency(results: Results) -> Rows:
    it = _Measured(results, "latency")
    return [
        [f"One caller, {it.settings.latency:g} ms away", "Median, ms", "Throughput over DBOS's"],
        *(
            [label, it.median(who, "p50 ms"), "" if who == "dbos" else it.ratio(who, "dbos")]
            for who, label in (_OURS | _PEERS).items()
        ),
    ]


def _hand_over(results: Results) -> Rows:
    it = _Measured(results, "hand-over")
    rows = [["Milliseconds", *(f"{it.size(full)} waiters" for full in contention.WAITERS)]]
    for what, label in (("hand-over ms", "A hand-over"), ("CPU ms", "CPU for each saga")):
        for fleet in contention.FLEETS:
            where = "in one process" if fleet == 1 else f"across {fleet} processes"
            cells = (it.median(contention.name(full, fleet), what) for full in contention.WAITERS)
            rows.append([f"{label}, {where}", *cells])
    return rows


def _growth(results: Results) -> Rows:
    def row(label: str, name: str, what: str, sizes: Sequence[int], unit: str) -> list[str]:
        it = _Measured(results, name)
        figures = it.median("small", what), it.median("large", what), it.ratio("large", "small", what)
        return [label, f"{it.size(sizes[0])} and {it.size(sizes[1])} {unit}", *figures]

    return [
        ["Cost", "Sizes", "Small", "Large", "Ratio"],
        row("A call in a turn, ms", "long-turn", "call ms", growth.CALLS, "calls"),
        row("A discarded branch, ms", "branches", "branch ms", growth.BRANCHES, "before it"),
        row("Memory that it keeps, kB", "branches", "branch kB", growth.BRANCHES, "before it"),
        row("A step of a saga, ms", "long-saga", "step ms", growth.STEPS, "steps"),
        row("Reloading it, µs a step", "long-saga", "reload µs", growth.STEPS, "steps"),
        row("Aborting it, ms a step", "long-saga", "abort ms", growth.STEPS, "steps"),
        row("A process's memory, MiB", "memory", "resident MiB", growth.SAGAS, "sagas run"),
    ]


def _stored(results: Results) -> Rows:
    it = _Measured(results, "stored")
    return [
        [f"With {it.size(storage.STORED)} settled sagas stored", "Result"],
        [f"Throughput of {it.settings.callers} threads, over that with none", it.ratio("full", "empty")],
        ["Queries that were explained", it.median("plans", "queries explained")],
        ["Sequential scans of a large table among them", it.median("plans", "sequential scans")],
        ["Buffers that the costliest touched", it.median("plans", "most buffers")],
    ]


def _background(results: Results) -> Rows:
    wake, outbox, recovery, idle, imports = (
        _Measured(results, name) for name in ("wake", "outbox", "recovery", "idle", "import")
    )
    abandoned = f"Recovering {recovery.size(workers.ABANDONED)} abandoned sagas with two undos each"
    return [
        ["One worker", "staged-saga", "DBOS"],
        ["From the commit of an `enqueue` to its send, median ms", wake.median("worker", "p50 ms"), ""],
        ["The longest of those, ms", wake.median("worker", "longest ms"), ""],
        [f"Draining {outbox.size(workers.MESSAGES)} enqueued calls, a second", outbox.median("worker", "sagas/s"), ""],
        [f"{abandoned}, a second", recovery.median("worker", "sagas/s"), ""],
        ["Round trips a second while idle", *(idle.median(who, "round trips/s") for who in ("steps", "dbos"))],
        ["Importing the library, ms", *(imports.median(who, "import ms") for who in ("saga", "dbos"))],
    ]


def _bloat(results: Results) -> Rows:
    it = _Measured(results, "bloat")
    figures = "sagas/s", "MiB", "size / size at half time", "size / compacted size", "HOT updates %"
    return [["At the end", "Result"], *([what, it.median("steps", what)] for what in figures)]


# Under the page's headings, and in its order.
PAGE: dict[str, Sequence[Callable[[Results], Rows]]] = {
    "Throughput": [_ratios, _rates],
    "Other workloads": [_others, _sqlite],
    "Round trips": [_trips, _latency],
    "Contention": [_hand_over],
    "Growth": [_growth, _stored],
    "Background work": [_background],
}


def _title(name: str, result: dict[str, Any]) -> str:
    return MEASURES[name].title.format(**result["settings"])


def _provenance(results: Results) -> Iterator[str]:
    for began in sorted({result["began"] for result in results.values()}):
        run = {name: result for name, result in results.items() if result["began"] == began}
        first = next(iter(run.values()))
        software = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
        minutes = sum(result["seconds"] for result in run.values()) / 60
        times = ", ".join(f"`{name}` {result['seconds']:.0f}" for name, result in run.items())
        yield f"One run of {minutes:.1f} minutes on {first['machine']}, {software}."
        yield f"It began at {began}. Seconds for each measure: {times}."


def _has_results(rows: Rows) -> bool:
    columns = [n for n, heading in enumerate(rows[0]) if n and heading != "Sizes"]
    return any(row[n] not in ("", NOT_RUN) for row in rows[1:] for n in columns)


def text(results: Results) -> str:
    """The tables that have any result."""
    parts = []
    for heading, tables in {**PAGE, "Bloat": [_bloat]}.items():
        filled = [rows for table in tables if _has_results(rows := table(results))]
        if filled:
            parts += [f"## {heading}", *(timing.table(rows[0], rows[1:]) for rows in filled)]
    return "\n\n".join([*parts, "## Measured on", *_provenance(results)]) + "\n"


def plot(results: Results, path: Path) -> None:
    """A panel for each measure: its course if it has one, or else its main figure, with the range of the rounds."""
    from matplotlib.figure import Figure

    columns = min(len(results), 4)
    rows = math.ceil(len(results) / columns)
    picture = Figure(figsize=(4.4 * columns, 2.6 * rows), layout="constrained")
    for place, (name, result) in enumerate(results.items(), 1):
        axes = picture.add_subplot(rows, columns, place)
        axes.set_title(textwrap.fill(_title(name, result), 40), fontsize=10)
        finished = {who: rounds for who, rounds in result["samples"].items() if STOPPED not in rounds[-1]}
        if not finished:
            continue
        first = next(iter(finished.values()))[0]
        if series := first.get("series"):
            x, y, *_ = series[0]
            axes.plot([it[x] for it in series], [it[y] for it in series], ".-")
            axes.set(xlabel=x, ylabel=y, ylim=(0, 1.15 * max(it[y] for it in series)))
            continue
        main = next(what for what, value in first.items() if is_figure(value))
        for who, rounds in finished.items():
            if values := [it[main] for it in rounds if main in it]:
                middle = median(values)
                spread = [[middle - min(values)], [max(values) - middle]]
                color = "0.65" if who.startswith(("dbos", "langgraph")) else "C0"
                axes.bar_label(axes.barh(who, middle, xerr=spread, color=color), [figure(middle)], padding=3)
        axes.set_xlabel(main)
        axes.margins(x=0.2)
        axes.invert_yaxis()
    picture.savefig(path, dpi=100)
