"""Workflow code, which runs in Temporal's sandbox. `Flow` runs the plan that it is given by name."""

import asyncio
from datetime import timedelta
from decimal import Decimal

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from saga import Aborted, InvalidCall, Rejected, SagaError, Unresolved
from saga.temporal import WorkflowSaga

with workflow.unsafe.imports_passed_through():
    from tests.temporal.shop import (
        CARD,
        ODD,
        WHEN,
        Change,
        Charge,
        Level,
        amend,
        book,
        charge,
        email,
        fax,
        length,
        meet,
        password,
        pay_out,
        post,
        price,
        repeat,
        ship,
        wire,
    )

PRICE = Decimal("9.90")


async def raised(kind, call):
    try:
        await call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


class Watchful(WorkflowSaga):
    _watch_every = 1.0


@workflow.defn(failure_exception_types=[Exception])
class Flow:
    def __init__(self):
        self.go = False

    @workflow.run
    async def run(self, plan: str, subject: str) -> list:
        assert workflow.unsafe.in_sandbox()
        return await getattr(self, plan)(subject)

    @workflow.signal
    def proceed(self):
        self.go = True

    def saga(self, id=None, **options):
        return WorkflowSaga(id, task_queue="saga", **options)

    async def order(self, subject):
        async with self.saga() as s:
            paid = await charge(subject, PRICE)
            await s.acall(ship, subject)
            await pay_out(subject)
            sent = await email(subject, paid.ref("id"))
            assert paid.value == Charge(id=f"ch-{subject}", amount=PRICE, at=WHEN, proof=b"\xff\0")
            assert paid.args == {"subject": subject, "amount": PRICE}
            assert (sent.state, sent.preview, sent.open_world) == ("staged", Decimal("0.01"), True)
        assert (sent.value, sent.args["text"]) == ("ok", f"ch-{subject}")
        return [s.id, str(s.receipt)]

    async def parallel(self, subject):
        async with self.saga():
            met = await asyncio.gather(meet(subject, "a", "b"), meet(subject, "b", "a"))
            parcels = await asyncio.gather(ship(subject), charge(subject, PRICE), ship(subject))
        return [[it.value for it in met], len({it.key for it in parcels})]

    async def values(self, subject):
        async with self.saga() as s:
            odd = await repeat(ODD, 1)
            assert odd.value == ODD
            halves = await asyncio.gather(*(repeat(letter, 850_000) for letter in "ab"))  # too much for one answer
            assert [it.value for it in halves] == ["a" * 850_000, "b" * 850_000]
            huge = await repeat("x", 1_100_000)

            async def read():
                return huge.value

            errors = [await raised(SagaError, read), await raised(InvalidCall, lambda: length("x" * 1_100_000))]
            errors.append(await raised(InvalidCall, lambda: charge(subject, "a lot")))
            errors.append(await raised(InvalidCall, lambda: self.saga(context={"text": "x" * 200_000})))
            assert (await length(huge)).value == 1_100_000
        return [s.receipt.state, *map(str, errors)]

    async def stand_ins(self, subject):
        async def truth(operation):
            return bool(operation)

        async with self.saga():
            amended = (await amend(Change(at=Level.HIGH))).value
            assert amended.model_fields_set == {"at"} and amended.at[0] is Level.HIGH
            again = (await amend(Change(at=amended.at[1]))).value
            nothing, staged = await length(""), await email(subject)
            assert await length("a") and nothing == 0 and nothing in {0, 1}
            assert nothing == await length("") != await length("a")
            errors = [await raised(InvalidCall, lambda it=it: truth(it)) for it in (nothing, staged, staged.ref())]
            errors.append(await raised(InvalidCall, lambda: email(subject, f"Length: {nothing}")))
        assert staged.value == "ok"
        return [(again.at[0] + timedelta(days=180)).tzname(), *map(str, errors)]

    async def declined(self, subject):
        async with self.saga(subject) as s:
            error = await raised(Rejected, lambda: charge(subject, PRICE))
            await ship(subject)
        assert error.operation
        return [error.reason, error.operation.state, error.operation.key, s.receipt.state]

    async def other_plan(self, subject):
        async with self.saga(subject):
            await ship(subject)

    async def shorter_plan(self, subject):
        async with self.saga(subject):
            await raised(Rejected, lambda: charge(subject, PRICE))

    async def other_scope(self, subject):
        async with self.saga(subject, scope="another tenant"):
            await ship(subject)

    async def unresolved(self, subject):
        async with self.saga(subject) as s:
            errors = [await raised(Unresolved, lambda: fax(subject)) for _ in range(2)]
            told = [(it.operation.key, it.operation.state) for it in errors]
        return [told, s.receipt.state]

    async def faxes(self, subject):
        async with self.saga():
            await fax(subject)
        return []

    async def ships(self, subject):
        async with self.saga():
            await ship(subject)
        return []

    async def needs_approval(self, subject):
        async with self.saga(subject) as s:
            for call, words in ((lambda: wire(subject, f"{CARD}?"), "is not a card"), (password, "record=False")):
                said = str(await raised(InvalidCall, call))
                assert words in said and CARD not in said
            wired = await wire(subject, CARD)
            assert wired.args["card"] == CARD
        return [s.receipt.state, wired.value]

    async def approves(self, subject):
        async with self.saga(subject):
            await ship(subject)
            await wire(subject, CARD)
        return []

    async def gives_up(self, subject):
        """Stops waiting for its block when it is told to."""

        async def plan():
            async with s:
                await (wire(subject, CARD) if subject == "unapproved" else post(subject))

        s = self.saga(subject)
        block = asyncio.create_task(plan())
        await workflow.wait_condition(lambda: self.go)
        block.cancel()
        await raised(asyncio.CancelledError, lambda: block)
        return [s.receipt.state]

    async def commits_slowly(self, subject):
        async with self.saga(subject) as s:
            await s.astart(book)
            await email(subject)

    async def refused_release(self, subject):
        async def plan():
            async with self.saga():
                await ship(subject)
                await pay_out(subject)

        return [str((await raised(Aborted, plan)).receipt)]

    async def fails(self, subject):
        async with self.saga(subject):
            await self.begin(subject)
            raise ApplicationError("out of stock")

    async def waits(self, subject):
        async with self.saga(subject) as s:
            await self.begin(subject)
            await workflow.wait_condition(lambda: self.go)
        return [s.receipt.state]

    async def unnamed(self, subject):
        async with Watchful(task_queue="saga"):
            await self.begin(subject)
            await workflow.wait_condition(lambda: self.go)
        return []

    async def unserved(self, subject):
        async with WorkflowSaga(subject, task_queue="idle"):
            pass

    async def begin(self, subject):
        await charge(subject, PRICE)
        await ship(subject)
        await email(subject)

    async def forgets(self, subject):
        async with self.saga(subject):
            await ship(subject)
            ship(subject)

    async def continues(self, subject):
        async with self.saga(subject):
            await ship(subject)
            workflow.continue_as_new(args=["order", subject])

    async def impatient(self, subject):
        async with self.saga(subject) as s:
            call = asyncio.ensure_future(ship(subject))
            await workflow.wait_condition(lambda: self.go)
            call.cancel()
            await ship(subject)
        return [s.receipt.state]

    async def later(self, subject):
        async with self.saga(subject) as s:
            await s.astart(ship, subject)
            await pay_out(subject)
            s.commit_later(3600)
        return [s.receipt.state]

    async def steps(self, subject):
        async with self.saga() as s:
            await ship(subject)
            await email(subject)
        return [s.id]

    async def plain(self, subject):
        limits = {"start_to_close_timeout": timedelta(minutes=5), "heartbeat_timeout": timedelta(seconds=3)}
        await workflow.execute_activity("plain_ship", subject, task_queue="plain", **limits)
        return []


@workflow.defn
class Behind:
    @workflow.run
    async def run(self) -> None:
        async with WorkflowSaga("behind", task_queue="saga") as s:
            await s.acall(ship, "behind")
            await email("behind", str((await s.acall(price)).value.amount))
