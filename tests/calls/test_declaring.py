"""What `@effect` accepts, and what it refuses."""

import asyncio
import functools
import inspect
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from saga import Absent, Call, InvalidCall, NotSent, Rejected, Retry, Unresolved, effect

from .service import BRIEF, QUICK, ChangeOfPlan, lost_reply, raises, replies, states

spellings = pytest.mark.parametrize("spell", [lambda d: d, lambda d: d()], ids=["bare", "called"])


def book(item: str) -> str:
    """Book an item."""
    return f"booked {item}"


@spellings
def test_every_decorator_works_bare_and_called(make, spell):
    log = []

    @spell(effect)
    def hold(item: str) -> str:
        log.append("hold")
        raise ConnectionError

    @spell(hold.snapshot)
    def old(call):
        log.append("snapshot")

    @spell(hold.preview)
    def quote(call):
        log.append("preview")

    @spell(hold.probe)
    def find(call):
        log.append("probe")
        return "h-1"

    @spell(hold.confirm)
    def keep(call, result):
        log.append(f"confirm {result}")

    with make([hold]).saga():
        hold("a")
    assert log == ["preview", "snapshot", "hold", "probe", "confirm h-1"]


@spellings
@pytest.mark.parametrize("slot", ["compensate", "confirm"])
def test_an_undo_and_a_confirm_have_their_own_key_and_probe(make, service, spell, slot):
    hold = service.effect("hold", undo=False, stageable=False)

    @spell(getattr(hold, slot))
    def follow(call, result):
        service.write("follow", call, result)

    spell(follow.probe)(lambda call: service.find(call))
    service.next("follow", lost_reply)
    coordinator = make([hold])
    with coordinator.saga("s") as s:
        key = hold("a").key
        s.suspend(3600)
    receipt = coordinator.abort("s") if slot == "compensate" else coordinator.commit("s")
    assert (receipt.state in ("aborted", "committed"), service.ledger) == (True, ["hold a", "follow hold-1"])
    assert service.calls("follow")[0].key != key


def test_an_existing_tool_needs_no_edit_and_stays_usable(make):
    declared = effect(book, stageable=False)
    assert (declared.fn, declared.name, declared.__name__, declared.__doc__) == (book, "book", "book", book.__doc__)
    assert inspect.signature(declared) == inspect.signature(book)
    with make([declared]).saga():
        assert declared("a").value == declared(item="a").value == book("a")


class Client:
    def book(self, item: str) -> str:
        return book(item)

    async def __call__(self, item: str) -> str:
        return book(item)


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def in_region(region: str, item: str) -> str:
    return book(item)


def call_last(item: str, *, call: Call) -> str:
    return book(call.args["item"])


def positional_only(call: Call, item: str, /) -> str:
    return book(item)


def quoted(call: "Call", item: "str") -> "str":
    return book(item)


@pytest.mark.parametrize(
    "tool",
    [
        Client().book,
        Client(),
        logged(book),
        logged(Client().__call__),
        functools.partial(in_region, "eu"),
        lambda call, item: book(item),
        call_last,
        positional_only,
        quoted,
    ],
    ids=["method", "object", "wrapped", "wrapped async", "partial", "lambda", "call last", "positional", "quoted"],
)
def test_any_callable_can_be_an_effect(make, tool):
    declared = effect(tool, name="book", stageable=False)
    with make([declared]).saga() as s:
        assert s.call(declared, "a").value == "booked a"
    assert [(op.effect, op.args) for op in s.receipt.operations] == [("book", {"item": "a"})]


def test_a_partials_keywords_are_the_tools_own_and_are_not_journaled(make):
    def send(item: str, token: str) -> bool:
        return token == "hunter2"

    declared = effect(functools.partial(send, token="hunter2"), name="send", stageable=False)
    with make([declared]).saga() as s:
        assert declared("a").value is True
        with pytest.raises(InvalidCall, match="no argument 'token'"):
            declared("a", token="mine")
    assert [op.args for op in s.receipt.operations] == [{"item": "a"}]


def test_annotations_validate_arguments_and_results(make):
    class Seat(BaseModel):
        row: Annotated[int, Field(gt=0)]

    @effect(stageable=False)
    def move(seat: "Seat", by: int = Field(default=1, le=5)) -> "Seat":
        return {"row": str(seat.row + by)}

    with make([move]).saga() as s:
        assert move({"row": "3"}).value == Seat(row=4)
        with pytest.raises(InvalidCall, match="seat: row: Input should be greater than 0"):
            move({"row": 0})
        with pytest.raises(InvalidCall, match="by: Input should be less than or equal to 5"):
            move({"row": 1}, 6)
    assert [op.args for op in s.receipt.operations] == [{"seat": {"row": 3}, "by": 1}]


def test_a_tool_may_name_its_arguments_as_it_likes(make):
    @effect(stageable=False)
    def odd(effect: int, self: int, call: int, **rest: int) -> int:
        return effect + self + call + rest["fn"]

    with make([odd]).saga() as s:
        assert odd(effect=1, self=2, call=3, fn="4").value == s.call(odd, effect=1, self=2, call=3, fn=4).value == 10


def test_durations_may_be_timedeltas(make, service):
    hour, instant = timedelta(hours=1), timedelta(milliseconds=1)
    probe = {"settles_within": hour, "every": instant, "give_up_after": hour}
    declared = service.effect(idempotent=hour, timeout=hour, wait=hour, retry=Retry(2, instant, instant), probe=probe)
    service.next("book", raises(NotSent(retry_after=instant)), lost_reply)
    with make([declared], lease=hour).saga(resume_within=hour):
        declared("a")
    assert service.ledger == ["book a"]


class TestClassify:
    @staticmethod
    def classify(reply):
        if isinstance(reply, ConnectionRefusedError):
            return NotSent("refused")
        return Rejected(reply) if isinstance(reply, str) and reply.startswith("Error:") else None

    def test_it_maps_replies_and_exceptions(self, make, service):
        declared = service.effect(classify=self.classify)
        service.next("book", raises(ConnectionRefusedError()), replies("Error: sold out"))
        with make([declared]).saga():
            with pytest.raises(Rejected, match="sold out"):
                declared("a")
            assert declared("b").value == "book-1"
        assert (service.ledger, len(service.requests)) == (["book b"], 3)

    @pytest.mark.parametrize("faults", [[lost_reply], []], ids=["an error it does not know", "it breaks"])
    def test_what_it_cannot_place_is_unknown(self, make, service, faults):
        declared = service.effect(classify=self.classify if faults else lambda reply: reply["ok"], wait=BRIEF)
        service.next("book", *faults)
        with pytest.raises(Unresolved), make([declared]).saga() as s:
            declared("a")
        assert (states(s.receipt), service.ledger) == (["unknown"], ["book a"])


@pytest.mark.parametrize(
    ("options", "attached", "says"),
    [
        ({"verify": True}, None, "verify needs a probe"),
        ({"commutes": "adds"}, "snapshot", "commutes"),
        ({"read_only": True}, "compensate", "read_only"),
        ({"read_only": True}, "confirm", "read_only"),
        ({"read_only": True, "writes": "a"}, None, "read_only"),
        ({"read_only": True, "key": "{item}"}, None, "read_only"),
        ({"read_only": True, "open_world": True}, None, "read_only"),
        ({"read_only": True, "stageable": True}, None, "read_only"),
        ({"key": "order:{itme}"}, None, "key uses 'itme'"),
        ({"key": "order:{result.id}"}, None, "key uses 'result'"),
        ({"reads": ["a", "{}"]}, None, "reads uses ''"),
        ({"writes": lambda order: order}, None, "writes uses 'order'"),
    ],
)
def test_a_contract_that_contradicts_itself_is_refused_when_it_is_registered(make, options, attached, says):
    declared = effect(book, **options)
    if attached:
        getattr(declared, attached)(lambda call, result=None: None)
    with pytest.raises(ValueError, match=f"effect 'book': .*{says}"):
        make([declared])


def test_a_refused_contract_can_be_mended(make):
    declared = effect(book, verify=True, retry=QUICK)
    with pytest.raises(ValueError, match="probe"):
        make([declared])
    declared.probe(lambda call: "seen")
    with make([declared]).saga():
        booked = declared("a")
    assert booked.state == "confirmed"


@pytest.mark.parametrize(
    "options",
    [
        {"idempotant": True},
        {"idempotent": "yes"},
        {"idempotent": -1},
        {"open_world": "false"},
        {"commutes": True},
        {"timeout": 0},
        {"wait": float("nan")},
        {"retry": 3},
        {"name": ""},
        {"name": "a\nb"},
        {"classify": asyncio.sleep},
        {"key": True},
        {"key": ["a:{item}", "b:{item}"]},
        {"key": "order:{item"},
        {"writes": 3},
        {"reads": ["a", None]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        effect(book, **options)


def test_functions_that_cannot_be_effects_are_refused(make):
    def generator(item):
        yield item

    def unnamed(*items): ...

    def undefined(item: "Nowhere"): ...  # noqa: F821

    for tool, says in [("book", "keywords"), (generator, "generator"), (unnamed, "items"), (undefined, "Nowhere")]:
        with pytest.raises(TypeError, match=says):
            make([effect(tool)])


def test_an_attachment_must_fit_come_once_and_come_before_registering(make):
    declared = effect(book)
    with pytest.raises(TypeError, match=r"undo must take \(call, result\)"):
        declared.compensate(lambda call, result, more: None)
    with pytest.raises(TypeError, match=r"probe must take \(call\)"):
        declared.probe(lambda: Absent())
    declared.probe(lambda call: Absent())
    with pytest.raises(ValueError, match="already has its probe"):
        declared.probe(lambda call: Absent())
    make([declared])
    with pytest.raises(ValueError, match="already registered"):
        declared.compensate(lambda call, result: None)


def test_only_effects_with_distinct_names_can_be_registered(make):
    declared = effect(book)
    undo = declared.compensate(lambda call, result: None)
    for stranger in (book, undo):
        with pytest.raises(TypeError, match="not an effect"):
            make([stranger])
    with pytest.raises(ValueError, match="two effects are named 'book'"):
        make([declared, effect(book)])
    with pytest.raises(ChangeOfPlan), make([declared, declared, effect(book, name="other")]).saga() as s:
        declared("a")
        raise ChangeOfPlan
    assert states(s.receipt) == ["compensated"]
