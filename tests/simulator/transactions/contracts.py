"""Random transactional contracts. Each of their functions adds one row to the application's table."""

from functools import cache
from random import Random

from saga import Call, Retry, effect

from ..contracts import Request, Spec, Terms

VARIANTS = 600
_BY_TOKEN = Terms(0.0, "bounded")  # like a call with a probe that can conclude, it may never stay open


class SqlSpec(Spec):
    """A transactional effect."""


@cache
def draw_spec(number):
    rng = Random(f"sql {number}")
    plain = SqlSpec(f"sql{number}", _BY_TOKEN, None, None, None, *[False] * 5)
    if rng.random() < 0.08:
        return plain._replace(read_only=True)
    return plain._replace(
        undo=_BY_TOKEN if rng.random() < 0.55 else None,
        confirm=_BY_TOKEN if rng.random() < 0.12 else None,
        stageable=rng.choice((None, None, None, True, False)),
        keyed=rng.random() < 0.15,
        writes=rng.random() < 0.35,
        waits_long=rng.random() < 0.3,
    )


def _options(rng):
    return {
        "wait": rng.choice((0, 0.5, 3, 3)),
        "retry": Retry(rng.choice((1, 1, 2, 3, 5)), backoff=rng.choice((0.1, 0.5)), max_backoff=5),
    }


def _run(spec, kind, asks, call):
    request = Request(spec, kind, asks, call)
    call.connection.connection.driver_connection.world.service.write_row(request)
    return request


def _follow_up(spec, kind):
    def follow_up(call: Call, result: str) -> str:
        return _run(spec, kind, "send", call)

    return follow_up


@cache
def declare(spec):
    rng = Random(spec.name)

    def tool(call: Call, tag: str, resources: str, needs: str | None = None) -> str:
        return _run(spec, "do", "read" if spec.read_only else "send", call)

    def preview(call: Call) -> str:
        return _run(spec, "do", "preview", call)

    def each_letter(resources):
        return list(resources)

    declared = effect(
        tool,
        name=spec.name,
        transactional=True,
        stageable=spec.stageable,
        key="{tag}" if spec.keyed else None,
        writes=each_letter if spec.writes else None,
        read_only=spec.read_only,
        **_options(rng) | ({"wait": 5000} if spec.waits_long else {}),
    )
    if spec.undo:
        declared.compensate(**_options(rng))(_follow_up(spec, "undo"))
    if spec.confirm:
        declared.confirm(**_options(rng))(_follow_up(spec, "confirm"))
    if rng.random() < 0.2 and not spec.read_only:
        declared.preview(preview)
    declared._contract.check()
    return declared._contract
