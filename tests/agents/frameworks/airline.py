"""Our stand-in for an airline: tools as a working agent has them, and the ledger by which a turn is judged."""

import threading
from pathlib import Path
from typing import Annotated

from pydantic import Field

import saga


class Airline:
    def __init__(self, framework, folder):
        self.framework, self.folder, self._ledger = framework, Path(folder), Path(folder) / "ledger"
        self._ledger.touch()
        self.coordinators, self.both_in_flight = [], threading.Barrier(2)
        write = self.write

        def book(flight: Annotated[int, Field(gt=0)]) -> str:
            """Book a seat."""
            return "Error: sold out" if flight == 13 else write(f"book {flight}", f"BK-{flight}")

        def cancel(booking: str) -> str:
            """Cancel a booking."""
            return write(f"cancel {booking}")

        def credit(dollars: int) -> str:
            """Credit the account. Billing takes the request, and its reply is lost."""
            return write(f"credit {dollars}", "Error: timed out")

        def hold(seat: str) -> str:
            """Hold a seat."""
            return write(f"hold {seat}")

        def bag(tag: str) -> str:
            """Check a bag."""
            self.both_in_flight.wait(30)
            return write(f"bag {tag}")

        def refund(dollars: int) -> str:
            """Refund a fare."""
            return write(f"refund {dollars}")

        def weather(city: str) -> str:
            """A tool with no contract."""
            return write(f"weather {city}", "sunny")

        def classify(reply):
            return {"Error: sold out": saga.Rejected("sold out"), "Error: timed out": TimeoutError()}.get(reply)

        at_once = {"stageable": False, "wait": 0}
        self.tools, self.effects = [framework.tool(weather)], []
        self.add(book, classify=classify)
        self.add(cancel)
        self.add(credit, classify=classify, **at_once)
        self.add(hold).compensate(lambda call: write(f"release {call.args['seat']}"))
        self.add(bag, **at_once)
        self.add(refund, **at_once)

    def add(self, function, **contract):
        self.tools.append(self.framework.tool(function))
        self.effects.append(self.framework.as_effect(self.tools[-1], **contract))
        return self.effects[-1]

    def write(self, entry, reply="ok"):
        with self._ledger.open("a") as ledger:
            ledger.write(f"{entry}\n")
        return reply

    @property
    def ledger(self):
        return self._ledger.read_text().splitlines()

    def coordinator(self, **options):
        url = f"sqlite:///{self.folder / 'saga.db'}"
        self.coordinators.append(saga.Coordinator(url, self.effects, background=False, **options))
        return self.coordinators[-1]

    def close(self):
        for coordinator in self.coordinators:
            coordinator.close()
