"""`saga check`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .._admin import parked
from .._engine.core.base_runtime import BaseRuntime
from .._internal import runtime_of
from ..effects import profiles, tested
from ..effects.outcomes import printable
from ..effects.profiles import ANOMALIES, PROFILES, Assessment
from ..effects.tested import Standing
from ..stores.schema import VERSION
from . import options

commands = typer.Typer()

_WORDS = {"tested": "tested", "declared": "only declared", "disproved": "DISPROVED"}


@commands.command()
def check(
    target: options.Target,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROFILE", help=f"Exit with 1 unless every effect earns it. Repeatable: {', '.join(PROFILES)}."
        ),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"What saga.testing.check_contract saved. Default: {tested.FILE}, if any."),
    ] = None,
    require_tested: Annotated[
        bool, typer.Option("--require-tested", help="Exit with 1 if a promise is only declared.")
    ] = False,
    journal: Annotated[
        bool, typer.Option("--journal", help="List the live sagas that this code would park, and exit with 3 if any.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the grounds of each exclusion.")] = False,
) -> None:
    """Show which anomalies each effect's contract excludes, what would close each gap, and what is tested."""
    try:
        required = profiles.parse(require or ())
        if results and not (results := results.expanduser()).exists():
            raise ValueError(f"there is no file {results}. Run the tests that call check_contract, or mend --results")
        saved = tested.read(results or Path(tested.FILE))
    except ValueError as error:
        options.fail(str(error), 2)
    with redirect_stdout(sys.stderr), options.load(target) as coordinator:
        contracts = runtime_of(coordinator).contracts
        live, unfit = _would_park(runtime_of(coordinator)) if journal else (0, [])
    promises = {name: tested.standings(contract, saved) for name, contract in contracts.items()}
    found = [profiles.assess(it).without(_with(promises[name], "disproved")) for name, it in contracts.items()]
    if not (found or unfit):
        options.fail(f"{target} has no effects to check. Name the coordinator that was given effects=[...]", 2)
    faults = ("disproved", "declared") if require_tested else ("disproved",)
    failing = [it.effect for it in found if it.gaps(required) or _with(promises[it.effect], *faults)]
    if as_json:
        effects = [_as_data(it, promises[it.effect]) for it in found]
        of_journal = {"live": live, "parked": [it._asdict() for it in unfit]} if journal else {}
        typer.echo(json.dumps({"effects": effects, "required": required, "failing": failing, **of_journal}))
    else:
        typer.echo("\n".join([*_table(found), *(line for it in found for line in _gaps(it)), *_promises(promises)]))
        if journal:
            typer.echo(f"\nThis code would park {len(unfit):,} of {options.counted(live, 'live saga')}.")
        for saga in unfit:
            typer.echo(printable(f"{saga.id} ({saga.state}): {saga.why}"))
    for it in found:
        for status in faults:
            if names := _with(promises[it.effect], status):
                options.say(f"{it.effect} has promises that are {_WORDS[status]}: {', '.join(names)}")
        for profile in required:
            if gaps := it.gaps([profile]):
                options.say(f"{it.effect} is not {profile}: it leaves {', '.join(gaps)} open")
    if unfit:
        options.say(
            f"this code would park {options.counted(len(unfit), 'saga')}. Keep a worker with the earlier code until"
            " they have settled, or declare what changed under a new name and keep the earlier one"
        )
    if unfit or failing:
        raise typer.Exit(3 if unfit else 1)


def _would_park(runtime: BaseRuntime) -> tuple[int, list[parked.Judged]]:
    """How many sagas are live, and those that do not fit. It neither makes a journal nor migrates one."""
    store, live, unfit = runtime.store, 0, []
    with options.reported():
        if (version := store.version_if_any()) is None:
            options.fail(f"there is no journal at {options.place(store)}. Check the coordinator's database", 2)
        if version != VERSION:
            options.fail(f"the journal at {options.place(store)} is of an earlier release. Run `saga migrate` first", 2)
        for saga in parked.judge_live(store, runtime.contracts, runtime.workflows, runtime.check_names):
            live += 1
            if saga.why:
                unfit.append(saga)
    return live, unfit


def _with(promises: dict[str, Standing], *statuses: str) -> list[str]:
    return [name for name, it in promises.items() if it.status in statuses]


def _promises(by_effect: dict[str, dict[str, Standing]]) -> list[str]:
    rows = [
        (effect, name, _WORDS[it.status] + (f": {printable(it.why)}" if it.why and it.status != "tested" else ""))
        for effect, promises in by_effect.items()
        for name, it in promises.items()
    ]
    rows = rows and [("effect", "promise", "standing"), *rows]
    first, second = (max((len(row[n]) for row in rows), default=0) for n in (0, 1))
    return [""] * bool(rows) + [f"{effect:{first}}  {name:{second}}  {standing}" for effect, name, standing in rows]


def _as_data(assessment: Assessment, promises: dict[str, Standing]) -> dict[str, Any]:
    anomalies = {
        anomaly: {"name": ANOMALIES[anomaly], "excluded": finding.excluded, **asdict(finding)}
        for anomaly, finding in assessment.findings.items()
    }
    standings = {name: it._asdict() for name, it in promises.items()}
    return {"effect": assessment.effect, "profiles": assessment.profiles, "anomalies": anomalies, "promises": standings}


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
