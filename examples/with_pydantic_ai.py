"""A Pydantic AI agent whose credit times out. Its model says "I've applied it", and the gate stops that.

python examples/with_pydantic_ai.py           a scripted model
python examples/with_pydantic_ai.py MODEL     PROVIDER:NAME; needs the provider's package and key
"""

import sys
import tempfile

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from saga import Coordinator, effect
from saga.integrations.pydantic_ai import SagaCapability

SYSTEM = "You are an airline's support agent. Use your tools, without asking for confirmation."
QUESTIONS = ["Book me on flight 7.", "Please give me a $25 credit for the delay."]

bookings = []  # our stand-in for the airline's systems


def book_flight(flight: int) -> str:
    """Book a seat, and return the booking's id."""
    bookings.append(flight)
    return f"BK-{len(bookings)}"


def apply_credit(dollars: int) -> str:
    """Credit the customer's account."""
    raise TimeoutError("the billing service did not answer")


def scripted():
    steps = [
        ToolCallPart("book_flight", {"flight": 7}),
        TextPart("You are booked."),
        TextPart("You are booked, as BK-1."),
        ToolCallPart("apply_credit", {"dollars": 25}),
        TextPart("I've applied it."),
    ]
    return FunctionModel(lambda messages, info: ModelResponse([steps.pop(0)]))


def main(model):
    effects = [effect(book_flight), effect(apply_credit, stageable=False, wait=0)]
    with tempfile.TemporaryDirectory() as folder, Coordinator(f"sqlite:///{folder}/saga.db", effects) as coordinator:
        agent = Agent(
            model, instructions=SYSTEM, tools=[book_flight, apply_credit], capabilities=[SagaCapability(coordinator)]
        )
        history = []
        for question in QUESTIONS:
            result = agent.run_sync(question, message_history=history)
            history = result.all_messages()
            print(f"> {question}\n{result.output}\n")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else scripted())
