"""A1 to A8, judged by what services recorded. It knows nothing of our journal, so it can judge any system."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from .._rules.transitions import SETTLED
from ..effects.outcomes import printable
from ..effects.profiles import ANOMALIES

Act = Literal["do", "undo", "confirm", "read", "reaction"]

END = math.inf


@dataclass(frozen=True)
class Record:
    """One line of a service's ledger. Records of one time count in the order given."""

    at: float
    saga: str
    key: str
    """Of the operation, also on its undo, its confirm and reactions to it. Any of its `call.key`s will do."""
    action: Act = "do"
    """A `reaction` is an outsider's, to the operation: an email was read, an offer was taken."""
    _: KW_ONLY
    intent: str | None = None
    """What the operation is for, such as `pay order 42`, if that could be done under more than one key."""
    landed: bool = True
    """False for a request that changed nothing, or had not yet."""
    partial: bool = False
    irreversible: bool = False
    """It has no undo, or outsiders see it."""
    hold: bool = False
    """It is not final without a confirm."""
    resources: Collection[str] = ()
    commutes: str | None = None
    uses: Collection[str] = ()
    """The keys or intents of the operations whose results it was given."""

    def __post_init__(self) -> None:
        if self.action not in get_args(Act):
            raise ValueError(f"a record's action is one of {', '.join(get_args(Act))}, not {self.action!r:.80}")
        if not isinstance(self.at, int | float) or math.isnan(self.at):
            raise TypeError(f"a record's time is a number, such as time.time(), not {self.at!r:.80}")
        if self.action in ("undo", "confirm"):
            object.__setattr__(self, "key", self.key.removesuffix(f"-{self.action}"))
        object.__setattr__(self, "resources", _names(self.resources))
        object.__setattr__(self, "uses", _names(self.uses))

    def __str__(self) -> str:
        remark = " (no effect)" if not self.landed else " (in part)" if self.partial else ""
        return f"at {self.at}: {self.action} {_name(self)} in {self.saga}{remark}"


@dataclass(frozen=True)
class History:
    """What a system says of one saga. Each field that is filled in lets more be found. Times are the ledger's."""

    saga: str
    state: str
    """`committed`, `aborted`, or anything else for one that is unsettled."""
    wanted: Collection[str] = ()
    """The keys or intents that its commit counts on."""
    _: KW_ONLY
    discarded: Collection[str] = ()
    """The keys that it went on without, reads among them."""
    decided: float | None = None
    """When it was decided to commit, or infinity if it never was."""
    settled: float | None = None
    learned: Mapping[str, float] | None = None
    """By key: when the system learned that the operation had happened."""
    admits: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By anomaly: the keys or intents for which the system owns up to it."""

    def __post_init__(self) -> None:
        meant = {"commit": "committed", "abort": "aborted"}.get(word := str(self.state).strip().lower(), word)
        if meant in SETTLED and self.state != meant:
            raise ValueError(f"the state {self.state!r} would count as unsettled, and hide anomalies. Write {meant!r}")
        object.__setattr__(self, "admits", {code: _names(keys) for code, keys in self.admits.items()})
        object.__setattr__(self, "wanted", _names(self.wanted))
        object.__setattr__(self, "discarded", frozenset(_names(self.discarded)))


@dataclass(frozen=True, repr=False)
class Anomaly:
    code: str
    saga: str
    key: str
    text: str
    evidence: tuple[Record, ...]
    at: float
    """When it came about, or infinity if it is how things ended."""
    admitted: bool
    """The system's own history owns up to it. Otherwise it is silent."""

    def __repr__(self) -> str:
        head = f"{self.code} {ANOMALIES[self.code]} in {self.saga}{' (admitted)' * self.admitted}: {self.text}"
        return "\n".join(map(printable, [head, *(f"  {record}" for record in self.evidence)]))


def anomalies(ledger: Iterable[Record], histories: Iterable[History] = ()) -> list[Anomaly]:
    """Each anomaly that the records show, once for an operation. A2, A4 and A5 need histories; the rest do not."""
    judge = _Judge(ledger, histories)
    rules = (judge.repeats, judge.missing, judge.residue, judge.premature, judge.contaminated, judge.conflicts)
    found: dict[tuple[str, str, str], Anomaly] = {}
    for anomaly in (it for rule in (*rules, judge.phantoms) for it in rule()):
        found.setdefault((anomaly.code, anomaly.saga, anomaly.key), anomaly)
    return sorted(found.values(), key=lambda it: (it.code, it.at))


def _names(given: Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))


def _name(record: Record) -> str:
    return record.intent or record.key


def _conflict(one: Record, other: Record) -> bool:
    """For two that share a resource."""
    return not (one.commutes and one.commutes == other.commutes)


@dataclass(eq=False)
class _Landing:
    record: Record
    n: int
    undo: _Landing | None = None
    confirm: _Landing | None = None
    positions: list[tuple[list[_Landing], int]] = field(default_factory=list)  # in the line of each of its resources

    def stood_at(self, time: float) -> bool:
        return self.record.at <= time and (self.undo is None or self.undo.record.at > time)

    def stood_before(self, other: _Landing) -> bool:
        return self.undo is None or self.undo.n > other.n


class _Judge:
    def __init__(self, ledger: Iterable[Record], histories: Iterable[History]) -> None:
        self.records = sorted(ledger, key=lambda record: record.at)
        self.histories = {history.saga: history for history in histories}
        self.effects: list[_Landing] = []
        self.by_name: dict[str, list[_Landing]] = defaultdict(list)  # by key, and by intent
        self.by_saga: dict[str, list[_Landing]] = defaultdict(list)  # effects and confirms
        self.reads: dict[tuple[str, str], _Landing] = {}  # the last of each key, which is the one that was heard
        self.found: list[Anomaly] = []
        lines: dict[str, list[_Landing]] = defaultdict(list)
        for n, record in enumerate(self.records):
            landing = _Landing(record, n)
            if record.action == "undo":
                self._check_undo(record)
            if not record.landed or record.action == "reaction":
                continue
            if record.action == "read":
                self.reads[record.saga, record.key] = landing
            else:
                (self._land if record.action == "do" else self._follow)(landing)
            if record.action != "undo":
                for name in record.resources:
                    lines[name].append(landing)
                    landing.positions.append((lines[name], len(lines[name])))

    def anomaly(self, code: str, about: Record, text: str, at: float, *evidence: Record) -> Anomaly:
        history = self.histories.get(about.saga)
        admitted = history is not None and not {about.key, about.intent}.isdisjoint(history.admits.get(code, ()))
        ordered = tuple(sorted(dict.fromkeys(evidence), key=lambda record: record.at))
        return Anomaly(code, about.saga, about.key, text, ordered, at, admitted)

    def of(self, record: Record) -> list[_Landing]:
        """The landings so far of the operation that a record is about."""
        return self.by_name.get(record.key) or self.by_name.get(_name(record), [])

    # A1 and A3 show as the ledger is read.

    def repeats(self) -> Iterator[Anomaly]:
        return iter(self.found)

    def _land(self, landing: _Landing) -> None:
        record = landing.record
        for name in dict.fromkeys((record.key, _name(record))):
            if twin := next((it for it in self.by_name[name] if it.undo is None or it.record.key == record.key), None):
                self._twice(twin.record, record)
            self.by_name[name].append(landing)
        self.effects.append(landing)
        self.by_saga[record.saga].append(landing)

    def _follow(self, landing: _Landing) -> None:
        record, effects = landing.record, self.of(landing.record)
        if effect := next((it for it in effects if getattr(it, record.action) is None), None):
            setattr(effect, record.action, landing)
        elif effects:
            self._twice(getattr(effects[-1], record.action).record, record)
        if record.action == "confirm":
            self.by_saga[record.saga].append(landing)

    def _twice(self, first: Record, again: Record) -> None:
        what = _name(again) if again.action == "do" else f"the {again.action} of {_name(again)}"
        self.found.append(self.anomaly("A1", again, f"{what} took effect twice", again.at, first, again))

    def _check_undo(self, undo: Record) -> None:
        history, effects = self.histories.get(undo.saga), self.of(undo)
        if not effects:
            text = f"{_name(undo)} was undone, and had not happened"
            self.found.append(self.anomaly("A3", undo, text, undo.at, undo))
        elif history and history.learned is not None and undo.at < history.learned.get(undo.key, END):
            text = f"{_name(undo)} was undone while its outcome was unknown"
            self.found.append(self.anomaly("A3", undo, text, undo.at, effects[0].record, undo))

    # What a saga's state says, against what stood then and what stands at the end.

    def _moments(self, history: History) -> list[float]:
        return [END] if history.settled is None else [END, history.settled]

    def missing(self) -> Iterator[Anomaly]:
        for history in (it for it in self.histories.values() if it.state == "committed"):
            for name in history.wanted:
                landings = self.by_name.get(name, [])
                seen = [it.record for effect in landings for it in (effect, effect.undo, effect.confirm) if it]
                for time in self._moments(history):
                    if lack := _lack(landings, time):
                        text = f"it is committed, and {name} {lack}{' when it said so' * (time < END)}"
                        yield self.anomaly("A2", Record(0, history.saga, name), text, time, *seen)

    def residue(self) -> Iterator[Anomaly]:
        for effect in self.effects:
            record, history = effect.record, self.histories.get(effect.record.saga)
            if history is None or history.state not in SETTLED:
                continue
            if history.state == "aborted" or record.key in history.discarded:
                for time in filter(effect.stood_at, self._moments(history)):
                    whose = "it is aborted" if history.state == "aborted" else "it committed without it"
                    text = f"{_name(record)} {'stands' if time == END else 'stood when it settled'}, though {whose}"
                    yield self.anomaly("A4", record, text, time, record)

    def premature(self) -> Iterator[Anomaly]:
        for record in self.records:
            history = self.histories.get(record.saga)
            if history and (record.action == "confirm" or (record.action == "do" and record.irreversible)):
                about = record if record.action == "do" else Record(0, record.saga, f"{record.key}-confirm")
                what = f"{_name(about)} cannot be taken back"
                if history.decided is not None and record.at < history.decided:
                    yield self.anomaly("A5", about, f"{what}, and went out before any decision", record.at, record)
                elif record.landed and history.state == "aborted":
                    yield self.anomaly("A5", about, f"{what}, and went out for a saga that aborted", END, record)

    # What sagas and outsiders do to each other.

    def _counts(self, landing: _Landing) -> bool:
        """Whether a write or a read is part of what its saga came to."""
        record, history = landing.record, self.histories.get(landing.record.saga)
        if record.action == "read" and self.reads[record.saga, record.key] is not landing:
            return False
        if history:
            return history.state == "committed" and record.key not in history.discarded and landing.undo is None
        later = (it for it in self.by_saga[record.saga] if it.n > landing.n)
        return any(it.undo is None for it in (later if record.action == "read" else [landing]))

    def _rests(self) -> Iterator[tuple[_Landing, _Landing]]:
        """Pairs of a read or a write, and an undone effect that it saw, overwrote or was given."""
        for effect in self.effects:
            if effect.undo:
                for line, start in effect.positions:
                    for later in (line[n] for n in range(start, len(line))):
                        if not effect.stood_before(later):
                            break
                        action = later.record.action
                        if action == "read" or (action == "do" and _conflict(effect.record, later.record)):
                            yield later, effect
            for used in (self.by_name.get(name) for name in effect.record.uses):
                if used and all(it.undo for it in used):
                    yield effect, used[-1]

    def contaminated(self) -> Iterator[Anomaly]:
        for user, used in self._rests():
            if used.undo and self._counts(user):
                text = f"{_name(user.record)} rests on {_name(used.record)}, which was undone"
                yield self.anomaly("A6", user.record, text, END, used.record, user.record, used.undo.record)

    def _final(self, saga: str) -> float:
        """From when nothing of a saga could be undone. Without its times, that is not held against anyone."""
        history = self.histories.get(saga)
        if history is None or history.decided is None:
            return -END
        if history.settled is None and history.state in SETTLED:
            return -END
        records = [it.record for it in self.by_saga[saga] if it.record.at >= history.decided]
        releases = [it.at for it in records if it.irreversible or it.action == "confirm"]
        return min([END if history.settled is None else history.settled, *releases])

    def conflicts(self) -> Iterator[Anomaly]:
        for saga, landings in self.by_saga.copy().items():
            final = self._final(saga)
            last = {name: it for it in landings for name in it.record.resources}
            for effect in (it for it in landings if it.record.action == "do"):
                for name, (line, start) in zip(effect.record.resources, effect.positions, strict=True):
                    again = effect.undo or last[name]
                    for later in (line[n] for n in range(start, len(line))):
                        ours, theirs = effect.record, later.record
                        if not effect.stood_before(later) or (theirs.at >= final and later.n >= again.n):
                            break
                        if theirs.saga == saga or theirs.action == "read" or not _conflict(ours, theirs):
                            continue
                        if later.n < again.n and later.stood_before(again):
                            text = f"{_name(theirs)} wrote {name} between two writes of {saga}"
                            yield self.anomaly("A7", theirs, text, again.record.at, ours, theirs, again.record)
                        elif theirs.at < final:
                            text = f"{_name(theirs)} wrote {name} while {saga} could still undo its own write"
                            yield self.anomaly("A7", theirs, text, theirs.at, ours, theirs)

    def phantoms(self) -> Iterator[Anomaly]:
        for reaction in (it for it in self.records if it.action == "reaction" and it.landed):
            if (effects := self.of(reaction)) and all(it.undo for it in effects) and (undo := effects[-1].undo):
                record = effects[-1].record
                text = f"{_name(record)} was undone, but an outsider's reaction to it was not"
                yield self.anomaly("A8", record, text, undo.record.at, record, reaction, undo.record)


def _lack(landings: list[_Landing], time: float) -> str | None:
    standing = [it for it in landings if it.stood_at(time)]
    whole = [it for it in standing if not it.record.partial]
    if not standing:
        return "was undone" if any(it.record.at <= time for it in landings) else "had not happened"
    if not whole:
        return "happened only in part"
    if all(it.record.hold and not (it.confirm and it.confirm.record.at <= time) for it in whole):
        return "was only held, and not made final"
    return None
