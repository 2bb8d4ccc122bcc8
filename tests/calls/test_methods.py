"""`@effect` on a method works on its instance."""

import copy

import pytest

from saga import Absent, Call, InvalidCall, effect

from .service import QUICK, ChangeOfPlan


class Desk:
    def __init__(self):
        self.tickets = {}

    @effect(retry=QUICK, writes="ticket:{title}")
    def open_ticket(self, call: Call, title: str) -> str:
        self.tickets[call.key] = title
        raise ConnectionError("the reply was lost")

    @open_ticket.probe(settles_within=0)
    def find_ticket(self, call: Call) -> str | Absent:
        return call.key if call.key in self.tickets else Absent()

    @open_ticket.compensate
    def close_ticket(self, call: Call, result: str) -> None:
        del self.tickets[result]


def test_it_is_a_tool_of_its_instance_and_so_are_its_probe_and_undo(make):
    desk, other = Desk(), Desk()
    coordinator = make([desk.open_ticket])
    assert list(coordinator.tools()[0]["function"]["parameters"]["properties"]) == ["title"]
    with coordinator.saga():
        kept = desk.open_ticket("No toner").value
    with pytest.raises(ChangeOfPlan), coordinator.saga():
        desk.open_ticket("No paper")
        raise ChangeOfPlan
    assert (desk.tickets, other.tickets) == ({kept: "No toner"}, {})
    desk.close_ticket(Call("k"), kept)
    assert desk.tickets == {}


@pytest.mark.parametrize("another", [lambda desk: Desk(), copy.copy])
def test_another_instance_is_another_effect(make, another):
    desk = Desk()
    with make([desk.open_ticket]).saga(), pytest.raises(InvalidCall, match="not registered"):
        another(desk).open_ticket("No toner")
    assert desk.tickets == {}


def test_without_an_instance_it_is_refused(make):
    with pytest.raises(ValueError, match="register it from its instance"):
        make([Desk.open_ticket])


def test_a_read_can_be_its_probe_and_a_subclass_can_replace_its_undo(make):
    class Shelf:
        def __init__(self):
            self.items = []

        def look(self, item: str) -> dict:
            return {"there": item in self.items}

        @effect(retry=QUICK)
        def put(self, item: str) -> None:
            self.items.append(item)
            raise ConnectionError("the reply was lost")

        @put.compensate
        def take(self, call: Call) -> None:
            self.items.remove(call.args["item"])

        put.probe_by(look, done=lambda seen, call: seen["there"], settles_within=0)

    class Archive(Shelf):
        def take(self, call: Call) -> None:
            self.items.append("struck out")

    archive = Archive()
    with pytest.raises(ChangeOfPlan), make([archive.put]).saga():
        archive.put("map")
        raise ChangeOfPlan
    assert archive.items == ["map", "struck out"]
