"""Effects, their operations and their refs."""

PROGRAM = """
from datetime import timedelta
from typing import assert_type

from saga import Absent, Call, Coordinator, Operation, Partial, Pending, Result, Saga, effect

@effect
def bare(item: str, count: int = 1) -> bytes: raise NotImplementedError

@effect(idempotent=timedelta(days=1), writes="account:{account}")
def charge(call: Call, account: str, cents: int) -> int: raise NotImplementedError

@effect(open_world=True)
def send(call: Call, to: str) -> str | Pending: raise NotImplementedError

@effect
def batch(items: list[str]) -> int | Partial[int]: raise NotImplementedError

@effect
async def fetch(call: Call, page: int) -> list[str]: raise NotImplementedError

@effect(stageable=False)
async def queue(job: str) -> float | Pending: raise NotImplementedError

@charge.compensate(idempotent=True)
def refund(call: Call, result: int) -> None: ...

@refund.probe
def find_refund(call: Call) -> None | Absent: ...

@send.probe(settles_within=120)
def find(call: Call) -> str | Absent: raise NotImplementedError

@effect
def mail(to: str, copies: list[str], headers: dict[str, str], pair: tuple[str, int] = ("", 0)) -> None: ...

@effect(idempotent=True)
def hold(call: Call, room: str) -> str: raise NotImplementedError

@hold.compensate
def release(call: Call, result: str) -> None: ...

@hold.confirm(expires_in=60)
async def book(call: Call, result: str) -> None: ...

@hold.preview
def quote(call: Call) -> int: raise NotImplementedError

async def main(call: Call) -> None:
    async with Coordinator(effects=[bare, charge, send, batch, fetch, queue]).saga() as s:
        assert_type(s, Saga)
        assert_type(bare("a"), Operation[bytes])
        assert_type(charge("a", cents=9).value, int)
        assert_type(send("a"), Operation[str])
        assert_type(batch([]), Operation[int])
        assert_type(await fetch(1), Operation[list[str]])
        assert_type(await queue("a"), Operation[float])
        assert_type(s.call(fetch, 1), Operation[list[str]])
        assert_type(await s.acall(charge, "a", 9), Operation[int])
        assert_type(s.start(send, "a"), Operation[str])
        assert_type(s.invoke("send", {}), Result)
        assert_type(find(call), str | Absent)

        sent, cents = send("a"), charge("a", 9)
        assert_type(charge(sent, cents), Operation[int])
        assert_type(charge("a", cents=cents), Operation[int])
        assert_type(charge("a", sent.ref("cents")), Operation[int])
        assert_type(await fetch(cents), Operation[list[str]])
        mail(sent, [sent, "b", sent.ref()], {"id": sent, "to": sent.ref("to")}, (sent, cents))
        s.call(mail, sent, [sent, "b"], headers={"id": sent.ref("id")})
        s.start(mail, sent.ref(), [sent.ref(0)], {"id": sent})
        assert_type(await s.acall(charge, sent, cents=cents), Operation[int])
        assert_type(await s.astart(hold, sent), Operation[str])
        await s.awithdraw(sent)
        await s.aproceed_without(send)
        async with s.branch("b") as branch:
            branch.call(batch, [sent])
            await branch.adiscard()

        charge(sent, "nine")  # type: ignore[arg-type]
        mail(sent, [1], {})  # type: ignore[list-item]
        await s.acall(charge, sent, "nine")  # type: ignore[arg-type]
        s.start(mail, sent)  # type: ignore[call-arg]
        print(sent["id"])  # type: ignore[misc]
        hold(sent.id)  # type: ignore[arg-type]  # mypy only
        charge("a", "nine")  # type: ignore[arg-type]
        charge("a")  # type: ignore[call-arg]
        charge(call, "a", 9)  # type: ignore[call-arg, arg-type]
        s.call(bare, 1)  # type: ignore[arg-type]
        fetch(1)  # type: ignore[unused-coroutine]
        refund(call, "nine")  # type: ignore[arg-type]
        print(bare("a").state == "done")  # type: ignore[comparison-overlap]
        effect(idempotant=True)  # type: ignore[call-overload]
"""
