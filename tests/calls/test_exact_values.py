"""What a tool, an undo or a replay gets through the journal cannot be told from what a direct call gives it."""

import dataclasses
import enum
import random
import subprocess
import sys
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, TypeAdapter, model_validator

from saga import Aborted, Call, Conflict, Diverged, InvalidCall, Pending, SagaError, Unresolved, effect
from saga.effects import parameters, shapes

from .service import both_stores


class Status(enum.StrEnum):
    PAID = "paid"


class Colour(enum.Enum):
    RED = 1


class Sku(str):
    pass


class Tagged(dict):
    def tag(self, tag):
        self.label = tag
        return self


class Change(BaseModel):
    city: str | None = None
    phone: str | None = Field(None, alias="phoneNumber")
    price: float = 0
    note: Any = None


class Urgent(Change):
    level: int = 1


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    changes: list[Change] = []
    by_name: dict[str, Change] = {}
    token: str = Field("", exclude=True)
    _tenant: str = PrivateAttr("")

    @cached_property
    def size(self):
        return len(self.changes)


class Frozen(BaseModel, frozen=True):
    a: int = 0
    b: int = 0


class Sloppy(BaseModel):
    city: str = None
    phone: str = None

    @model_validator(mode="after")
    def one_at_a_time(self):
        assert len(self.model_fields_set) == 1
        return self


class Dated(Sloppy):
    day: date = Field(default_factory=date.today)


@dataclasses.dataclass(frozen=True)
class Line:
    amount: float
    change: Change
    status: Status = Status.PAID


class Moon(tzinfo):
    def __init__(self, hours):
        self.offset = timedelta(hours=hours)

    def utcoffset(self, moment):
        return self.offset


Point = namedtuple("Point", "x y")
LISBON = ZoneInfo("Europe/Lisbon")
ZONES = [
    *(None, UTC, LISBON, timezone(timedelta(hours=1)), timezone(timedelta(hours=1), "CET")),
    *(tz.gettz("Europe/Lisbon"), tz.UTC, tz.tzlocal(), tz.tzoffset("IST", 19800), tz.tzstr("EST5EDT")),
    TypeAdapter(datetime).validate_python("2031-01-01T00:00+02:00").tzinfo,
]
# An ordinary hour, one that Lisbon skips, and one that it has twice.
CLOCKS = [datetime(2031, 3, 26, 9), datetime(2031, 3, 30, 1, 30), datetime(2031, 10, 26, 1, 30)]
KEYS = ["z", "a", "$", 1, 2.0, None, Status.PAID, Sku("k"), (1, True), Point(3, 4)]
LEAVES = [*KEYS, True, 1.0, -0.0, Decimal("1.50"), Decimal("1E+2"), b"x", HTTPStatus.OK, date(2031, 1, 1), 2**70]
REFUSED = [Colour.RED, Path("/a"), bytearray(b"x"), Change(), Tagged().tag("x"), datetime(2031, 1, 1, tzinfo=Moon(3))]


def picture(value):
    """All that a function could notice of a value."""
    if isinstance(value, BaseModel):
        fields = [getattr(value, name) for name in type(value).model_fields]
        parts = [sorted(value.model_fields_set), picture([fields, value.model_extra, value.__pydantic_private__])]
    elif dataclasses.is_dataclass(value):
        parts = picture(vars(value))
    elif isinstance(value, Mapping):
        parts = [getattr(value, "default_factory", None), [*map(picture, value.items())], getattr(value, "label", None)]
    elif isinstance(value, set | frozenset):
        parts = sorted(repr(picture(item)) for item in value)
    elif isinstance(value, list | tuple | deque):
        parts = [getattr(value, "maxlen", None), *map(picture, value)]
    elif isinstance(value, datetime):
        parts = [repr(value), value.tzname(), value.utcoffset(), (value + timedelta(days=150)).utcoffset()]
    else:
        parts = repr(value)
    return type(value), parts


def untyped(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        moment = rng.choice(CLOCKS).replace(tzinfo=rng.choice(ZONES), fold=rng.randrange(2))
        return rng.choice([moment, moment.timetz(), rng.choice(LEAVES), rng.choice(LEAVES)])
    items = [untyped(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(KEYS, len(items))
    pairs = dict(zip(keys, items, strict=True))
    mappings = [pairs, OrderedDict(pairs), defaultdict(list, pairs), UserDict(pairs), MappingProxyType(pairs)]
    return rng.choice([items, tuple(items), Point(items, 1), set(keys), Counter(keys), Tagged(pairs), *mappings])


def change(rng):
    fields = {"city": rng.choice([None, "York"]), "phoneNumber": None, "price": 2, "note": untyped(rng, 1)}
    return Change(**dict(rng.sample(sorted(fields.items()), rng.randrange(5))))


def order(rng):
    made = Order(by_name={name: change(rng) for name in rng.sample("abc", 2)}, extra=untyped(rng, 1))
    made.changes.append(change(rng))
    assert made.size
    return made


KINDS = [
    (Any, untyped),
    (Any, lambda rng: untyped(rng, 3)),
    (Change | None, change),
    (Order, order),
    (Line, lambda rng: Line(rng.choice([1, True, 1.5]), change(rng), rng.choice(["paid", Status.PAID]))),
    (deque[Frozen], lambda rng: deque([Frozen(a=1), Frozen(b=0)], rng.choice([None, 3]))),
    (Dated, lambda rng: Dated(city="York")),
    (Sloppy, lambda rng: Sloppy(**{rng.choice(["city", "phone"]): "x"})),
]


def tool(annotation, seen, name="tool", **options):
    def do(value: annotation) -> annotation:
        seen.append(("do", picture(value)))
        return value

    def before(call) -> annotation:
        return call.args["value"]

    declared = effect(do, name=name, **options)
    declared.snapshot(before)
    declared.compensate(
        lambda call, result: seen.append(("undo", *map(picture, (call.args["value"], result, call.before))))
    )
    return declared


@both_stores
@pytest.mark.parametrize("seed", range(4))
def test_every_way_through_the_journal_gives_what_a_direct_call_does(make, seed):
    rng, seen = random.Random(seed), []
    now = [tool(annotation, seen, f"now{n}") for n, (annotation, _) in enumerate(KINDS)]
    later = [tool(annotation, seen, f"later{n}", open_world=True) for n, (annotation, _) in enumerate(KINDS)]
    calls = [(n, generate(rng)) for n, (_, generate) in enumerate(KINDS) for _ in range(4)]
    direct = [picture(value) for _, value in calls]
    first, second = make([*now, *later]), make([*now, *later])

    for coordinator in (first, second):  # the second replays
        with coordinator.saga("at once") as s:
            assert [picture(now[n](value).value) for n, value in calls] == direct
            s.suspend(3600)
    assert seen == [("do", it) for it in direct]

    seen.clear()
    assert second.abort("at once").state == "aborted"
    assert seen == [("undo", it, it, it) for it in reversed(direct)]

    seen.clear()
    with first.saga("staged") as s:
        for n, value in calls:
            later[n](value)
        s.suspend(3600)
    assert second.commit("staged").state == "committed"
    assert sorted(map(repr, seen)) == sorted(repr(("do", it)) for it in direct)


@pytest.mark.parametrize("seed", range(4))
def test_values_beside_a_ref_and_behind_it_arrive_as_they_were(make, seed):
    rng, got = random.Random(seed), []
    result, beside, loose = change(rng), order(rng), untyped(rng)

    @effect(open_world=True)
    def draft() -> Change:
        return result

    @effect
    def send(parts: tuple[Change, Order, Any, Path, Colour], **rest: Any) -> None:
        got.append(picture([parts, rest]))

    with make([draft, send]).saga():
        send((draft(), beside, loose, Path("/a"), Colour.RED), z=loose, a=1)
    assert got == [picture([(result, beside, loose, Path("/a"), Colour.RED), {"z": loose, "a": 1}])]


def tenant_order():
    made = Order()
    made._tenant = "hunter2"
    return made


@pytest.mark.parametrize(
    ("annotation", "value", "cure"),
    [
        *((Any, {"a": [value]}, "annotate it") for value in REFUSED[:4]),
        (Any, REFUSED[4], "plain data"),
        (datetime, REFUSED[5], "use a ZoneInfo"),
        (Any, defaultdict(lambda: 1), r"use dict\(\)"),
        (Change, Urgent(), "annotate it"),
        (Order, Order(token="hunter2"), "excluded field token.*deps"),
        (Order, tenant_order(), "private attribute.*deps"),
        (Annotated[int, AfterValidator(lambda cents: cents * 100)], 5, "let validators"),
        (Annotated[datetime, AfterValidator(lambda at: at + timedelta(1))], CLOCKS[0], "let validators"),
    ],
)
def test_what_cannot_be_carried_is_refused_with_its_cure(make, annotation, value, cure):
    declared = tool(annotation, seen := [])
    with make([declared]).saga(), pytest.raises(InvalidCall, match=cure) as caught:
        declared(value)
    assert seen == [] and "hunter2" not in str(caught.value)


@pytest.mark.parametrize("result", REFUSED, ids=lambda it: type(it).__name__)
def test_a_result_that_cannot_be_carried_reaches_its_caller_and_is_never_replayed_changed(make, result):
    fetch = effect(lambda: result, name="fetch", read_only=True)
    with make([fetch]).saga("s"):
        assert fetch().value is result
    with make([fetch]).saga("s"), pytest.raises(SagaError, match="not at hand"):
        _ = fetch().value


def test_a_value_beside_a_ref_is_not_sent_as_plain_data_for_want_of_an_annotation(make):
    draft, send = effect(lambda: 1, name="draft", open_world=True), tool(Any, seen := [])
    with pytest.raises(SagaError, match="annotate it"), make([draft, send]).saga():
        send([draft(), Colour.RED])
    assert seen == []


def test_annotations_still_coerce(make):
    declared = tool(tuple[float, dict[str, int], Change], seen := [])
    with make([declared]).saga():
        declared([1, OrderedDict(a="2"), {"city": "York"}])
    assert seen == [("do", picture((1.0, {"a": 2}, Change(city="York"))))]


def test_a_models_json_sets_only_the_fields_in_it(make):
    declared = tool(Order, seen := [], open_world=True)
    with make([declared]).saga() as s:
        s.invoke("tool", '{"value": {"changes": [{"phoneNumber": null}]}}')
    assert seen == [("do", picture(Order(changes=[Change(phoneNumber=None)])))]


def test_receipts_show_plain_data_and_mask_it(make):
    secret, declared = effect(lambda pin: None, name="secret", stageable=False, sensitive=["pin"]), tool(Change, [])
    with make([secret, declared]).saga() as s:
        secret("hunter2")
        declared(Change(city="hunter2", note=Point(Status.PAID, 1)))
    entry = s.receipt.operations[1]
    plain = {"city": "***", "phone": None, "price": 0, "note": ("paid", 1)}
    assert picture(entry.args["value"]) == picture(entry.result) == picture(plain)


def test_a_context_and_a_handle_keep_their_zones(make):
    at, got = CLOCKS[0].replace(tzinfo=tz.gettz("Europe/Lisbon")), []
    start = effect(lambda: Pending(at), name="start", stageable=False)
    start.probe(lambda call: got.append(picture([call.handle, call.context["at"]])) or "job-1")
    with make([start]).saga(context={"at": at}):
        start()
    assert got == [picture([at, at])]


def test_pytz_zones_keep_their_rules(make):
    pytz = pytest.importorskip("pytz")
    lisbon = pytz.timezone("Europe/Lisbon")
    winter = lisbon.localize(CLOCKS[0])
    moments = [winter, winter + timedelta(90), lisbon.localize(CLOCKS[2], is_dst=True), time(9, tzinfo=lisbon)]
    moments += [CLOCKS[0].replace(tzinfo=zone) for zone in (lisbon, pytz.utc, pytz.FixedOffset(90))]
    declared = tool(Any, seen := [])
    with make([declared]).saga():
        declared(moments)
    assert seen == [("do", picture(moments))]


WORKER = """
import collections, enum, sys
from saga import Coordinator, effect
if sys.argv[2] != "without the class":
    class Level(enum.IntEnum):
        HIGH = 2
send = effect(lambda value: print(repr(value)), name="send", open_world=True)
with Coordinator(sys.argv[1], effects=[send], background=False) as coordinator:
    if sys.argv[2] == "stage":
        for id in ("with the class", "without the class"):
            with coordinator.saga(id) as s:
                send(collections.namedtuple("Row", "id level")(1, Level.HIGH))
                s.suspend(3600)
    else:
        print(coordinator.commit(sys.argv[2]).operations[0].reason, file=sys.stderr)
"""


def test_another_process_finds_a_class_by_its_name_or_sends_nothing(url):
    def run(step):
        return subprocess.run([sys.executable, "-c", WORKER, url, step], capture_output=True, text=True)

    assert run("stage").returncode == 0
    assert run("with the class").stdout == "Row(id=1, level=<Level.HIGH: 2>)\n"
    lacking = run("without the class")
    assert lacking.stdout == "" and "does not have that class" in lacking.stdout + lacking.stderr


class TestDefaults:
    @pytest.mark.parametrize("sentinel", [object(), (1, 2), [], Colour.RED, Frozen(), Sku("unset"), Decimal(0)])
    @pytest.mark.parametrize("by_ref", [False, True])
    def test_a_sentinel_is_itself(self, make, sentinel, by_ref):
        got = []
        draft = effect(lambda: 1, name="draft", open_world=True)
        send = effect(lambda n, tags=sentinel: got.append(tags is sentinel), name="send", open_world=True)
        with make([draft, send]).saga("s") as s:
            send(draft() if by_ref else 1)
            send(2, sentinel)
            s.suspend(3600)
        make([draft, send]).commit("s")
        assert got == [True, True]

    def test_one_that_the_function_fills_is_filled_and_a_repeat_still_joins(self, make):
        ledger = []

        @effect(wait=0, stageable=False)
        def pay(cents: int, log=ledger) -> None:
            log.append(cents)
            raise TimeoutError

        with suppress(SagaError), make([pay]).saga() as s:
            for _ in range(2):
                with pytest.raises(Unresolved):
                    pay(5)
            s.suspend(3600)
        assert ledger == [5]

    def test_an_equal_value_that_was_given_is_not_the_default(self, make):
        ledger = []
        pay = effect(lambda log=ledger: log.append(1), name="pay")
        with make([pay]).saga():
            pay([])
        assert ledger == []

    def test_a_staged_call_keeps_the_default_that_it_was_made_with(self, make):
        got = []
        old, new = (effect(lambda to=to: got.append(to), name="mail", open_world=True) for to in [("a",), ("b",)])
        with make([old]).saga("s") as s:
            old()
            s.suspend(3600)
        make([new]).commit("s")
        assert got == [("a",)]


class TestIdentity:
    MOVE, MOVE_AND_CLEAR = Change(city="York"), Change(city="York", phoneNumber=None)

    @pytest.fixture
    def first_release(self, monkeypatch):
        """It stored the same plain form, with no notes."""

        @contextmanager
        def without_notes():
            with monkeypatch.context() as patch:
                for module in (shapes, parameters):
                    patch.setattr(module, "with_notes", lambda stored, notes: stored)
                yield

        return without_notes

    def update(self, sent, **options):
        @effect(**options)
        def update(call: Call, user: str, change: Change) -> None:
            sent.append(change.model_dump(exclude_unset=True))

        return update

    def test_a_model_that_makes_two_partial_updates_gets_both(self, make):
        with make([self.update(sent := [], open_world=True)]).saga() as s:
            for given in ({"city": "York"}, {"city": "York"}, {"phoneNumber": None, "city": "York"}):
                s.invoke("update", {"user": "u", "change": given})
        assert sent == [{"city": "York"}, {"city": "York", "phone": None}]

    def test_a_run_from_the_top_with_other_fields_diverges(self, make):
        update = self.update(sent := [])
        with make([update]).saga("s"):
            update("u", self.MOVE)
        with pytest.raises(Diverged), make([update]).saga("s"):
            update("u", self.MOVE_AND_CLEAR)
        assert len(sent) == 1

    def test_the_order_of_a_dicts_keys_is_no_part_of_it(self, make):
        declared = tool(dict[str, Change], seen := [])
        for value in ({"a": self.MOVE, "b": self.MOVE_AND_CLEAR}, {"b": self.MOVE_AND_CLEAR, "a": self.MOVE}):
            with make([declared]).saga("s"):
                declared(value)
        assert len(seen) == 1

    @pytest.mark.parametrize("pruned", [False, True])
    @pytest.mark.parametrize("first", [MOVE, Change(city="York", phoneNumber=None, price=0, note=None)])
    def test_a_business_key_joins_only_the_same_fields(self, make, pruned, first):
        coordinator = make([update := self.update(sent := [], key="user:{user}")])
        with coordinator.saga():
            update("u", first)
        if pruned:
            coordinator.prune(0)
        with coordinator.saga():
            update("u", first.model_copy())
        with pytest.raises((Conflict, Aborted), match="other arguments"), coordinator.saga():
            update("u", self.MOVE_AND_CLEAR)
        assert len(sent) == 1

    @pytest.mark.parametrize("pruned", [False, True])
    def test_a_business_key_from_before_there_were_notes_joins_a_repeat(self, make, first_release, pruned):
        coordinator = make([update := self.update(sent := [], key="user:{user}")])
        with first_release(), coordinator.saga():
            update("u", self.MOVE)
        if pruned:
            coordinator.prune(0)
        with coordinator.saga():
            update("u", self.MOVE)
        assert len(sent) == 1

    def test_a_saga_from_before_there_were_notes_runs_again_from_the_top(self, make, first_release):
        update = self.update(sent := [])
        with first_release(), make([update]).saga("s") as s:
            update("u", self.MOVE)
            s.suspend(3600)
        with make([update]).saga("s") as s:
            update("u", self.MOVE)
        assert (len(sent), s.receipt.state) == (1, "committed")
