"""An offer has to go out before the deal is known, so it is not staged. When the deal fails, the receipt says so.

python examples/negotiation.py [DATABASE_URL]

Without a URL, the journal is a temporary SQLite file. The supplier is a stand-in.
"""

import sys
from tempfile import TemporaryDirectory

from saga import Absent, Call, Coordinator, effect

offers: dict[str, int] = {}
supplier_heard: list[str] = []


@effect(open_world=True, stageable=False, idempotent=True, writes="deal:{deal}")
def send_offer(call: Call, deal: str, price: int) -> int:
    """Returns the supplier's counter-offer."""
    if call.key not in offers:
        offers[call.key] = price + 200
        supplier_heard.append(f"we offer {price}")
    return offers[call.key]


@send_offer.probe(settles_within=60)
def find_offer(call: Call) -> int | Absent:
    return offers.get(call.key, Absent())


@send_offer.compensate(idempotent=True)
def retract_offer(call: Call, result: int) -> None:
    if "we retract our offer" not in supplier_heard:
        supplier_heard.append("we retract our offer")


@effect(open_world=True, idempotent=True, writes="deal:{deal}")
def sign(deal: str, price: int) -> None:
    supplier_heard.append(f"we sign at {price}")


class NoDeal(Exception):
    pass


def main(url: str) -> None:
    with Coordinator(url, [send_offer, sign]) as coordinator:
        try:
            with coordinator.saga("steel", profile=["unknown-safe", "compensation-safe"]) as s:
                counter = send_offer("steel", 800).value
                if counter > 900:
                    raise NoDeal(f"they want {counter}")
                sign("steel", counter)
        except NoDeal:
            print(s.receipt)
            print(f"exposed: {[op.effect for op in s.receipt.exposed]}")
    print(f"the supplier heard: {supplier_heard}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/saga.db")
