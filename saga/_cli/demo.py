"""`saga demo`."""

import typer

commands = typer.Typer()


@commands.command()
def demo() -> None:
    """Book a trip through four faults, bare and inside a saga. Needs no key or server."""
    from .._demo.display import show

    if not show():
        raise typer.Exit(1)
