"""A LangChain agent whose credit times out. Its model says "I've applied it", and the gate stops that.

python examples/with_langchain.py           a scripted model
python examples/with_langchain.py MODEL     PROVIDER:NAME; needs the provider's package and key
"""

import sys
import tempfile

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from saga import Coordinator
from saga.integrations.langchain import SagaMiddleware, as_effect

SYSTEM = "You are an airline's support agent. Use your tools, without asking for confirmation."
QUESTIONS = ["Book me on flight 7.", "Please give me a $25 credit for the delay."]

bookings = []  # our stand-in for the airline's systems


@tool
def book_flight(flight: int) -> str:
    """Book a seat, and return the booking's id."""
    bookings.append(flight)
    return f"BK-{len(bookings)}"


@tool
def apply_credit(dollars: int) -> str:
    """Credit the customer's account."""
    raise TimeoutError("the billing service did not answer")


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted():
    steps = [
        AIMessage("", tool_calls=[{"name": "book_flight", "args": {"flight": 7}, "id": "call_1"}]),
        "You are booked.",
        "You are booked, as BK-1.",
        AIMessage("", tool_calls=[{"name": "apply_credit", "args": {"dollars": 25}, "id": "call_2"}]),
        "I've applied it.",
    ]
    return Scripted(messages=iter(steps))


def main(model):
    effects = [as_effect(book_flight), as_effect(apply_credit, stageable=False, wait=0)]
    with tempfile.TemporaryDirectory() as folder, Coordinator(f"sqlite:///{folder}/saga.db", effects) as coordinator:
        agent = create_agent(
            model,
            [book_flight, apply_credit],
            system_prompt=SYSTEM,
            middleware=[SagaMiddleware(coordinator)],
            checkpointer=InMemorySaver(),
        )
        for question in QUESTIONS:
            state = agent.invoke({"messages": [question]}, {"configurable": {"thread_id": "chat-1"}})
            print(f"> {question}\n{state['messages'][-1].text}\n")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else scripted())
