"""Our stand-in for an airline: tools as a working agent has them, and the ledger by which a turn is judged."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

import saga

AT_ONCE = {"stageable": False, "wait": 0}


class Airline:
    """If it is not `guarded`, its tools are never declared and its agents run without us."""

    def __init__(self, framework, *, guarded=True):
        self.framework, self.guarded, write = framework, guarded, self.write

        def book(flight: Annotated[int, Field(gt=0)], seats: int = 1) -> str:
            """Book seats."""
            return "Error: sold out" if flight == 13 else write(f"book {flight}", f"BK-{flight}")

        def cancel(booking: str) -> str:
            """Cancel a booking."""
            return write(f"cancel {booking}")

        def credit(dollars: int, note: str = "") -> str:
            """Credit the account. Billing takes the request, and its reply is lost."""
            return write(f"credit {dollars}", "Error: timed out")

        def hold(seat: str, meal: str = "") -> str:
            """Hold a seat."""
            if seat == "13F" or meal == "lobster":
                raise saga.Rejected("not available")
            return write(f"hold {seat}")

        def refund(dollars: int, note: str = "") -> str:
            """Refund a fare."""
            if dollars > 1000:
                raise saga.Rejected("over the limit")
            return write(f"refund {dollars}", f"RF-{dollars}")

        def weather(city: str) -> str:
            """A tool with no contract."""
            return write(f"weather {city}", "sunny")

        def classify(reply):
            return {"Error: sold out": saga.Rejected("sold out"), "Error: timed out": TimeoutError()}.get(reply)

        self.tools, self.effects = [framework.tool(weather)], []
        self.add(book, classify=classify, wait=0)
        self.add(cancel)
        self.add(credit, classify=classify, **AT_ONCE)
        self.add(hold, writes="seat:{seat}", undo=lambda call: write(f"release {call.args['seat']}"))
        self.add(refund, **AT_ONCE)
        self._usual = self.tools, self.effects

    def open(self, folder, mode="sync", url=None):
        """Start with an empty ledger and the usual tools, which take longer to make than to use."""
        self.folder, self.mode, self.coordinators = Path(folder), mode, []
        self.tools, self.effects = map(list, self._usual)
        self.url, self._ledger = url or f"sqlite:///{self.folder / 'saga.db'}", self.folder / "ledger"
        self._ledger.touch()
        return self

    def add(self, function, undo=None, **contract):
        return self.add_tool(self.framework.tool(function), undo, **contract)

    def add_tool(self, tool, undo=None, **contract):
        self.tools.append(tool)
        if not self.guarded:
            return None
        self.effects.append(self.framework.as_effect(tool, **contract))
        if undo:
            self.effects[-1].compensate(undo)
        return self.effects[-1]

    def write(self, entry, reply="ok"):
        with self._ledger.open("a") as ledger:
            ledger.write(f"{entry}\n")
        return reply

    @property
    def ledger(self):
        return self._ledger.read_text().splitlines()

    def coordinator(self, **options):
        self.coordinators.append(saga.Coordinator(self.url, self.effects, background=False, **options))
        return self.coordinators[-1]

    def agent(self, **options):
        """An agent with a coordinator of its own on the airline's journal, as another replica has."""
        return self.framework(self.tools, self.coordinator() if self.guarded else None, mode=self.mode, **options)

    def close(self):
        for coordinator in self.coordinators:
            coordinator.close()
