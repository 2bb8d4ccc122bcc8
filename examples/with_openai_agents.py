"""An OpenAI Agents SDK agent whose credit times out. Its model says "I've applied it", and the gate stops that.

python examples/with_openai_agents.py           a scripted model
python examples/with_openai_agents.py MODEL     a model's name; needs OPENAI_API_KEY
"""

import sys
import tempfile

from agents import Agent, RunConfig, SQLiteSession, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from saga import Coordinator
from saga.integrations.openai_agents import SagaRunner, as_effect

SYSTEM = "You are an airline's support agent. Use your tools, without asking for confirmation."
QUESTIONS = ["Book me on flight 7.", "Please give me a $25 credit for the delay."]

bookings = []  # our stand-in for the airline's systems


@function_tool
def book_flight(flight: int) -> str:
    """Book a seat, and return the booking's id."""
    bookings.append(flight)
    return f"BK-{len(bookings)}"


@function_tool
def apply_credit(dollars: int) -> str:
    """Credit the customer's account."""
    raise TimeoutError("the billing service did not answer")


def scripted():
    steps = [
        function_call("book_flight", {"flight": 7}, call_id="call_1"),
        assistant_message("You are booked."),
        assistant_message("You are booked, as BK-1."),
        function_call("apply_credit", {"dollars": 25}, call_id="call_2"),
        assistant_message("I've applied it."),
    ]
    return ScriptedModel([[step] for step in steps])


def main(model):
    agent = Agent("support", instructions=SYSTEM, model=model, tools=[book_flight, apply_credit])
    effects = [as_effect(book_flight), as_effect(apply_credit, stageable=False, wait=0)]
    with tempfile.TemporaryDirectory() as folder, Coordinator(f"sqlite:///{folder}/saga.db", effects) as coordinator:
        runner, session = SagaRunner(coordinator), SQLiteSession("chat-1")
        for question in QUESTIONS:
            result = runner.run_sync(agent, question, session=session, run_config=RunConfig(tracing_disabled=True))
            print(f"> {question}\n{result.final_output}\n")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else scripted())
