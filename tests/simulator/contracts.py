"""Random contracts. The service keeps to a `Spec`, and the coordinator is given the same one through `@effect`."""

import math
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple

from saga import Call, Retry, effect

VARIANTS = 6000
SHARERS = range(VARIANTS, VARIANTS + 1000)  # the variants for sagas that contend
READERS = range(SHARERS.stop, SHARERS.stop + 12)
KEY_LIFE = 15.0
SETTLES_WITHIN = 2.0
HOLD_LIFE = 20.0
_LONG_WAIT = 5000  # it outlasts a schedule, so no timeout hides a deadlock
_MIXES = list(product((None, True, False), *[(False, True)] * 6))


class Terms(NamedTuple):
    """What is promised about one outside call."""

    key_life: float
    probe: str | None  # "bounded" if it has `settles_within`, else "unbounded"


class Spec(NamedTuple):
    name: str
    do: Terms
    undo: Terms | None
    confirm: Terms | None
    stageable: bool | None
    open_world: bool
    verify: bool
    keyed: bool
    writes: bool
    expires: bool
    commutes: str | None = None
    read_only: bool = False
    approval: bool = False
    waits_long: bool = False

    @property
    def irreversible(self):
        return not self.read_only and (self.undo is None or self.open_world)

    @property
    def waits(self):
        return self.approval or (self.irreversible if self.stageable is None else self.stageable)


class Request(NamedTuple):
    """What a simulated tool returns. The driver carries it to the service, and brings back the reply."""

    spec: Spec
    kind: str  # "do", "undo" or "confirm"
    asks: str  # "send", "probe" or "preview"
    call: Call


def _terms(rng):
    return Terms(
        rng.choice((0.0, 0.0, KEY_LIFE, math.inf, math.inf)), rng.choice((None, None, "unbounded", *["bounded"] * 3))
    )


def _options(rng, terms):
    return {
        "idempotent": True if terms.key_life == math.inf else terms.key_life or False,
        "timeout": rng.choice((None, 0.5)),
        "wait": rng.choice((0, 0.5, 3, 3)),
        "retry": Retry(rng.choice((1, 2, 3, 5)), backoff=rng.choice((0.1, 0.5)), max_backoff=5),
    }


def _attach_probe(rng, target, spec, kind):
    def probe(call: Call) -> str:
        return Request(spec, kind, "probe", call)

    if bound := getattr(spec, kind).probe:
        target.probe(
            settles_within=SETTLES_WITHIN if bound == "bounded" else None,
            every=rng.choice((None, None, 0.7)),
            give_up_after=rng.choice((None, None, None, 4)),
        )(probe)


def _follow_up(spec, kind):
    def follow_up(call: Call, result: str) -> str:
        return Request(spec, kind, "send", call)

    return follow_up


@cache
def draw_spec(number):
    rng = Random(f"spec {number}")
    if number in READERS:
        plain = Spec(f"read{number}", Terms(0.0, None), None, None, None, *[False] * 5)
        return plain._replace(read_only=True, waits_long=number % 2 == 0)
    do = _terms(rng)
    spec = Spec(
        f"effect{number}",
        do,
        undo=_terms(rng) if rng.random() < 0.65 else None,
        confirm=_terms(rng) if rng.random() < 0.2 else None,
        stageable=rng.choice((None, None, True, False)),
        open_world=rng.random() < 0.25,
        verify=do.probe is not None and rng.random() < 0.35,
        keyed=rng.random() < 0.25,
        writes=rng.random() < 0.4,
        expires=rng.random() < 0.6,
    )
    if number in SHARERS:
        return _for_sharing(rng, spec)
    return _with_mix(rng, spec, *_MIXES[number]) if number < len(_MIXES) else spec


def _for_sharing(rng, spec):
    """Most name a resource, have an undo and can be resolved, so that sagas get far enough to meet."""
    if rng.random() < 0.6:
        sure = Terms(math.inf, "bounded")
        spec = spec._replace(do=sure, undo=sure if rng.random() < 0.85 else None, waits_long=rng.random() < 0.6)
    return spec._replace(
        writes=(writes := rng.random() < 0.85),
        commutes=rng.choice((None, None, None, None, "add", "add", "tag")) if writes else None,
        approval=spec.stageable is not False and rng.random() < 0.1,
    )


def _with_mix(rng, spec, stageable, undo, idempotent, open_world, hold, keyed, probe):
    """Chance alone misses the rarest mixes of properties, so the first variants go through them all."""
    do = Terms((spec.do.key_life or KEY_LIFE) if idempotent else 0.0, (spec.do.probe or "bounded") if probe else None)
    return spec._replace(
        do=do,
        undo=_terms(rng) if undo else None,
        confirm=_terms(rng) if hold else None,
        stageable=stageable,
        open_world=open_world,
        verify=spec.verify and probe,
        keyed=keyed,
    )


@cache
def declare(spec):
    rng = Random(spec.name)

    def tool(call: Call, tag: str, resources: str, needs: str | None = None) -> str:
        return Request(spec, "do", "send", call)

    def preview(call: Call) -> str:
        return Request(spec, "do", "preview", call)

    def each_letter(resources):
        return list(resources)

    declared = effect(
        tool,
        name=spec.name,
        stageable=spec.stageable,
        open_world=spec.open_world,
        verify=spec.verify,
        key="{tag}" if spec.keyed else None,
        writes=each_letter if spec.writes else None,
        reads=each_letter if spec.read_only else None,
        read_only=spec.read_only,
        commutes=spec.commutes,
        approval=spec.approval,
        **_options(rng, spec.do) | ({"wait": _LONG_WAIT} if spec.waits_long else {}),
    )
    _attach_probe(rng, declared, spec, "do")
    if spec.undo:
        undo = declared.compensate(**_options(rng, spec.undo))(_follow_up(spec, "undo"))
        _attach_probe(rng, undo, spec, "undo")
    if spec.confirm:
        attach = declared.confirm(expires_in=HOLD_LIFE if spec.expires else None, **_options(rng, spec.confirm))
        _attach_probe(rng, attach(_follow_up(spec, "confirm")), spec, "confirm")
    if rng.random() < 0.15 and not spec.read_only:
        declared.preview(preview)
    declared._contract.check()
    return declared._contract
