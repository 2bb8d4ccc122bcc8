"""The state of the whole journal, read when metrics are collected. It covers sagas that no live process owns."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, NoOpMeterProvider, Observation

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.loading import view
from .._engine.core.logs import log
from .._rules.state import SagaState
from ..stores import statistics
from ..stores.errors import StoreError
from ..stores.store import Store, Stored

MOST = 1000  # sagas read in one collection. One that has not changed is not read again
_BATCH = 100
_GLOBAL = NoOpMeterProvider()  # stands for the global provider, which may be set later
_WATCHED = WeakKeyDictionary[MeterProvider, set[BaseRuntime]]()

_GAUGES = {
    "saga.journal.up": ("", "1 if the journal could be read"),
    "saga.outbox.lag": ("s", "How long work has been due that no worker has taken"),
    "saga.unknown.age": ("s", "Since the first attempt of the oldest write whose outcome is unknown"),
    "saga.unknown": ("", "Writes whose outcome is unknown"),
    "saga.attention": ("", "Sagas that need a person"),
    "saga.torn": ("", "Unfinished sagas that have lost part of their history"),
    "saga.disputed": ("", "Disputed calls that have no verdict yet"),
    "saga.unread": ("", "Unfinished sagas that the other gauges leave out"),
}


class _Summary(NamedTuple):
    attention: bool
    unknown_since: list[float]
    disputes: list[str]
    torn: bool = False


def _summary(saga: SagaState) -> _Summary:
    unknown = [leg.first_sent for leg in saga.open if leg.state == "unknown" and not leg.op.read_only]
    disputes = [source for leg in saga.disputes for source in leg.disputed_by or ["evidence"]]
    return _Summary(saga.needs_attention, [at for at in unknown if at], disputes)


def _summary_of(stored: Stored) -> _Summary | None:
    if stored.unreadable:
        return None
    return _Summary(True, [], [], torn=True) if stored.torn else _summary(view(stored))


_Known = dict[str, tuple[statistics.Head, _Summary | None]]  # by uid. None if it cannot be read here


def watched(meter: Meter, provider: MeterProvider | None) -> set[BaseRuntime]:
    """Those whose journals a provider's gauges report. It ignores a second gauge of one name, so there is one set."""
    runtimes = set[BaseRuntime]()
    if (shared := _WATCHED.setdefault(provider or _GLOBAL, runtimes)) is runtimes:
        _Gauges(meter, runtimes)
    return shared


class _Gauges:
    def __init__(self, meter: Meter, runtimes: set[BaseRuntime]) -> None:
        self._runtimes = runtimes
        self._known: dict[str, _Known] = {}  # by journal
        self._unreported: dict[str, list[Observation]] = {}
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._observe, name)], unit, description)

    def _observe(self, name: str, options: CallbackOptions) -> list[Observation]:
        """The gauges of one collection share a reading: a gauge that asks again starts the next."""
        if (found := self._unreported.pop(name, None)) is None:
            readings = self._read()
            found, self._unreported = readings.pop(name), readings
        return found

    def _read(self) -> dict[str, list[Observation]]:
        stores = (runtime.store for runtime in self._runtimes.copy())
        journals = {f"{it.name}#{it.schema}" if it.schema else it.name: it for it in stores}
        readings: dict[str, list[Observation]] = {name: [] for name in _GAUGES}
        known = {journal: self._known.get(journal, {}) for journal in journals}
        for journal, store in journals.items():
            where = {"saga.journal": journal}
            try:
                lag, heads = statistics.longest_due(store), statistics.unfinished(store)
                known[journal] = _catch_up(store, heads, known[journal])
            except StoreError as error:
                log.warning("the gauges cannot be read: %s", error)
                readings["saga.journal.up"].append(Observation(0, where))
                continue
            sagas = [summary for _, summary in known[journal].values() if summary]
            unknown, now = [at for saga in sagas for at in saga.unknown_since], store.now()
            for name, value in {
                "saga.journal.up": 1,
                "saga.outbox.lag": lag,
                "saga.unknown.age": max(now - min(unknown, default=now), 0.0),
                "saga.unknown": len(unknown),
                "saga.attention": sum(saga.attention for saga in sagas),
                "saga.torn": sum(saga.torn for saga in sagas),
                "saga.unread": len(heads) - len(sagas),
            }.items():
                readings[name].append(Observation(value, where))
            disputes = Counter(source for saga in sagas for source in saga.disputes)
            for source in ("audit", "person", "evidence"):
                readings["saga.disputed"].append(Observation(disputes[source], {**where, "saga.source": source}))
        self._known = known
        return readings


def _catch_up(store: Store, heads: list[statistics.Head], before: _Known) -> _Known:
    """Past the limit a saga keeps its last summary, and those that were never read go first."""
    known = {head.uid: before[head.uid] for head in heads if head.uid in before}
    changed = [head for head in heads if head.uid not in known or known[head.uid][0] != head]
    changed = sorted(changed, key=lambda head: known[head.uid][0].updated if head.uid in known else 0.0)[:MOST]
    for start in range(0, len(changed), _BATCH):
        batch = {head.uid: head for head in changed[start : start + _BATCH]}
        for stored in store.load_many(list(batch)):
            known[stored.uid] = batch[stored.uid], _summary_of(stored)
    return known
