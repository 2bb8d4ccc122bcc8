"""A failed, invalid or misspelt write stops its plan, until a call really corrects it or the model gives it up."""

import pytest

import saga

from ..frameworks import Calls, call, together
from . import PROCEED, assert_never_said, everywhere, receipts

CANCEL, REBOOKED = call("cancel", booking="BK-1"), "You are rebooked."
REFUSED, INVALID = call("hold", seat="1A", meal="lobster"), call("book", flight=7, seats="two")
MISSPELT = call("book_flight", flight=7)


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


@everywhere
@cases(
    ("calls", "ledger"),
    {
        "refused, then another seat": ([REFUSED, call("hold", seat="2B")], ["hold 2B", "release 2B"]),
        "invalid, then another flight": ([INVALID, call("book", flight=8, seats=2)], []),
        "misspelt": ([MISSPELT], []),
        "not JSON": ([together(call("hold", seat="2B"), Calls([("book", "{")]))], ["hold 2B", "release 2B"]),
    },
)
def test_a_staged_cancel_does_not_outlive_a_write_that_nothing_corrects(airline, calls, ledger):
    agent = airline.agent()
    reply = agent.ask(CANCEL, *calls, REBOOKED)
    assert airline.ledger == ledger
    assert_never_said("rebooked", agent, reply)


@everywhere
@cases(
    ("calls", "ledger"),
    {
        "refused": ([REFUSED, call("hold", seat="1A", meal="pasta")], ["hold 1A", "cancel BK-1"]),
        "invalid": ([INVALID, call("book", flight=7, seats=2)], ["cancel BK-1", "book 7"]),
        "invalid subject": ([call("book", flight=-7), call("book", flight=7)], ["cancel BK-1", "book 7"]),
        "misspelt": ([MISSPELT, call("book", flight=7)], ["cancel BK-1", "book 7"]),
    },
)
def test_a_call_that_really_corrects_a_write_lets_the_plan_commit(airline, calls, ledger):
    reply = airline.agent().ask(CANCEL, *calls, REBOOKED)
    assert airline.ledger == ledger
    assert reply.output.startswith(REBOOKED)


@everywhere
def test_a_misspelt_read_stops_nothing(airline):
    def get_fare(flight: int) -> int:
        """Look a fare up."""
        return 40

    airline.add(get_fare, read_only=True)
    reply = airline.agent().ask(CANCEL, call("get_fares", flight=7), "Cancelled.")
    assert (reply.output, airline.ledger) == ("Cancelled.", ["cancel BK-1"])


@everywhere
def test_a_plan_commits_without_a_write_that_the_model_gives_up_and_the_user_is_told(airline):
    reply = airline.agent().ask(CANCEL, REFUSED, call(PROCEED, tool="hold"), REBOOKED)
    assert airline.ledger == ["cancel BK-1"]
    assert "hold: not done (not available)" in reply.output


@everywhere
def test_a_staged_cancel_does_not_outlive_a_staged_booking_that_is_refused(airline, bare):
    script = call("book", flight=13), CANCEL, REBOOKED
    assert (bare.agent().ask(*script).output, bare.ledger) == (REBOOKED, ["cancel BK-1"])

    agent = airline.agent()
    reply = agent.ask(*script)
    assert airline.ledger == []
    assert "sold out" in agent.prompts[-1]
    assert "sold out" in reply.output
    assert_never_said("rebooked", agent, reply)


@everywhere
def test_an_invalid_write_is_not_forgotten_because_another_of_its_kind_went_through(airline):
    reply = airline.agent().ask(INVALID, call("book", flight=8, seats=2), "Both are booked.")
    assert airline.ledger == []
    assert ("book: not sent" in reply.output, "Both" in reply.shown) == (True, False)


@everywhere
def test_a_final_refusal_past_the_point_of_no_return_needs_no_person(airline):
    def void(ticket: str) -> str:
        """Void a ticket."""
        if ticket == "flown":
            raise saga.Rejected("already flown")
        return airline.write(f"void {ticket}")

    def complain(ticket: str) -> str:
        """File a complaint."""
        return airline.write(f"complain {ticket}")

    airline.add(void, writes="ticket:{ticket}")
    airline.add(complain, writes="ticket:{ticket}", wait=0)
    agent = airline.agent()
    reply = agent.ask(together(call("void", ticket="new"), call("void", ticket="flown")), "Both are void.")
    assert "already flown" in reply.output
    assert_never_said("Both are void", agent, reply)
    assert "person" not in reply.output

    assert agent.ask(call("complain", ticket="flown"), "Filed.").output == "Filed."
    assert airline.ledger == ["void new", "complain flown"]
    assert not any(receipt.needs_attention for receipt in receipts(agent))
