"""`explore` finds contracts that are wrong, passes those that are right, and replays what it found."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import pytest
from sqlalchemy import create_engine, text

from saga import Absent, Call, Pending, effect
from saga.testing import Counterexample, explore

from .shop import Shop, declare


def paid_once_or_not_at_all(shop, receipt):
    assert receipt.state in ("committed", "aborted")
    assert (shop.balance, len(shop.mails)) == ((900, 1) if receipt.state == "committed" else (0, 0))


def order(service=(), contract=(), *, is_async=False, invariant=paid_once_or_not_at_all, **options):
    charge, _, mail = declare(**dict(contract))

    def plan(coordinator):
        with coordinator.saga("order"):
            charge(900)
            mail("ada@example.com")

    async def async_plan(coordinator):
        async with coordinator.saga("order") as s:
            await asyncio.gather(s.acall(charge, 900), s.acall(mail, "ada@example.com"))

    world = partial(Shop, **dict(service))
    return explore(async_plan if is_async else plan, invariant, effects=[charge, mail], world=world, **options)


def test_a_right_contract_holds_under_every_pair_of_faults():
    found = order()
    assert found.depth == 2 and found.schedules > 100
    assert found.endings.keys() == {"committed", "aborted"}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_bound_that_covers_the_lag_holds(is_async):
    found = order({"keys": False, "lag": 50}, {"idempotent": False, "settles_within": 60}, is_async=is_async, depth=1)
    assert found.depth == 1 and found.endings.keys() == {"committed", "aborted"}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("service", "contract", "options", "schedule"),
    [
        ({"keys": False}, {}, {}, "lose_reply charge#1"),
        ({"refund_keys": False}, {}, {}, "fail mail#1, lose_reply charge.undo#1"),
        ({"keys": False, "lag": 8}, {"idempotent": False, "settles_within": 5}, {}, "lose_reply charge#1"),
        ({"keys": False}, {"idempotent": False, "settles_within": 5}, {"late_by": 8}, "arrive_late charge#1"),
    ],
    ids=["false idempotent", "an undo that repeats", "a bound below the lag", "a bound below the travel"],
)
def test_a_wrong_contract_is_found_with_the_fewest_faults_and_replays(service, contract, options, schedule, is_async):
    with pytest.raises(Counterexample) as found:
        order(service, contract, is_async=is_async, **options)
    assert found.value.schedule == schedule
    assert f"replay={schedule!r}" in str(found.value)
    with pytest.raises(Counterexample) as again:
        order(service, contract, is_async=is_async, replay=schedule, **options)
    assert str(again.value) == str(found.value)
    assert order(is_async=is_async, replay=schedule).schedules == 1


def test_each_write_and_call_is_crashed_on_both_sides_and_recovered_both_ways():
    @effect(idempotent=True, key="seat:{seat}", writes="seat:{seat}")
    def book(seat: int) -> None: ...

    def plan(coordinator):
        with coordinator.saga("trip"):
            book(1)

    traces = []
    explore(plan, lambda world, receipt, it: traces.append(it.trace), effects=[book], world=dict, depth=1)
    assert "a business key" in traces[0] and "a lock row" in traces[0]
    boundaries = [line.split()[2].rstrip(":") for line in traces[0].splitlines()]
    for boundary in boundaries:
        for when in ("before", "after"):
            struck = [trace for trace in traces if f"CRASH {when} {boundary}\n" in trace + "\n"]
            assert sorted("from the top" in trace for trace in struck) == [False, True], (when, boundary)


def test_a_plan_that_is_not_the_same_on_a_rerun_is_found():
    charge, _, _ = declare()

    def plan(coordinator, shop):
        with coordinator.saga(f"order-{len(shop.charges)}"):
            charge(900)

    with pytest.raises(Counterexample, match="then rerun"):
        explore(plan, lambda shop: shop.balance <= 900, effects=[charge], world=Shop)


def test_a_saga_without_an_id_is_recovered_only_by_workers():
    charge, _, _ = declare()

    def plan(coordinator):
        with coordinator.saga():
            charge(900)

    assert explore(plan, lambda shop: shop.balance <= 900, effects=[charge], world=Shop, depth=1).depth == 1


def test_what_nobody_can_resolve_is_counted_and_still_checked():
    found = order({"keys": False}, {"idempotent": False}, invariant=lambda shop: shop.balance <= 900, depth=1)
    assert found.endings["needs attention"]
    with pytest.raises(Counterexample, match="A person needs to look"):
        order({"keys": False}, {"idempotent": False})


def test_handlers_in_a_crashed_plan_reach_nothing():
    charge, _, mail = declare()

    def plan(coordinator):
        try:
            with coordinator.saga("order"):
                charge(900)
        finally:
            with suppress(BaseException), coordinator.saga("cleanup"):
                mail("ops@example.com")

    def invariant(shop, receipt, coordinator):
        assert [it.id for it in coordinator.receipts()] == ["order"] and not shop.mails
        assert "plan raised" not in receipt.reason and shop.balance == 0

    explore(plan, invariant, effects=[charge, mail], world=Shop, replay="crash after charge#1")


def test_a_day_long_verification_is_explored():
    @effect(idempotent=True)
    def verify_identity(call: Call) -> str | Pending:
        call.deps.charge(call.key, 900)
        return Pending()

    @verify_identity.probe(every=8 * 3600)
    def poll(call: Call) -> str | Pending | Absent:
        return "ok" if call.deps.find(call.key) else Pending() if call.deps.charges else Absent()

    def plan(coordinator):
        with coordinator.saga("kyc") as s:
            verify_identity()
            s.commit_later(2 * 86_400)

    def invariant(shop, receipt):
        assert (receipt.state, shop.balance) in [("committed", 900), ("aborted", 0)]

    found = explore(plan, invariant, effects=[verify_identity], world=partial(Shop, lag=86_000), depth=1)
    assert found.endings["committed"] > found.endings["aborted"]


@pytest.mark.parametrize("is_async", [False, True])
def test_transactional_effects_get_new_tables_for_each_run(is_async):
    @contextmanager
    def world(url):
        engine = create_engine(url)
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE orders (n)"))
        yield engine
        engine.dispose()

    @effect(transactional=True)
    def insert(call: Call) -> None:
        call.connection.execute(text("INSERT INTO orders VALUES (1)"))

    def plan(coordinator):
        with coordinator.saga("order"):
            insert()

    async def async_plan(coordinator):
        async with coordinator.saga("order") as s:
            await s.acall(insert)

    def invariant(engine, receipt):
        with engine.connect() as connection:
            assert connection.scalar(text("SELECT count(*) FROM orders")) == (receipt.state == "committed")

    found = explore(async_plan if is_async else plan, invariant, effects=[insert], world=world, depth=1)
    assert found.endings.keys() == {"committed", "aborted"}


def test_an_async_world_shares_its_loop_with_recovery():
    @asynccontextmanager
    async def world():
        yield (loops := {asyncio.get_running_loop()})
        assert loops == {asyncio.get_running_loop()}

    @effect(idempotent=True)
    async def touch(call: Call) -> None:
        await asyncio.sleep(0)
        call.deps.add(asyncio.get_running_loop())

    async def plan(coordinator):
        async with coordinator.saga("it"), asyncio.TaskGroup() as group:
            group.create_task(touch())

    assert explore(plan, lambda loops: len(loops) == 1, effects=[touch], world=world, depth=1).endings["committed"]


def test_a_limit_is_reported_as_less_depth():
    found = order(limit=60)
    assert (found.schedules, found.depth) == (60, 1)
    assert "all of up to 1 fault at" in str(found)
    with pytest.warns(UserWarning, match=r"each single fault. That takes limit=\d\d") as warned:
        assert order(limit=2).depth == 0
    assert warned[0].filename == __file__


def test_an_invariant_that_returns_zero_fails():
    with pytest.raises(Counterexample, match="returned False"):
        order(invariant=lambda shop: len(shop.refunds))


def test_a_broken_plan_does_not_pass_for_one_that_aborts_cleanly():
    charge, _, _ = declare()

    def plan(coordinator):
        with coordinator.saga("order"):
            charge(900)
            raise LookupError("out of stock")

    run = partial(explore, plan, lambda shop: shop.balance == 0, effects=[charge], world=Shop, depth=1)
    with pytest.raises(Counterexample, match="not in raises=, with no fault"):
        run()
    assert run(raises=LookupError).endings.keys() == {"aborted"}
    with pytest.raises(Counterexample, match="Unresolved"):
        run(world=dict, raises=LookupError)
    with pytest.raises(ValueError, match="made no saga"):
        explore(lambda coordinator: None, lambda shop: True, effects=[charge], world=Shop)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"replay": "lose_reply charge"}, "is not a fault"),
        ({"replay": "lose_reply charge#1 then rerun"}, "is not a fault"),
        ({"replay": ' "lose_reply charge#7"\n'}, "never came to `lose_reply charge#7`"),
        ({"depth": 0}, "depth must be"),
        ({"invariant": lambda: True}, "the invariant must take"),
        ({"invariant": lambda shop: shop.charges}, "True or False, not a list"),
        ({"invariant": lambda shop: shop.refunds and shop.balance == 0}, "True or False, not a Counter"),
        ({"clock": None}, "a clock of its own"),
        ({"database": "sqlite:///x.db"}, "makes its own database"),
    ],
)
def test_bad_input_is_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        order(**options)
