"""Views on a terminal. All text goes through `Screen.text`, so none of it can be markup, an escape or a new line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .._rules.state import Op, SagaState
from .._views import export, queues, values
from .._views.history import History, Mark
from .._views.listing import Row
from .._views.timeline import Step, step_of
from ..effects.outcomes import printable

_UNWRAPPED = 100_000_000
_BRIEF = 300  # characters of a value, where it is not shown whole
_STYLES = {
    **dict.fromkeys(("confirmed", "committed"), "green"),
    **dict.fromkeys(("unknown", "partial"), "bold yellow"),
    **dict.fromkeys(("running", "pending", "open", "committing", "aborting"), "cyan"),
    "failed": "red",
    "compensated": "magenta",
}
_COMMANDS = {"resolve": "saga resolve {} done|not-done|partial [--result RESULT]", "abort": "saga abort {} --why TEXT"}

Cell = str | Text | None


class Screen:
    def __init__(self) -> None:
        self._wraps = sys.stdout.isatty() or "COLUMNS" in os.environ
        self._console = Console(markup=False, highlight=False, emoji=False, width=None if self._wraps else _UNWRAPPED)

    def text(self, text: Cell, style: str = "") -> Text:
        if isinstance(text, Text):
            return text
        encoding = self._console.encoding
        return Text(printable(text or "").encode(encoding, "backslashreplace").decode(encoding), style)

    def state(self, state: str | None, flagged: bool = False) -> Text:
        text = Text.assemble(self.text(state, _STYLES.get(state or "", "")))
        return text.append(", needs attention", "bold yellow") if flagged else text

    def _print(self, content: RenderableType, **options: Any) -> None:
        with self._console.capture() as captured:
            self._console.print(content, **options)
        typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)

    def line(self, *parts: Cell, indent: int = 0) -> None:
        """Never broken, so that a key or a command can be copied."""
        self._print(Text.assemble(" " * indent, *map(self.text, parts)), soft_wrap=True)

    def heading(self, text: str) -> None:
        self.line()
        self.line(self.text(text, "bold"))

    def table(self, rows: Iterable[Sequence[Cell]], headings: Sequence[str] = (), indent: int = 2) -> None:
        """A long cell wraps within its column, so it cannot pass for another row."""
        cells = [[self.text(cell) for cell in row] for row in rows]
        if not cells:
            return
        table = Table(box=None, show_header=bool(headings), pad_edge=False, header_style="dim")
        for heading in headings or [""] * len(cells[0]):
            table.add_column(heading, overflow="fold")
        for row in cells:
            table.add_row(*row)
        self._print(Padding.indent(table, indent))

    def facts(self, *pairs: tuple[str, Cell], indent: int = 2) -> None:
        self.table([(self.text(name, "dim"), value) for name, value in pairs if value], indent=indent)


def _arguments(args: dict[str, Any], most: int | None) -> list[tuple[str, str]]:
    return [("" if n else "arguments", f"{k} = {values.as_text(v, most)}") for n, (k, v) in enumerate(args.items())]


def _value(value: Any, most: int | None = None) -> str | None:
    return None if value is None else values.as_text(value, most)


def sagas(screen: Screen, rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[Cell]:
        effects = "(pruned)" if row.pruned else ", ".join(row.first_effects)
        effects = f"(torn) {effects}" if row.torn else effects
        return [row.saga, screen.state(row.state, row.needs_attention), values.stamp(row.began), row.actor, effects]

    screen.table(map(cells, rows), ["SAGA", "STATE", "BEGAN (UTC)", "ACTOR", "FIRST EFFECTS"], indent=0)


def case(screen: Screen, found: queues.Case) -> None:
    for concern in found.concerns:
        screen.line()
        subject = f"{concern.subject} is {concern.state}, in saga " if concern.key else "saga "
        screen.line(screen.text(f"{subject}{found.saga}", "bold"), " (", screen.state(found.state), ")")
        screen.facts(
            ("problem", concern.problem),
            *_arguments(concern.args or {}, _BRIEF),
            *(("" if n else "known", it) for n, it in enumerate(concern.known)),
            ("not known", concern.unknown),
        )
        for action in concern.actions:
            command = _COMMANDS.get(action.name, f"saga {action.name} {{}}").format(concern.key or found.uid)
            screen.line(screen.text(f"{command} --accept-risk" if action.risky else command, "cyan"), indent=2)
            text = screen.text(f"RISKY. {action.text}", "red") if action.risky else action.text
            screen.table([[text]], indent=6)
    if found.left_out:
        screen.line(f"... and {found.left_out:,} more in saga {found.saga}", indent=2)
    if found.answered:
        screen.heading(f"Waiting for a worker, in saga {found.saga}")
        screen.table([text] for text in found.answered)


def approval(screen: Screen, wanted: queues.Wanted) -> None:
    screen.heading(f"{wanted.effect} waits for approval, in saga {wanted.saga}")
    screen.facts(
        *_arguments(wanted.args, None),
        ("preview", _value(wanted.preview)),
        ("requested", f"{values.stamp(wanted.requested)} UTC{', by a model' * wanted.by_model}"),
        ("actor", wanted.actor),
        ("scope", wanted.scope),
        ("aborts at", f"{values.stamp(wanted.deadline)} UTC" if wanted.deadline else None),
        ("masked", "*** is a sensitive value. `saga approvals --reveal` shows it" if wanted.masked else None),
    )
    for verb in ("approve", "deny"):
        screen.line(screen.text(f"saga {verb} {wanted.key}", "cyan"), indent=2)


def _dag(screen: Screen, saga: SagaState, ops: Sequence[Op]) -> None:
    import networkx

    graph: networkx.DiGraph[int] = networkx.DiGraph()
    graph.add_nodes_from(op.n for op in ops)
    graph.add_edges_from((n, op.n) for op in ops for n in op.after if n in graph)
    drawn = networkx.relabel_nodes(networkx.transitive_reduction(graph), "#{}".format)
    ascii_only = not screen._console.encoding.startswith("utf")
    for line in networkx.generate_network_text(drawn, vertical_chains=True, ascii_only=ascii_only):
        lines, _, rest = line.partition("#")
        if not rest:
            screen.line(lines, indent=2)
            continue
        n, *others = re.findall(r"\d+", rest)
        op, also = saga.ops[int(n)], f"  also after #{', #'.join(others)}" if others else ""
        state = screen.state(op.state, export.is_flagged(saga, op))
        branch = f"  in {op.branch.path}" if op.branch else ""
        screen.line(f"{lines}#{n} {op.effect}  ", state, screen.text(branch + also, "dim"), indent=2)


def _evidence(step: Step | None) -> str | None:
    return f"{step.text} ({values.stamp(step.time)} UTC)" if step else None


def _operation(screen: Screen, op: export.Operation, most: int | None) -> None:
    screen.line()
    screen.line(screen.text(f"#{op.number} {op.effect}  ", "bold"), screen.state(op.state), f"  {op.operation}")
    who = (", by a model" if op.by_model else "") + (f", for {op.actor}" if op.actor else "")
    calls: list[tuple[str, Cell]] = []
    for call in op.calls:
        name = "" if call.call == "do" else f"{call.call} "
        calls += [(name.strip(), name and f"{call.state}{', waived' * call.waived}, under the key {call.key}")]
        calls += [(f"{name}acknowledged", _evidence(call.acknowledged) if call.acknowledged != call.evidence else None)]
        calls += [(f"{name}evidence", _evidence(call.evidence))]
    screen.facts(
        ("outcome", op.text + (f"; {op.reason}" if op.reason and op.reason not in op.text else "")),
        ("requested", f"{values.stamp(op.requested)} UTC{who}"),
        *_arguments(op.args, most),
        ("approved by", op.approved_by),
        ("preview", _value(op.preview, most)),
        ("result", _value(op.result, most)),
        *calls,
        ("writes", ", ".join(op.writes)),
        ("reads", ", ".join(op.reads)),
        ("business key", op.business_key),
        ("branch", op.branch),
        ("after", values.clip(", ".join(f"#{key.rpartition('-')[2]}" for key in op.after), most)),
        ("read from", ", ".join(op.read_from)),
    )


def _timeline(screen: Screen, saga: SagaState, marks: Sequence[Mark], limit: int) -> None:
    def cells(mark: Mark) -> list[Cell]:
        step = step_of(saga, mark)
        text = screen.text(step.text + (f" Reason: {step.why}" if step.why else ""))
        for name, value in step.values.items():
            label = "Result" if name == "value" else name.capitalize()
            text.append(screen.text(f" {label}: {values.as_text(value, _BRIEF)}", "dim"))
        if step.was not in (None, step.state) and step.type not in ("attempt", "changed"):
            text.append(" -> " if step.call == "do" else f" -> {step.call} ").append(screen.state(step.state))
        text.append("" if step.taken_in else " (waiting for a worker)", "yellow")
        when = f"{step.time:%m-%d %H:%M:%S.%f}"[:-3]
        return [screen.text(when, "dim"), f"#{mark.leg.op.n} {step.effect}" if mark.leg else None, text]

    extent = f", the last {limit:,} of {len(marks):,} steps" if len(marks) > limit else ""
    screen.heading(f"Timeline (UTC){extent}")
    screen.table(map(cells, islice(marks, max(len(marks) - limit, 0), None)))


def saga(screen: Screen, history: History, only: Op | None, now: float, limit: int) -> None:
    state, summary = history.saga, export.saga_of(history.saga)
    screen.line(screen.text(f"Saga {summary.saga}  ", "bold"), screen.state(summary.state, summary.needs_attention))
    screen.facts(
        ("reason", summary.reason),
        ("began", f"{values.stamp(summary.began)} UTC"),
        ("actor", summary.actor),
        ("scope", summary.scope),
        ("payloads", "erased" if summary.erased else None),
    )
    case(screen, queues.case_of(history, now, limit, only))
    for wanted in queues.wanted_in(state, now, limit, only):
        approval(screen, wanted)
    ops = [only] if only else export.notable(state, limit)
    if ops and not only:
        screen.heading(f"DAG, {len(ops):,} of {len(state.ops):,} operations" if len(state.ops) > limit else "DAG")
        _dag(screen, state, ops)
    for op in ops:
        _operation(screen, export.operation_of(history, op), None if only else _BRIEF)
    _timeline(screen, state, history.of[only] if only else history.marks, limit)
