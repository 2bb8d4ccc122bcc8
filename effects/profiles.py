"""What a contract earns: the anomalies that it excludes, those that it leaves open, and what would close each gap.

An anomaly is excluded if the coordinator prevents it unaided. One that a person's verdict must prevent is open.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .contract import Action, Contract

ANOMALIES = {
    "A1": "duplicated effect",
    "A2": "missing committed effect",
    "A3": "orphaned compensation",
    "A4": "uncompensated residue",
    "A5": "premature externalization",
    "A6": "contaminated speculation",
    "A7": "conflicting externalization",
    "A8": "phantom compensation",
}
PROFILES = {
    "unknown-safe": ("A1", "A2", "A3"),
    "compensation-safe": ("A4",),
    "speculation-safe": ("A5", "A6"),
    "externally-mediated": ("A7", "A8"),
}


@dataclass(frozen=True)
class Finding:
    why: str
    fix: str | None = None
    """The declaration that would close the gap. None if the anomaly is excluded."""
    rests_on: tuple[str, ...] = ()
    """What an exclusion takes on trust about the service, such as `idempotent` or `undo.settles_within`."""

    @property
    def excluded(self) -> bool:
        return self.fix is None


@dataclass(frozen=True)
class Assessment:
    effect: str
    findings: dict[str, Finding]
    """By anomaly, from A1 to A8."""

    @property
    def profiles(self) -> list[str]:
        return [profile for profile in PROFILES if not self.gaps([profile])]

    def gaps(self, profiles: Iterable[str] = PROFILES) -> dict[str, Finding]:
        """The open anomalies that keep it from these profiles."""
        wanted = {anomaly for profile in profiles for anomaly in PROFILES[profile]}
        return {anomaly: it for anomaly, it in self.findings.items() if anomaly in wanted and not it.excluded}

    def without(self, disproved: Collection[str]) -> Assessment:
        """An exclusion falls with any promise that it rests on: the coordinator acts on each, true or not."""
        findings = dict(self.findings)
        for anomaly, it in findings.items():
            if false := " and ".join(name for name in dict.fromkeys(it.rests_on) if name in disproved):
                findings[anomaly] = Finding(f"a test disproved {false}", "only what the service does", it.rests_on)
        return Assessment(self.effect, findings)


def parse(given: object) -> tuple[str, ...]:
    """Profiles in their usual order, from a name, names with commas between them, or a collection of those."""
    parts = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    names = {name.strip().lower().replace("_", "-") for part in parts for name in str(part).split(",")}
    if unknown := sorted(names - PROFILES.keys()):
        raise ValueError(f"there is no profile {unknown[0][:80]!r}; the profiles are {', '.join(PROFILES)}")
    return tuple(profile for profile in PROFILES if profile in names)


def assess(contract: Contract, *, physical: bool = False) -> Assessment:
    """With `physical`, for a saga that has physical backout."""
    if contract.read_only:
        findings = dict.fromkeys(ANOMALIES, Finding("it changes nothing")) | {"A6": _of_a_read(contract)}
        return Assessment(contract.name, findings)
    physical = physical and contract.transactional and not contract.approval
    staged = contract.approval is True or (contract.waits_for_commit and not physical)
    undone = contract.undo is not None and not physical and not (staged and contract.irreversible)
    use = _Use(contract, staged, physical, undone)
    return Assessment(contract.name, {anomaly: rule(use) for anomaly, rule in zip(ANOMALIES, _RULES, strict=True)})


class _Use(NamedTuple):
    """How the coordinator treats a write."""

    contract: Contract
    staged: bool  # always: a predicate for approval, or a call's place in the DAG, stages only some calls
    physical: bool
    undone: bool  # an abort can come after it, and sends its undo

    @property
    def early(self) -> bool:
        """It cannot be taken back, and goes before the decision."""
        return self.contract.irreversible and not (self.staged or self.physical)


_STAGE = "stageable=True"
_ROLLED_BACK = Finding("nobody sees it before the decision, and an abort rolls it back")
_MEANS = {"idempotent": "a re-send with its key", "settles_within": "its probe"}


def _resolution(contract: Contract, kind: str, *, may_resend: bool = True) -> Finding:
    """Whether a lost reply to the effect, its undo or its confirm is resolved, whether or not the call landed."""
    action, its = contract.action(kind), "" if kind == "do" else f" to its {kind}"
    assert action
    if contract.transactional:
        return Finding("its token commits with its mutation")
    means = ("idempotent",) * (may_resend and action.can_resend) + ("settles_within",) * _can_conclude(action)
    if means:
        why = f"a lost reply{its} is resolved by {' or '.join(_MEANS[name] for name in means)}"
        return Finding(why, rests_on=tuple(name if kind == "do" else f"{kind}.{name}" for name in means))
    where = "" if kind == "do" else f" on its {kind}"
    if action.probe and not action.probe.needs_handle:
        why = f"its probe cannot show that a lost request{its} never landed, so a person decides"
        return Finding(why, f"settles_within= on {'its probe' if kind == 'do' else f'the probe of its {kind}'}")
    if not may_resend:
        why = "an abort cannot send it again to learn its outcome, so a person decides"
        return Finding(why, "a probe with settles_within=")
    if action.key_life:
        why = f"its key does not outlive two timeouts, so after a lost reply{its} a person decides"
        return Finding(why, f"a shorter timeout={where}")
    return Finding(f"after a lost reply{its}, a person decides whether it happened", f"idempotent={where}")


def _can_conclude(action: Action) -> bool:
    return action.probe is not None and action.probe.settles_within is not None


def _both(first: Finding, second: Finding) -> Finding:
    if first.excluded != second.excluded:
        return second if first.excluded else first
    why = "; ".join(dict.fromkeys((first.why, second.why)))
    fix = None if first.excluded else f"{first.fix} and {second.fix}"
    return Finding(why, fix, first.rests_on + second.rests_on)


def _with_confirm(contract: Contract, finding: Finding) -> Finding:
    return _both(finding, _resolution(contract, "confirm")) if contract.confirm else finding


def _duplicate(use: _Use) -> Finding:
    return _with_confirm(use.contract, _resolution(use.contract, "do"))


def _missing(use: _Use) -> Finding:
    """What a service has accepted is never sent again, so only the probe can expose a false success."""
    contract = use.contract
    finding = _with_confirm(contract, _resolution(contract, "do", may_resend=not contract.verify))
    if not finding.excluded or contract.transactional:
        return finding
    if contract.verify:
        return Finding("it commits only once its probe has seen it", rests_on=finding.rests_on)
    return Finding("it commits only on a reply of success", rests_on=("reply", *finding.rests_on))


def _orphaned_undo(use: _Use) -> Finding:
    if not use.undone:
        return _ROLLED_BACK if use.physical else Finding("no undo is ever sent for it")
    return _resolution(use.contract, "do", may_resend=not use.contract.irreversible)


def _residue(use: _Use) -> Finding:
    if use.undone:
        finding = _resolution(use.contract, "undo")
        if not finding.excluded:
            return finding
        return Finding(f"an abort undoes it, and {finding.why}", rests_on=("undo", *finding.rests_on))
    if use.early:
        return Finding("it runs at once, and has no undo", _STAGE)
    return _ROLLED_BACK if use.physical else Finding("once it has landed, the saga can no longer abort")


def _premature(use: _Use) -> Finding:
    if use.early:
        return Finding("it cannot be taken back, and goes before the saga is decided", _STAGE)
    if use.staged or use.physical:
        return _ROLLED_BACK if use.physical else Finding("it waits for the commit")
    return Finding("only what can be undone, unseen by outsiders, goes before the commit", rests_on=("undo",))


def _of_a_read(contract: Contract) -> Finding:
    if contract.isolated:
        return Finding("it cannot see other sagas' unsettled writes", rests_on=("isolated",))
    if contract.reads:
        return Finding("its saga's commit waits for the writers that it may have seen", rests_on=("reads",))
    return Finding("it may see a write that is later undone, and its saga would still commit", "reads=")


def _contaminated(use: _Use) -> Finding:
    if not use.undone:
        return _ROLLED_BACK if use.physical else Finding("it is never undone")
    if use.contract.writes:
        return Finding("if it is undone, sagas that read its resources abort", rests_on=("writes",))
    return Finding("another saga or branch may use it, and commit after it is undone", "writes=")


def _conflicting(use: _Use) -> Finding:
    contract = use.contract
    if not contract.writes:
        return Finding("it names no resource, so it is not ordered with other sagas' writes", "writes=")
    return Finding("writers of its resources take turns", rests_on=("writes", *["commutes"] * bool(contract.commutes)))


def _phantom(use: _Use) -> Finding:
    if not use.contract.open_world:
        return Finding("it is not open-world")
    if use.early:
        return Finding("outsiders can react to it, and the saga can still abort", _STAGE)
    return Finding("it is released last, and never undone")


_RULES: tuple[Callable[[_Use], Finding], ...] = (
    _duplicate, _missing, _orphaned_undo, _residue, _premature, _contaminated, _conflicting, _phantom
)  # fmt: skip
