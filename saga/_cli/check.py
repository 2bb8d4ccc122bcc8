"""`saga check`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..effects import profiles
from ..effects.profiles import ANOMALIES, PROFILES, Assessment
from . import options

commands = typer.Typer()


@commands.command()
def check(
    target: options.Target,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROFILE", help=f"Exit with 1 unless every effect earns it. Repeatable: {', '.join(PROFILES)}."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the grounds of each exclusion.")] = False,
) -> None:
    """Show which anomalies each effect's contract excludes, and what would close each gap. It calls no tool."""
    try:
        required = profiles.parse(require or ())
    except ValueError as error:
        options.fail(str(error), 2)
    with redirect_stdout(sys.stderr), options.load(target) as coordinator:
        found = [profiles.assess(contract) for contract in coordinator._runtime.contracts.values()]
    if not found:
        options.fail(f"{target} has no effects to check. Name the coordinator that was given effects=[...]", 2)
    failing = [it.effect for it in found if it.gaps(required)]
    if as_json:
        typer.echo(json.dumps({"effects": list(map(_as_data, found)), "required": required, "failing": failing}))
    else:
        typer.echo("\n".join([*_table(found), *(line for it in found for line in _gaps(it))]))
    for it in found:
        for profile in required:
            if gaps := it.gaps([profile]):
                options.say(f"{it.effect} is not {profile}: it leaves {', '.join(gaps)} open")
    if failing:
        raise typer.Exit(1)


def _as_data(assessment: Assessment) -> dict[str, Any]:
    anomalies = {
        anomaly: {"name": ANOMALIES[anomaly], "excluded": finding.excluded, **asdict(finding)}
        for anomaly, finding in assessment.findings.items()
    }
    return {"effect": assessment.effect, "profiles": assessment.profiles, "anomalies": anomalies}


def _table(found: list[Assessment]) -> list[str]:
    rows = [("effect", list(ANOMALIES), "profiles")]
    for it in found:
        cells = ["ok" if finding.excluded else "OPEN" for finding in it.findings.values()]
        rows.append((it.effect, cells, "all" if not it.gaps() else ", ".join(it.profiles) or "none"))
    width = max(len(name) for name, _, _ in rows)
    return [f"{name:{width}}  {''.join(f'{cell:6}' for cell in cells)}{earned}" for name, cells, earned in rows]


def _gaps(assessment: Assessment) -> list[str]:
    lines = []
    for anomaly, gap in assessment.gaps().items():
        lines += [f"  {anomaly} {ANOMALIES[anomaly]}: {gap.why}", f"     declare {gap.fix}"]
    return ["", assessment.effect, *lines] if lines else []
