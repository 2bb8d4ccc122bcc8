"""From Python 3.14, an annotation may name a class that is defined later, with no quotes and no `__future__` import.

`make smoke` runs these on such a Python.
"""

import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field

from saga import Absent, Call, InvalidCall, Partial, effect
from saga.testing import TestCoordinator, check_contract, explore

if TYPE_CHECKING:
    from decimal import Decimal as Unimported

if sys.version_info < (3, 14):  # noqa: UP036
    pytest.skip("annotations are evaluated at once before Python 3.14", allow_module_level=True)


def order_key(order: Order) -> str:
    return f"order:{order.id}"


@effect(idempotent=True, key=order_key, writes=order_key)
def book(call: Call, order: Order, spares: Annotated[list[Order], Field(max_length=1)]) -> Ticket | Partial[Ticket]:
    call.deps.append(("book", order, spares))
    return Ticket(order.id)


@book.compensate(idempotent=True)
def cancel(call: Call, result: Ticket) -> None:
    call.deps.append(("cancel", call.args["order"], result))


class Order(BaseModel):
    id: int


@dataclass
class Ticket:
    number: int


def test_arguments_and_results_come_back_from_the_journal_as_that_class(make):
    seen = []
    with make([book], deps=lambda: seen).saga("trip") as s:
        book({"id": 1}, [{"id": 2}])
        s.suspend(60)
    make([book], deps=lambda: seen).abort("trip")
    assert seen == [("book", Order(id=1), [Order(id=2)]), ("cancel", Order(id=1), Ticket(1))]


def test_arguments_are_validated_as_that_class(make):
    with make([book]).saga(), pytest.raises(InvalidCall, match="order: id: Field required"):
        book({}, [])


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("form", ["function", "decorated", "partial", "method", "callable object"])
def test_a_local_class_serves_every_kind_of_callable(form):
    def echo(seat: Seat | None) -> list[Seat]:
        return [seat]

    class Desk:
        def __call__(self, seat: Seat | None) -> list[Seat]:
            return [seat]

    forms = {
        "function": echo,
        "decorated": logged(echo),
        "partial": functools.partial(echo),
        "method": Desk().__call__,
        "callable object": Desk(),
    }
    tool = effect(forms[form], read_only=True)

    class Seat(BaseModel):
        row: int

    with TestCoordinator([tool]) as coordinator, coordinator.saga():
        assert tool({"row": 3}).value == [Seat(row=3)]


def test_a_probes_answer_is_restored_as_that_class():
    @effect(stageable=False)
    def reserve() -> Seat:
        raise ConnectionError

    @reserve.probe(settles_within=0)
    def find(call: Call) -> Seat | Absent:
        return Seat(3)

    @dataclass
    class Seat:
        row: int

    with TestCoordinator([reserve]) as coordinator, coordinator.saga():
        assert reserve().value == Seat(3)


def test_a_name_that_stays_undefined_is_refused_where_it_is_needed():
    @effect
    def pay(amount: Unimported) -> None: ...

    with pytest.raises(TypeError, match=r"pay: .*Unimported.* Define or import it before the effect is registered"):
        TestCoordinator([pay])


def test_hooks_may_name_what_only_a_type_checker_imports():
    called = set()

    def hook(name, answer=None):
        def fn(it: Unimported) -> Unimported:
            called.add(name)
            return answer

        return fn

    def deps(scope: Unimported) -> Unimported:
        called.add("deps")

    @effect(open_world=True, approval=hook("approval", False))
    def mail(call: Call) -> None: ...

    with TestCoordinator([mail], deps=deps, checks=[hook("check")], on_event=hook("event")) as it, it.saga():
        mail()
    assert called == {"approval", "check", "deps", "event"}


def test_the_test_kit_takes_such_functions_too():
    rows = {}

    @effect(idempotent=True)
    def put(call: Call) -> None:
        rows[call.key] = 1

    def world(clock: Unimported) -> Unimported:
        rows.clear()
        return rows

    def plan(coordinator: Unimported) -> None:
        with coordinator.saga():
            put()

    def invariant(world: Unimported) -> bool:
        return len(world) <= 1

    def observe() -> Unimported:
        return dict(rows)

    assert explore(plan, invariant, effects=[put], world=world, depth=1).endings["committed"]
    assert not check_contract(put, {}, observe=observe, patience=0.1, save=None).disproved


def test_a_langchain_tool_becomes_an_effect():
    from langchain_core.tools import BaseTool

    from saga.integrations.langchain import as_effect

    if TYPE_CHECKING:
        from langgraph.types import Command

    class Find(BaseTool):
        def _run(self, row: int) -> Seat:
            return Seat(row)

    class Jump(BaseTool):
        def _run(self) -> Command: ...

    find = as_effect(Find(name="find", description=""), read_only=True)

    @dataclass
    class Seat:
        row: int

    with TestCoordinator([find]) as coordinator, coordinator.saga():
        assert find(3).value == Seat(3)
    assert as_effect(Jump(name="jump", description="")).name == "jump"
