"""A decorator sees a call as it was made, and an annotation for unfinished work describes what that work gives."""

import functools
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import Future

import pytest

from saga import Call, InvalidCall, effect

from .service import ChangeOfPlan

MISSING = object()


def watched(seen):
    def create(call: Call, name: str, size: int = 1, region: str = "us", *, session=MISSING) -> None: ...

    @functools.wraps(create)
    def wrapper(*args, **kwargs):
        seen.append(([it for it in args if not isinstance(it, Call)], {k: v for k, v in kwargs.items() if k != "call"}))
        return create(*args, session="injected", **kwargs)

    return effect(wrapper)


@pytest.mark.parametrize(
    ("args", "kwargs"), [(["a"], {}), (["a", 1], {}), ([], {"name": "a"}), (["a"], {"region": "us"})], ids=str
)
def test_a_decorator_gets_the_arguments_as_they_were_passed_even_in_a_worker(make, args, kwargs):
    with make([create := watched([])]).saga("s") as s:
        create(*args, **kwargs)
        s.commit_later(60)
    worker = make([watched(seen := [])])
    worker.recover()
    assert (seen, worker.receipt("s").state) == ([(args, kwargs)], "committed")
    assert worker.receipt("s").operations[0].args == {"name": "a", "size": 1, "region": "us"}


def test_the_way_of_passing_is_no_part_of_a_calls_identity(make):
    coordinator = make([create := watched(seen := [])])
    for args, kwargs in (["a"], {}), ([], {"name": "a", "size": 1}):
        with coordinator.saga("s"):
            create(*args, **kwargs)
    assert len(seen) == 1


def test_a_ref_keeps_its_place(make):
    name, create = effect(lambda: "a", name="name"), watched(seen := [])
    with make([name, create]).saga():
        create(name(), 2)
    assert seen == [(["a", 2], {})]


def test_an_iterable_can_be_read_by_the_caller_and_again_by_the_undo(make):
    freed = []

    @effect
    def hold(rows: Iterable[int]) -> Iterable[int]:
        return [*rows]

    hold.compensate(lambda call, result: freed.extend(result))
    with pytest.raises(ChangeOfPlan), make([hold]).saga():
        assert list(hold((1, 2)).value) == [1, 2]
        raise ChangeOfPlan
    assert freed == [1, 2]


@pytest.mark.parametrize(("hint", "value"), [(Future[int], 7), (Awaitable[int], 7), (Iterator[int], [7])], ids=str)
def test_work_may_be_annotated_as_what_it_is(make, hint, value):
    def count():
        future = Future()
        future.set_result(7)
        return (n for n in value) if isinstance(value, list) else future

    count.__annotations__["return"] = hint
    with make([tool := effect(count, stageable=False)]).saga():
        assert tool().value == value


def test_reads_compare_by_result_and_no_operation_is_indexed(make):
    look = effect(lambda name: {"kim": {"id": 1}, "lee": {"id": 1}}.get(name), name="look", read_only=True)
    with make([look]).saga():
        assert look("kim") == look("lee") != look("nobody")
        assert look("nobody") == None  # noqa: E711
        with pytest.raises(InvalidCall, match=r"\.value"):
            look("kim")["id"]


def test_a_method_with_no_instance_to_keep_its_effect_is_refused():
    class Slotted:
        __slots__ = ()

        @effect
        def send(self) -> None: ...

    with pytest.raises(TypeError, match=r"Declare effect\(instance\.method\)"):
        Slotted().send()
