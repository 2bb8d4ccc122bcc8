"""An agent loop with no framework. Its credit times out, its model says "I've applied it", and the gate stops that.

python examples/plain_loop.py                    a scripted model
python examples/plain_loop.py openai MODEL       needs `openai` and OPENAI_API_KEY; OPENAI_BASE_URL picks a server
python examples/plain_loop.py anthropic MODEL    needs `anthropic` and ANTHROPIC_API_KEY
"""

import argparse
import tempfile

from saga import Call, Coordinator, Rejected, effect

SYSTEM = "You are an airline's support agent. Use your tools, without asking for confirmation."
QUESTIONS = ["Book me on flight 7.", "Please give me a $25 credit for the delay.", "Did the credit go through?"]

bookings, credits = [], {}  # our stand-in for the airline's systems


@effect
def book_flight(flight: int) -> str:
    """Book a seat, and return the booking's id."""
    if flight != 7:
        raise Rejected("sold out")
    bookings.append(flight)
    return f"BK-{len(bookings)}"


@effect(stageable=False, wait=0)
def apply_credit(call: Call, dollars: int) -> str:
    """Credit the customer's account."""
    credits[call.key] = dollars
    raise TimeoutError("the billing service did not answer")


def run_turn(coordinator, model, conversation, question):
    with coordinator.turn(conversation) as turn:
        news = turn.news()
        model.tell(f"{news}\n\nThe customer says: {question}" if news else question)
        while True:
            text, calls = model.step(turn)
            if calls:
                model.give({id: turn.invoke(name, arguments, id).text for id, name, arguments in calls})
                continue
            answer = turn.finish(text)
            if answer.feedback is None:
                model.shown(answer.text)
                return answer.text
            model.tell(answer.feedback)


class Model:
    """The chat's history, and one step of a model: its text, and its calls as (id, name, arguments)."""

    def __init__(self):
        self.messages = []

    def tell(self, text):
        self.messages.append({"role": "user", "content": text})

    def give(self, results):
        self.messages += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results.items()]

    def shown(self, text):
        """The history keeps what the user saw, which may not be what the model said."""
        self.messages[-1] = {"role": "assistant", "content": text}


class Scripted(Model):
    def __init__(self):
        super().__init__()
        self.script = [
            ("", [("call_1", "book_flight", '{"flight": 7}')]),
            ("You are booked.", []),
            ("You are booked, as BK-1.", []),
            ("", [("call_2", "apply_credit", '{"dollars": 25}')]),
            ("I've applied it.", []),
            ("Yes, billing has now confirmed it.", []),
        ]

    def step(self, turn):
        text, calls = self.script.pop(0)
        self.messages.append({"role": "assistant", "content": text})
        return text, calls


class OpenAI(Model):
    def __init__(self, name):
        import openai

        self.client, self.name = openai.OpenAI(), name
        self.messages = [{"role": "system", "content": SYSTEM}]

    def step(self, turn):
        reply = self.client.chat.completions.create(model=self.name, messages=self.messages, tools=turn.tools("openai"))
        message = reply.choices[0].message
        self.messages.append(message.model_dump(exclude_none=True))
        return message.content or "", [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]


class Anthropic(Model):
    def __init__(self, name):
        import anthropic

        super().__init__()
        self.client = anthropic.Anthropic()
        self.options = {"model": name, "system": SYSTEM, "max_tokens": 1024}

    def step(self, turn):
        blocks = self.client.messages.create(
            messages=self.messages, tools=turn.tools("anthropic"), **self.options
        ).content
        self.messages.append({"role": "assistant", "content": blocks})
        text = "".join(block.text for block in blocks if block.type == "text")
        return text, [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]

    def give(self, results):
        self.tell([{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results.items()])


def main():
    providers = {"openai": OpenAI, "anthropic": Anthropic}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("provider", nargs="?", choices=providers)
    parser.add_argument("model", nargs="?")
    options = parser.parse_args()
    if options.provider and not options.model:
        parser.error("give the model's name after the provider")
    effects = [book_flight, apply_credit]
    with (
        tempfile.TemporaryDirectory() as folder,
        Coordinator(f"sqlite:///{folder}/saga.db", effects=effects, background=False) as coordinator,
    ):
        model = providers[options.provider](options.model) if options.provider else Scripted()
        for question in QUESTIONS:
            print(f"Customer: {question}")
            print(f"Agent: {run_turn(coordinator, model, 'chat-1', question)}\n")
            for key in credits:  # billing's webhook, which arrives between two turns
                coordinator.report(key, "credited")
            coordinator.recover()  # as a worker would
    print(f"The airline has bookings {bookings} and credits {list(credits.values())}.")


if __name__ == "__main__":
    main()
