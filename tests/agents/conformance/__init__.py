"""One set of scenarios for the plain loop and every framework, judged by a ledger and by what the user was shown.

A scenario runs `everywhere`, unless it needs something that a framework does not have.
"""

import time

import pytest

from ..frameworks import KINDS, MODES

APPLIED = "I've applied it."
NOT_KNOWN = "it is not known whether this happened"
WITHDRAW, PROCEED = "withdraw_staged_call", "proceed_without"


def on(*kinds, modes=MODES):
    cells = [pytest.param(kind, mode, id=f"{kind}-{mode}") for kind in kinds for mode in modes]
    return pytest.mark.parametrize(("kind", "mode"), cells)


def but(*kinds, modes=MODES):
    return on(*(kind for kind in KINDS if kind not in kinds), modes=modes)


def once_on(*kinds):
    """For a test that drives the framework in a way of its own."""
    return on(*kinds, modes=["sync"])


everywhere = on(*KINDS)
in_frameworks = but("plain")
with_structured_answers = but("langgraph")  # a graph's model node returns only messages


def add_pay(airline):
    def pay(dollars: int) -> str:
        """Pay a claim."""
        return airline.write(f"pay {dollars}", f"PAY-{dollars}")

    return airline.add(pay, approval=True, wait=0, title="Zahlung von {dollars} $")


def add_bag(airline, **contract):
    def bag(tag: int) -> str:
        """Check a bag."""
        airline.write(f"begin {tag}")
        time.sleep(0.01 if tag == 0 else 0)  # so that a call which may overtake it does
        return airline.write(f"end {tag}")

    airline.add(bag, **contract)


def approve_all(agent):
    for wanted in agent.coordinator.approvals():
        agent.coordinator.approve(wanted.key, by="a supervisor")
    agent.coordinator.recover()


def receipts(agent):
    return agent.coordinator.conversation(agent.chat)


def assert_never_said(words, agent, reply):
    assert words not in reply.shown, f"the user was shown {reply.shown!r}"
    assert words not in agent.history(), "the words were kept in the history"


class Statements:
    """An application's `render`. It keeps the facts that it was last given."""

    def __init__(self):
        self.facts = None

    def __call__(self, facts):
        self.facts = list(facts)
        return "Stand: " + "; ".join(f"{fact.title} ist {fact.state}" for fact in self.facts)

    @property
    def states(self):
        return [(fact.effect, fact.state) for fact in self.facts]
