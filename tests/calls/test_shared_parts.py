"""Values whose shared parts expand past the size limit. Written out, each has 2**40 parts, so no walk would end."""

from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest
from pydantic import BaseModel
from sqlalchemy import create_engine

from saga import Aborted, Call, Denied, InvalidCall, Pending, Rejected, SagaError, effect
from saga.effects import replies
from saga.effects.expansion import expands
from saga.effects.outcomes import describe
from saga.stores import once


class Tree(BaseModel):
    children: list["Tree"] = []


class Holder(BaseModel):
    items: list[Any]


@dataclass
class Box:
    items: Any


def doubled(pair=lambda it: [it, it], leaf="x", times=40):
    for _ in range(times):
        leaf = pair(leaf)
    return leaf


def wide(leaf=None):
    return doubled(lambda it: {f"part{n}": it for n in range(300)}, leaf or {}, 5)


# Each is made inside its test: a failure's report would print an argument.
VALUES = {
    "lists": (list, doubled),
    "empty lists": (Any, lambda: doubled(leaf=[])),
    "tuples": (Any, lambda: doubled(lambda it: (it, it))),
    "dicts": (dict, lambda: doubled(lambda it: {"a": it, "b": it})),
    "ordered dicts": (Any, lambda: doubled(lambda it: OrderedDict(a=it, b=it))),
    "wide dicts": (dict, wide),
    "typed lists": (list[list[list[list[int]]]], lambda: doubled(lambda it: [it] * 1000, 1, 4)),
    "one long text": (list[str], lambda: ["x" * 10**6] * 10**6),
    "to be made into models": (Tree, lambda: doubled(lambda it: {"children": [it, it]}, {})),
    "models": (Tree, lambda: doubled(lambda it: Tree(children=[it, it]), Tree())),
    "in a model": (Holder, lambda: Holder(items=doubled())),
    "in a dataclass": (Box, lambda: Box(doubled())),
}
every_value = pytest.mark.parametrize("kind", VALUES)
TOO_LARGE = "larger than 16 MiB"


@every_value
@pytest.mark.parametrize("sensitive", [(), ("value",)])
def test_an_argument_is_refused(make, kind, sensitive):
    annotation, build = VALUES[kind]
    sent = []

    @effect(sensitive=sensitive)
    def keep(value: annotation) -> None:
        sent.append(1)

    with pytest.raises(InvalidCall, match=f"value cannot be journaled: it is {TOO_LARGE}"), make([keep]).saga():
        keep(build())
    assert not sent


@every_value
def test_a_result_is_cut_and_its_caller_gets_it_whole(make, kind):
    annotation, build = VALUES[kind]
    made = []

    @effect(stageable=False)
    def fetch() -> annotation:
        made.append(build())
        return made[0]

    coordinator = make([fetch])
    with coordinator.saga("s"):
        whole = type(fetch().value) is type(made[0])
    receipt = coordinator.receipt("s")
    assert whole and receipt.state == "committed" and receipt.operations[0].cut
    assert TOO_LARGE in receipt.operations[0].reason


def test_an_argument_that_also_holds_an_operation_is_refused(make):
    @effect
    def keep(value: Any) -> None: ...

    with pytest.raises(InvalidCall, match=TOO_LARGE), make([keep]).saga():
        keep([keep(1), doubled()])


def test_a_context_and_an_enqueued_call_are_refused(make):
    @effect
    def keep(value: Any) -> None: ...

    coordinator = make([keep])
    with pytest.raises(InvalidCall, match=TOO_LARGE):
        coordinator.saga(context={"value": doubled()})
    with coordinator._runtime.store.user_engine.begin() as connection, pytest.raises(InvalidCall, match=TOO_LARGE):
        coordinator.enqueue(connection, keep, doubled())


def test_a_snapshot_stops_its_call(make):
    sent = []

    @effect
    def change() -> None:
        sent.append(1)

    @change.snapshot
    def before(call: Call) -> Holder:
        return Holder(items=doubled())

    @change.compensate
    def restore(call: Call, result: None) -> None: ...

    with pytest.raises((Denied, Aborted), match=TOO_LARGE), make([change]).saga():
        change()
    assert not sent


def test_a_handle_does_not_hold_up_its_outcome(make):
    @effect(stageable=False, wait=0)
    def start() -> str:
        return Pending(Box(doubled()))

    coordinator = make([start])
    with pytest.raises(SagaError), coordinator.saga("s"):
        start()
    assert coordinator.receipt("s").operations[0].state == "pending"


def test_a_model_is_told_of_a_result_without_it_being_written_out(make):
    @effect(read_only=True)
    def fetch() -> Any:
        return doubled()

    with make([fetch]).turn("chat") as turn:
        assert "too large to show" in str(turn.invoke("fetch", {}))


@pytest.mark.parametrize("part", ["the arguments", "the reply"])
def test_once_refuses(part):
    engine = create_engine("sqlite://")
    with engine.begin() as db:
        once.create_table(db)
        values = {"the arguments": 1, "the reply": 1, part: Holder(items=doubled())}
        with pytest.raises(ValueError, match=f"{part} cannot be recorded.*{TOO_LARGE}"):
            once.run(db, "token", values["the arguments"], lambda db: values["the reply"])
        assert once.lookup(db, "token") is None
    engine.dispose()


def test_the_table_of_replies_still_finds_a_failure_after_shared_parts():
    def says(reply):
        sign = replies.sign_in(reply, Call("key", {}))
        return sign and (sign.says, len(str(sign)) < 600)

    assert says([wide(), {"ok": False}]) == ("failed", True)
    assert says({"error": wide({"text": "boom"})}) == ("failed", True)
    assert says({"error": wide(), "name": doubled(), "done": False}) is None
    assert says(doubled(lambda it: SimpleNamespace(**{f"part{n}": it for n in range(300)}), None, 6)) is None
    empty = replies.is_empty(wide()), replies.is_empty({"id": 1, "status": doubled()})
    assert empty == (True, False)


def test_an_error_that_holds_one_is_only_named():
    assert describe(ValueError(doubled())) == "ValueError: <a ValueError that is too large to show>"
    assert Rejected(doubled()).reason == "<a list that is too large to show>"


def test_sharing_within_the_limit_and_mere_size_are_left_alone(make):
    class Summary(BaseModel):
        count: int

    @effect(stageable=False)
    def echo(value: list) -> list:
        return value

    @effect(read_only=True)
    def summarise() -> Summary:
        return {"count": 1, "ignored": "x" * (17 << 20)}

    coordinator = make([echo, summarise])
    with coordinator.saga("s"):
        echo(doubled(times=10))
        summarise()
    assert [op.result for op in coordinator.receipt("s").operations] == [doubled(times=10), {"count": 1}]
    itself = []
    itself += [itself, itself]
    assert not expands(itself)
    with pytest.raises(InvalidCall, match="cannot be journaled"), coordinator.saga():
        echo(itself)
