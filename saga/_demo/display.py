"""Plays each scene both ways, and prints the two ledgers side by side."""

from __future__ import annotations

import shlex
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from . import agents, leftovers
from .scenes import NOTHING, SCENES, WHOLE, Take, play
from .services import FIRST_STATUS

_INTRODUCTION = """\
A scripted agent books a trip: a flight, a hotel hold, a payment and an email.
Bare, it retries on an error, sends no keys and takes any reply for success.
The services are local stand-ins, and each table shows their own ledgers."""
_INVITATION = """\
These sagas are kept, with one that needs attention and one that needs approval.
No worker is running, so what you decide is recorded and not carried out.
To look at them, in the terminal or in a browser:"""


def show() -> bool:
    """Returns whether every receipt agreed with the ledger."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_INTRODUCTION)
    folder = Path(tempfile.mkdtemp(prefix="saga-demo-"))
    sound = true = 0
    for number, scene in enumerate(SCENES, 1):
        console.print(f"\n{number}. {scene.title}", style="bold")
        console.print(scene.story)
        bare, saga = play(scene, folder, in_saga=False), play(scene, folder, in_saga=True)
        console.print(_table(bare, saga))
        console.print("Receipt", style="bold")
        console.print(Padding.indent(str(saga.receipt), 2))
        sound += _is_sound(bare)
        true += saga.receipt_is_true
    console.print(f"\nBare: a whole trip or nothing in {sound} of {len(SCENES)} runs.", style="bold")
    console.print(f"In a saga: in {true} of {len(SCENES)}, with a receipt that says which.", style="bold")
    leftovers.leave(journal := agents.journal_in(folder))
    console.print(f"\n{_INVITATION}\n")
    for command in ("attention", "console"):
        console.print(" ", shlex.join([sys.executable, "-m", "saga", command, "--database", journal]), soft_wrap=True)
    return true == len(SCENES)


def _is_sound(take: Take) -> bool:
    return take.finding in (WHOLE, NOTHING)


def _table(*takes: Take) -> Table:
    table = Table(box=box.SQUARE)
    table.add_column("Ledger")
    for heading in ("Bare", "In a saga"):
        table.add_column(heading, width=31)
    for service in FIRST_STATUS:
        cells = ("\n".join(f"{it.what} {it.status}" for it in take.ledger if it.service == service) for take in takes)
        table.add_row(service, *(cell or "-" for cell in cells))
    table.add_section()
    if deaths := [f"pid {take.killed.pid}, exit status {take.killed.returncode}" for take in takes if take.killed]:
        table.add_row("killed", *deaths)
    table.add_row("result", *(Text(take.finding, "green" if _is_sound(take) else "red") for take in takes))
    return table
