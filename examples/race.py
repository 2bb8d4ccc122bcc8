"""Ask three carriers at once, keep the first that has a seat, and leave nothing at the others.

python examples/race.py
"""

import asyncio
import tempfile

from saga import Call, Coordinator, Rejected, Saga, effect

# Stand-ins for the carriers and a mailer.
ANSWERS_AFTER = {"coach": 0.0, "rail": 0.1, "air": 60.0}
seats: dict[str, str] = {}
mail: list[str] = []


@effect(idempotent=True)
async def book(call: Call, carrier: str) -> str:
    if carrier == "coach":
        raise Rejected("sold out")
    if call.key not in seats:
        seats[call.key] = carrier
        await asyncio.sleep(ANSWERS_AFTER[carrier])  # the seat is taken, and the reply is slow
    return call.key


@book.compensate(idempotent=True)
async def cancel(call: Call, booking: str) -> None:
    seats.pop(booking, None)


@effect(open_world=True)
async def notify(text: str) -> None:
    mail.append(text)


async def attempt(s: Saga, carrier: str) -> None:
    async with s.branch(carrier):
        await notify(f"You go by {carrier}")  # staged: only the winner's is sent
        await book(carrier)


async def race(s: Saga) -> None:
    tasks = {asyncio.create_task(attempt(s, carrier)): carrier for carrier in ANSWERS_AFTER}
    running, winner = set(tasks), None
    try:
        while running and winner is None:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            winner = next((task for task in done if task.exception() is None), None)
    finally:
        for task in running:
            task.cancel()  # a cancelled branch is backed out
        results = await asyncio.gather(*tasks, return_exceptions=True)
    if winner is None:
        raise Rejected("no carrier has a seat")
    for (task, carrier), error in zip(tasks.items(), results, strict=True):
        if task is not winner and error is None:
            await s.branch(carrier).discard()  # it finished too, a moment later


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Coordinator(f"sqlite:///{folder}/saga.db", [book, notify]) as sagas:
        async with sagas.saga("trip") as s:
            await race(s)
    for operation in s.receipt.operations:
        print(f"{operation.branch}: {operation.effect} is {operation.state}")
    print("Seats held:", list(seats.values()))
    print("Mail sent:", mail)


if __name__ == "__main__":
    asyncio.run(main())
