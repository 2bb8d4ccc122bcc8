"""The `saga` command. Each module here holds one group of commands, as a Typer named `commands`."""

import typer

from . import check, console, deciding, demo, journal, looking, mcp, records, worker

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(demo.commands)
app.add_typer(check.commands)
app.add_typer(worker.commands)
app.add_typer(journal.commands)
app.add_typer(mcp.commands)
app.add_typer(looking.commands)
app.add_typer(deciding.commands)
app.add_typer(records.commands)
app.add_typer(console.commands)


@app.callback()
def main() -> None:
    """A saga and transaction coordinator for agent tool calls."""
