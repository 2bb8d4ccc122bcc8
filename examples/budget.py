"""A check over the whole plan: each booking fits the budget, the two together do not, and nothing is bought.

python examples/budget.py [DATABASE_URL]

Without a URL, the journal is a temporary SQLite file. The travel agency is a stand-in.
"""

import sys
from tempfile import TemporaryDirectory

from saga import Aborted, Call, Coordinator, Plan, Rejected, effect

PRICES = {"flight to Lisbon": 900, "hotel by the river": 700, "guest house": 450}
sold: dict[str, str] = {}


@effect(idempotent=True)  # it has no undo, so it waits for the commit
def book(call: Call, item: str) -> None:
    sold[call.key] = item


@book.preview
def quote(call: Call) -> int:
    return PRICES[call.args["item"]]


def within_budget(plan: Plan) -> None:
    total = sum(op.preview for op in plan.operations if op.effect == "book")
    if total > plan.context["budget"]:
        raise Rejected(f"it costs {total}, and the budget is {plan.context['budget']}")


def main(url: str) -> None:
    with Coordinator(url, [book], checks=[within_budget]) as coordinator:
        for stay in ("hotel by the river", "guest house"):
            try:
                with coordinator.saga(context={"budget": 1500}):
                    book("flight to Lisbon")
                    book(stay)
            except Aborted as error:
                print(f"aborted: {error.receipt.reason}")
            print(f"sold: {list(sold.values())}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/saga.db")
