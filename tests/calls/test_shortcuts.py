"""Plain values skip steps that other values take. Each shortcut must give what the general way gives."""

import copy
import enum
import random
import string
import sys
from decimal import Decimal
from typing import Annotated, Any, Literal, NewType

import pytest
from pydantic import AfterValidator, Field, PlainSerializer, StringConstraints

from saga import Call, Coordinator, effect
from saga._engine.dispatch import outcomes
from saga.effects import expansion, names, replies, reply_words
from saga.effects.contract import Action
from saga.effects.parameters import Parameters
from saga.effects.shapes import Shape
from saga.effects.signatures import Function
from saga.effects.values import Encoder


class Size(enum.StrEnum):
    SMALL = "a"


Shouted = Annotated[str, AfterValidator(str.upper)]
SCALAR_ANNOTATIONS = [
    *(Any, str, int, float, bool, None, bytes, Decimal, Size, Literal["a", 1], NewType("Id", str), Shouted),
    *(int | str, float | int, int | float, bool | int, str | None, float | None, Size | str, Shouted | str),
    *(Shouted | None, str | list[str], Annotated[int, Field(gt=0)], Annotated[str, Field(description="a name")]),
    Annotated[str, StringConstraints(strip_whitespace=True)],
    Annotated[int, PlainSerializer(str)],
    Annotated[int | str, Field(union_mode="left_to_right")],
]
ANNOTATIONS = [
    *SCALAR_ANNOTATIONS,
    *(list[it] for it in SCALAR_ANNOTATIONS),
    *(dict[str, it] for it in SCALAR_ANNOTATIONS),
    *(list, dict, list[str] | None, dict[int, str], dict[Shouted, str], tuple[str, ...], set[str]),
    Annotated[list[str], Field(max_length=1)],
]
SCALARS = [
    *(
        "",
        "a",
        " a ",
        "1",
        "$",
        "é",
        "\ud800",
        "x" * 5000,
        "failed",
        Size.SMALL,
        b"a",
        Decimal("1.0"),
        None,
        True,
        False,
    ),
    *(0, 1, -7, 2**63, -(2**200), 0.0, -0.0, 1.0, 1.5, 1e300, float("inf"), float("nan")),
]


def some_value(rng):
    alike = rng.choice(SCALARS)
    pool = [it for it in SCALARS if type(it) is type(alike)] if rng.random() < 0.7 else [*SCALARS, [1], {"a": 1}]
    items = rng.choices(pool, k=rng.randrange(4))
    keys = rng.sample(["a", "b", "v", "$", "1", 1, Size.SMALL], len(items))
    return rng.choice([alike, alike, items, dict(zip(keys, items, strict=True))])


def without_shortcuts(shape):
    general = copy.copy(shape)
    general._scalars, general._items = frozenset(), {}
    return general


def outcome_of(work, *args):
    """As text, which tells 1 from 1.0 and from True."""
    try:
        return repr(work(*args))
    except ValueError as error:
        return f"{type(error).__name__}: {error}"


def round_trip(shape, value):
    encoder = Encoder()
    stored = shape.store(shape.validate(value), encoder)
    loaded = shape.load(stored)
    assert not isinstance(value, list | dict) or (stored is not value and loaded is not stored)
    return stored, loaded, shape.load(stored, exactly=False), encoder.room


@pytest.mark.parametrize("seed", range(2))
def test_a_shape_validates_stores_and_loads_alike_without_its_shortcuts(seed):
    rng, taken = random.Random(seed), 0
    for annotation in ANNOTATIONS:
        shape = Shape(annotation)
        general = without_shortcuts(shape)
        for value in [*SCALARS, *(some_value(rng) for _ in range(60))]:
            taken += shape.keeps(value) or shape._is_flat(value)
            assert outcome_of(round_trip, shape, value) == outcome_of(round_trip, general, value), annotation
            assert outcome_of(shape.store, value) == outcome_of(general.store, value), annotation
            stored = Encoder().walk(value)  # as code with another annotation may have stored it
            assert outcome_of(shape.load, stored) == outcome_of(general.load, stored), annotation
    assert taken > 400


def test_arguments_and_results_are_journaled_alike_without_the_shortcuts():
    rng = random.Random(0)

    def through(function, args):
        parameters = Parameters(function)
        if function is general:
            parameters.shapes = {name: without_shortcuts(it) for name, it in parameters.shapes.items()}
        stored = parameters.store(parameters.bind(args, {}))
        return stored, parameters.load(stored), parameters.for_names(stored)

    for annotation in SCALAR_ANNOTATIONS:

        def tool(first, second=rng.choice(SCALARS)): ...  # noqa: B008

        tool.__annotations__ = {"first": annotation, "second": rng.choice(ANNOTATIONS), "return": annotation}
        function, general = Function(tool), Function(tool)
        general.result = without_shortcuts(function.result)
        for value in SCALARS:
            ours, theirs = (outcomes.of_tool(Action(it), value, None, Call("k")) for it in (function, general))
            assert repr(ours) == repr(theirs)
        for value in rng.sample(SCALARS, 10):
            args = (value, some_value(rng))[: rng.randint(1, 2)]
            assert outcome_of(through, function, args) == outcome_of(through, general, args), tool.__annotations__


def test_a_template_of_bare_names_gives_what_the_formatter_gives():
    rng = random.Random(0)
    for _ in range(500):
        template = "".join(rng.choices(["{a}", "{b!r}", "{a:>4}", "{b:{a}}", "{a.real}", "x:", "{{", "}}"], k=3))
        values = {name: rng.choice(["", "s", 3, 5.0, True, Size.SMALL, Decimal("1.50")]) for name in "ab"}
        try:
            plain, steady = (it.vformat(template, (), values) for it in (names._FORMATTER, names._STEADY))
        except (ValueError, AttributeError):
            continue
        assert names.Name(template).render(values) == [plain]
        assert names.render([names.Key(template)], values) == [steady]


def test_a_flat_value_expands_only_as_it_would_inside_another(monkeypatch):
    monkeypatch.setattr(expansion, "MAX_BYTES", 20_000)
    rng, answers = random.Random(0), set()
    for _ in range(300):
        shared = rng.choice(["x" * rng.randrange(4000), "é" * rng.randrange(4000), 1 << rng.randrange(16_000)])
        value = [shared] * rng.randrange(30)
        answers.add(answer := expansion.expands(value))
        assert answer == expansion.expands([value])
    assert answers == {True, False}


def test_the_fields_of_a_reply_that_are_passed_over_have_no_rule():
    """Whatever word the table knows, and whatever text its rules are written with."""
    known = {word for it in vars(reply_words).values() if isinstance(it, frozenset) for word in it}
    known |= {it for it in replies._Reader._field.__code__.co_consts if isinstance(it, str)}
    reader = replies._Reader(Call("k"), is_report=True)
    passed_over = [key for key in known | set(string.ascii_lowercase) if not replies._can_tell(key)]
    assert passed_over
    for key in passed_over:
        for value in (True, False, 1, 500, "failed", "payment.failed"):
            assert not list(reader._field(key, value, {key: value}, "", is_bare=True)), key


def test_plain_arguments_and_results_cost_no_walk(tmp_path):
    @effect(idempotent=True, stageable=False)
    def charge(account: str, cents: int, rate: float, currency: str = "usd") -> str:
        return "ch_1"

    called = set()
    with Coordinator(f"sqlite:///{tmp_path}/saga.db", effects=[charge]) as coordinator, coordinator.saga("order"):
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_qualname))
        try:
            charge("ann", 900, 1.5)
        finally:
            sys.setprofile(None)
    assert "Parameters.store" in called
    assert not called & {"Shape._validate", "Encoder.walk", "expands", "for_model"}
