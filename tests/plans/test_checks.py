"""Checks over the whole plan, and labels along the DAG, judged by what the services recorded."""

import asyncio
import re
import signal
from contextlib import suppress
from decimal import Decimal
from functools import partial

import pytest
from sqlalchemy import text

from saga import Aborted, Call, Coordinator, Denied, NotSent, Pending, Rejected, effect
from saga.checks import confine
from tests.settling.world import Dropped, on_sqlite, recovered

from .policies import both_callers, die, play


def quoted(world, name, **options):
    tool = world.tool(name, idempotent=True, **options)

    @tool.preview
    def quote(call: Call) -> Decimal:
        world.note("preview", name)
        return Decimal(call.args["data"])

    return tool


def budget(plan):
    total = sum(op.preview or 0 for op in plan.operations)
    if total > plan.context.get("budget", 1500):
        raise Rejected(f"{total} is over budget")


async def async_budget(plan):
    await asyncio.sleep(0)
    budget(plan)


@on_sqlite
@both_callers
@pytest.mark.parametrize("check", [budget, async_budget])
def test_a_plan_over_budget_buys_nothing(make, world, caller, check):
    deposit, flight, hotel = world.tool("deposit", undo=True), quoted(world, "flight"), quoted(world, "hotel")
    coordinator = make(world.effects, checks=[check])

    async def trip(call):
        await call(deposit)
        await call(flight, 900)
        await call(hotel, 700)

    with pytest.raises(Aborted, match="budget refused the plan: 1600 is over budget"):
        play(caller, coordinator.saga("dear"), trip)
    play(caller, coordinator.saga("fair", context={"budget": 1600}), trip)
    assert world.of("dear", "request") == ["deposit", "undo deposit"]
    assert world.of("fair") == ["deposit", "flight", "hotel"]


@on_sqlite
def test_a_check_sees_what_is_kept_and_nothing_else(make, world):
    read, buy, plans = world.tool("read", read_only=True), quoted(world, "buy"), []
    with make(world.effects, checks=[plans.append]).saga("s", scope="t", actor="a", context={"n": 1}) as s:
        first = read()
        s.withdraw(buy(1))
        with s.branch("loser") as loser:
            buy(2)
        loser.discard()
        kept = buy(3)
    (plan,) = plans
    assert (plan.id, plan.scope, plan.actor, plan.context) == ("s", "t", "a", {"n": 1})
    assert [(op.effect, op.args["data"], op.preview) for op in plan.operations] == [("read", None, None), ("buy", 3, 3)]
    assert plan.dag.has_edge(first.key, kept.key)
    assert plan.dag.nodes[kept.key]["operation"].preview == 3


@on_sqlite
@pytest.mark.parametrize(
    ("check", "reason"),
    [
        (lambda plan: 1 / 0, "could not be run: ZeroDivisionError"),
        (lambda plan: False, "it returned False"),
        (lambda plan: Rejected("too dear"), "refused the plan: too dear"),
        (lambda plan: "too dear", "returned 'too dear'"),
        (lambda plan: 0, "returned 0"),
    ],
)
def test_a_check_passes_only_by_returning_none_or_true(make, world, check, reason):
    mail = world.tool("mail")
    with pytest.raises(Aborted, match=reason), make([mail], checks=[lambda plan: True, check]).saga():
        mail()
    assert world.requests == []


@on_sqlite
def test_a_check_that_promises_yes_or_no_does_not_pass_by_falling_off_its_end(make, world):
    def few(plan) -> bool:
        if len(plan.operations) < 2:
            return True

    mail = world.tool("mail")
    coordinator = make([mail], checks=[few])
    with pytest.raises(Aborted, match="it returned None"), coordinator.saga():
        mail(1), mail(2)
    with coordinator.saga():
        mail(3)
    assert [row["data"] for row in world.rows("request")] == [3]


@on_sqlite
@pytest.mark.parametrize("checks", [[confine], ["budget"], [lambda: None]])
def test_what_is_not_a_check_is_refused(make, checks):
    with pytest.raises(TypeError, match="check"):
        make(checks=checks)


@pytest.mark.parametrize("label", ["", None, ["secret"]])
def test_confine_takes_one_label(label):
    with pytest.raises(TypeError, match="one label"):
        confine(label)


@on_sqlite
def test_confining_a_label_that_no_effect_has_is_warned_of(make, secret, caplog):
    make([secret], checks=[confine("secret")])
    make(checks=[confine("secret")])
    make([secret], checks=[confine("Secret")])
    assert caplog.messages == ["confine('Secret') guards nothing here: the labels of the effects are ['secret']"]


@on_sqlite
@pytest.mark.parametrize("labels", ["Secret", ()])
def test_a_label_that_no_effect_has_lets_nothing_out(make, world, post, labels):
    salary = world.tool("salary", read_only=True, labels=labels)
    known = re.escape(str([labels] if labels else []))
    with pytest.raises(Denied, match=f"labels are {known}"), make(world.effects, checks=[confine("secret")]).saga():
        post(salary().value)
    assert world.requests == ["salary"]


@on_sqlite
def test_a_process_without_the_labelled_effect_still_works(make, world, secret, post):
    with make(world.effects, checks=[confine()]).saga("s") as s:
        post(1)
        s.commit_later(60)
    worker = make([post], checks=[confine()])
    recovered(worker, "s", "committed")
    with worker.saga():
        post(2)
    assert world.ledger == ["post", "post"]


def test_a_worker_without_the_check_parks_the_saga(make, world):
    flight = quoted(world, "flight")
    checking, unchecking = make([flight], checks=[budget]), make([flight])
    for id, price in (("dear", 1600), ("fair", 900)):
        with checking.saga(id) as s:
            flight(price)
            s.commit_later(60)
    assert "check budget" in recovered(unchecking, "dear", "flagged").reason
    assert unchecking.commit("fair").state == "open"
    assert world.requests == []
    assert not recovered(checking, "dear", "aborted").needs_attention
    recovered(checking, "fair", "committed")
    assert [row["data"] for row in world.rows("request")] == [900]


@on_sqlite
def test_a_worker_with_the_check_but_not_an_effect_parks_the_saga(make, world):
    deposit, flight = world.tool("deposit", undo=True), quoted(world, "flight")
    with (whole := make(world.effects, checks=[budget])).saga("s") as s:
        deposit()
        flight(900)
        s.commit_later(60)
    receipt = recovered(make([flight], checks=[budget]), "s", "flagged")
    assert (receipt.state, "'deposit'" in receipt.reason) == ("open", True)
    recovered(whole, "s", "committed")


@on_sqlite
def test_checks_of_one_name_do_not_stand_in_for_each_other(make, world):
    def at_most(count, plan):
        return len(plan.operations) <= count

    mail, checks = world.tool("mail"), [partial(at_most, 5), partial(at_most, 0)]
    with (whole := make([mail], checks=checks)).saga("s") as s:
        mail()
        s.commit_later(60)
    assert "at_most" in recovered(make([mail], checks=checks[:1]), "s", "flagged").reason
    recovered(whole, "s", "aborted")
    assert world.requests == []


@on_sqlite
def test_the_checks_of_a_coordinator_that_resumes_bind_the_saga_too(make, world):
    flight = quoted(world, "flight")
    checking, unchecking = make([flight], checks=[budget]), make([flight])
    with unchecking.saga("s") as s:
        s.suspend(60)
    with checking.resume("s") as s:
        flight(1600)
        s.commit_later(60)
    unchecking.recover()
    assert world.requests == []
    recovered(checking, "s", "aborted")


def killed_in_its_check(url, world, id, price):
    def budget(plan):
        die()

    flight = quoted(world, "flight")
    with Coordinator(url, [flight], checks=[budget], lease=0.5, background=False).saga(id):
        flight(price)


@on_sqlite
def test_a_check_that_was_cut_short_by_a_kill_is_run_again(make, url, world, children):
    for id, price in (("dear", 1600), ("fair", 900)):
        assert children.run(killed_in_its_check, url, world, id, price) == -signal.SIGKILL
    worker = make([quoted(world, "flight")], checks=[budget])
    recovered(worker, "dear", "aborted")
    recovered(worker, "fair", "committed")
    assert [row["data"] for row in world.rows("request")] == [900]


def small(plan):
    return all(op.args["data"] < 100 for op in plan.operations)


def test_what_is_enqueued_is_checked(make, world):
    mail = world.tool("mail")
    coordinator = make([mail], checks=[small])
    coordinator.recover()
    with coordinator._runtime.store.transaction() as connection:
        big, little = (coordinator.enqueue(connection, mail, n).id for n in (100, 1))
    recovered(coordinator, big, "aborted")
    recovered(coordinator, little, "committed")
    assert [row["data"] for row in world.rows("request")] == [1]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_refused_plan_is_rolled_back_physically(make):
    @effect(transactional=True)
    def insert(call: Call, data: int) -> None:
        call.connection.execute(text("insert into numbers values (:n)"), {"n": data})

    coordinator = make([insert], checks=[small])
    with coordinator._runtime.store.transaction() as connection:
        connection.execute(text("create table numbers (n int)"))
    with pytest.raises(Aborted, match="small"), coordinator.saga(backout="physical"):
        insert(100)
    with coordinator.saga(backout="physical"):
        insert(1)
    with coordinator._runtime.store.connection() as connection:
        assert connection.scalars(text("select n from numbers")).all() == [1]


# Every kind of call counts towards the budget

within_and_over = pytest.mark.parametrize(("price", "state"), [(600, "committed"), (700, "aborted")])


@on_sqlite
@within_and_over
@pytest.mark.parametrize("begun", ["with the check", "without it"])
def test_a_call_that_runs_at_once_counts(make, world, price, state, begun):
    book = quoted(world, "book", undo=True)
    coordinator = make([book], checks=[budget])
    with (coordinator if begun == "with the check" else make([book])).saga("s") as s:
        book(900), book(price)
        s.suspend(60)
    assert coordinator.commit("s").state == state
    assert (world.ledger.count("undo book"), len(world.rows("preview"))) == (2 * (state == "aborted"), 2)


@on_sqlite
@within_and_over
def test_a_call_that_is_joined_counts(make, world, price, state):
    flight, hotel = quoted(world, "flight", key="flight"), quoted(world, "hotel")
    coordinator = make(world.effects, checks=[budget])
    with coordinator.saga():
        flight(900)
    with suppress(Aborted), coordinator.saga() as s:
        flight(900), hotel(price)
    assert (s.receipt.state, world.ledger) == (state, ["flight"] + ["hotel"] * (state == "committed"))


@on_sqlite
@within_and_over
def test_a_confined_call_counts_once_it_is_approved(make, world, secret, price, state):
    book = quoted(world, "book", open_world=True, approval=True)
    coordinator = make(world.effects, checks=[budget, confine()])
    with coordinator.saga("s") as s:
        secret()
        book(900), book(price)
        s.commit_later(60)
    coordinator.recover()
    assert world.rows("preview") == []
    for request in coordinator.approvals():
        coordinator.approve(request.key, by="manager")
    recovered(coordinator, "s", state)
    assert world.ledger.count("book") == 2 * (state == "committed")


def enqueued(coordinator, tool, data):
    coordinator.recover()
    with coordinator._runtime.store.transaction() as connection:
        return coordinator.enqueue(connection, tool, data).id


@on_sqlite
@within_and_over
def test_a_call_that_is_enqueued_counts(make, world, price, state):
    book = quoted(world, "book")
    coordinator = make([book], checks=[budget])
    recovered(coordinator, enqueued(coordinator, book, 900 + price), state)
    assert world.ledger == ["book"] * (state == "committed")


@on_sqlite
def test_the_preview_of_an_enqueued_call_can_stop_it_and_is_tried_again_after_an_outage(make, world):
    pay, errors = world.tool("pay"), {"large": [Rejected("over limit")], "small": [NotSent("down")]}

    @pay.preview
    def limit(call):
        if errors[call.args["data"]]:
            raise errors[call.args["data"]].pop()

    coordinator = make([pay])
    assert "over limit" in recovered(coordinator, enqueued(coordinator, pay, "large"), "flagged").operations[0].reason
    recovered(coordinator, enqueued(coordinator, pay, "small"), "committed")
    assert [row["data"] for row in world.rows("request")] == ["small"]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@within_and_over
def test_a_call_in_a_physical_transaction_counts_and_its_preview_sees_that(make, price, state):
    @effect(transactional=True)
    def spend(call: Call, data: int) -> None:
        call.connection.execute(text("update spent set n = n + :n"), {"n": data})

    @spend.preview
    def dry_run(call: Call) -> int:
        call.connection.execute(text("set local lock_timeout = '5s'; update spent set n = -1"))
        return call.args["data"]

    coordinator = make([spend], checks=[budget])
    with coordinator._runtime.store.transaction() as connection:
        connection.execute(text("create table spent as select 0 as n"))
    with suppress(Aborted), coordinator.saga(backout="physical") as s:
        spend(900), spend(price)
    with coordinator._runtime.store.connection() as connection:
        spent = connection.scalar(text("select n from spent"))
    assert (s.receipt.state, spent) == (state, 1500 * (state == "committed"))


def priced(world, otherwise):
    """`book`, whose preview gives `otherwise` for a price that is not known yet."""
    book = world.tool("book")
    book.preview(lambda call: int(price) if isinstance(price := call.args["data"][0], str) else otherwise)
    return book


@on_sqlite
@within_and_over
def test_a_ref_to_a_pending_call_counts_at_its_value(make, world, price, state):
    quote, book = world.tool("quote", stageable=False, wait=0), priced(world, 0)
    world.before["quote"] = lambda call: Pending()
    with (coordinator := make(world.effects, checks=[budget])).saga("s") as s:
        asked = s.start(quote)
        book(["900"]), book([asked.ref("id")])
        s.commit_later(60)
    coordinator.report(asked.key, {"id": str(price)})
    recovered(coordinator, "s", state)
    assert world.ledger.count("book") == 2 * (state == "committed")


@on_sqlite
@pytest.mark.parametrize(("guess", "reason"), [(None, "preview of book is not known"), (0, "changed once its refs")])
def test_a_price_that_only_a_staged_call_knows_is_not_taken_for_nothing(make, world, guess, reason):
    quote, book = world.tool("quote", stageable=True, undo=True), priced(world, guess)
    world.after["quote"] = lambda call: {"id": "1600"}
    coordinator = make(world.effects, checks=[budget])
    with pytest.raises(Aborted, match=reason), coordinator.saga():
        book([quote().ref("id")])
    assert "book" not in world.requests
    with coordinator.saga():
        book(["900", quote().ref("id")])
    with make(world.effects, checks=[lambda plan: None]).saga():
        book([quote().ref("id")])
    assert world.ledger.count("book") == 2


# Labels


@pytest.fixture
def secret(world):
    return world.tool("secret", read_only=True, labels="secret")


@pytest.fixture
def post(world):
    return world.tool("post", open_world=True)


def leak():
    return pytest.raises(Aborted, match="post is open-world, comes after a result labelled secret")


@on_sqlite
@both_callers
def test_only_what_comes_after_a_secret_is_confined(make, world, secret, post, caller):
    note = world.tool("note", undo=True, labels="internal")
    coordinator = make(world.effects, checks=[confine()])

    async def plan(tools, call):
        return [(await call(tool)).labels for tool in tools]

    with leak():
        play(caller, coordinator.saga("leak"), partial(plan, [secret, note, post]))
    labels = play(caller, coordinator.saga("fine"), partial(plan, [post, secret, note]))
    assert labels == [set(), {"secret"}, {"secret", "internal"}]
    assert [op.labels for op in coordinator.receipt("fine").operations] == labels
    assert (world.of("leak"), world.of("fine")) == (["secret", "note", "undo note"], ["secret", "note", "post"])


@on_sqlite
def test_labels_follow_refs_and_resources_among_staged_calls(make, world, post):
    export = world.tool("export", labels="secret", writes="file")
    archive = world.tool("archive", writes="file")
    coordinator = make(world.effects, checks=[confine()])
    with leak(), coordinator.saga():
        post({"link": export().ref("id")})
    with leak(), coordinator.saga():
        export()
        post(archive())
    assert world.requests == []
    with coordinator.saga():
        export()
        post()
    assert world.ledger == ["export", "post"]


@on_sqlite
def test_a_discarded_branch_does_not_take_back_what_it_showed(make, world, secret, post):
    coordinator = make(world.effects, checks=[confine()])

    def look(s):
        with pytest.raises(Dropped), s.branch("look"):
            secret()
            raise Dropped

    with leak(), coordinator.saga() as s:
        look(s)
        post()
    with coordinator.saga("again") as s:
        look(s)
        s.suspend(60)
    with leak(), coordinator.saga("again") as s:
        look(s)
        post()
    assert "post" not in world.requests


@on_sqlite
@pytest.mark.parametrize("uses_it", [True, False])
def test_a_branch_gets_the_labels_of_a_rival_whose_value_it_reads(make, world, secret, post, uses_it):
    coordinator, found = make(world.effects, checks=[confine()]), []

    async def race():
        entered, read, posted = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def reader(s):
            await entered.wait()
            async with s.branch("reader") as b:
                found.append(await b.acall(secret))
                read.set()
                await posted.wait()

        async def poster(s):
            async with s.branch("poster") as b:
                entered.set()
                await read.wait()
                await b.acall(post, found[0].value if uses_it else None)
                posted.set()

        async with coordinator.saga() as s:
            await asyncio.gather(reader(s), poster(s))

    if uses_it:
        with leak():
            asyncio.run(race())
    else:
        asyncio.run(race())
    assert ("post" in world.requests) != uses_it


def killed_after_a_secret(url, world):
    secret, note = world.tool("secret", read_only=True, labels="secret"), world.tool("note")
    with Coordinator(url, world.effects, checks=[confine()], lease=0.5, background=False).saga("s"):
        secret()
        note()
        die()


@on_sqlite
def test_labels_outlive_a_kill(make, url, world, children, post):
    assert children.run(killed_after_a_secret, url, world) == -signal.SIGKILL
    world.tool("secret", read_only=True), world.tool("note")
    with leak(), make(world.effects, checks=[confine()]).resume("s") as s:
        s.invoke("post", {})
    assert world.requests == ["secret"]


@on_sqlite
def test_nothing_confined_leaves_before_the_check_whoever_resumes(make, world, secret):
    shout, mail = world.tool("shout", open_world=True, stageable=False), quoted(world, "mail", open_world=True)
    with make(world.effects, checks=[confine()]).saga("s") as s:
        secret()
        with pytest.raises(Denied, match="would run at once"):
            shout()
        s.suspend(60)
    with make(world.effects).resume("s") as s:
        assert s.invoke("shout", {}).state == "failed"
        assert mail(1).preview is None
        s.suspend(60)
    assert (world.requests, world.rows("preview")) == (["secret"], [])


@on_sqlite
def test_a_predicate_is_asked_again_if_its_call_came_after_a_new_label_meanwhile(make, world):
    salary, asked = world.tool("salary", read_only=True, reads="file", labels="secret"), []

    async def after_a_secret(call):
        asked.append(set(call.labels))
        await read.wait()
        return "secret" in call.labels

    async def main():
        async with coordinator.saga() as s:
            sending = asyncio.create_task(s.acall(mail))
            while not asked:
                await asyncio.sleep(0.01)
            await s.acall(salary)
            read.set()
            await sending
            s.commit_later(600)

    mail, read = world.tool("mail", open_world=True, writes="file", approval=after_a_secret), asyncio.Event()
    coordinator = make(world.effects)
    asyncio.run(main())
    assert (asked, [it.effect for it in coordinator.approvals()]) == ([set(), {"secret"}], ["mail"])


@on_sqlite
def test_an_approval_lets_a_secret_out_and_a_repeat_needs_none(make, world, secret):
    mail = world.tool("mail", open_world=True, key="mail:{data}", approval=lambda call: "secret" in call.labels)
    coordinator = make(world.effects, checks=[confine()])
    with coordinator.saga():
        mail("before")
        secret()
        coordinator.approve(mail("after").key, by="officer")
    with coordinator.saga():
        secret()
        mail("after")
    assert [row["data"] for row in world.rows("request") if row["name"] == "mail"] == ["before", "after"]


@on_sqlite
@pytest.mark.parametrize("answer", [5, Rejected("it earns 5")])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_preview_passes_on_its_effects_labels(make, world, post, answer, resumed):
    bonus = world.tool("bonus", labels="secret")

    @bonus.preview
    def quote(call: Call) -> int:
        if isinstance(answer, Rejected):
            raise answer
        return answer

    coordinator = make(world.effects, checks=confine())
    with coordinator.saga("s") as s:
        assert post().labels == set()
        with suppress(Rejected):
            bonus()
        if not resumed:
            post()
        s.suspend(60)
    with leak(), coordinator.resume("s"):
        if resumed:
            post()
    assert world.ledger == []


@on_sqlite
def test_labels_stay_with_a_conversation(make, world, secret, post):
    coordinator = make(world.effects, checks=[confine()])
    with coordinator.turn("chat") as turn:
        turn.invoke("secret")
        for _ in range(2):  # the model is told of the refusal, and tries again in a fresh saga
            turn.invoke("post")
            assert "labelled secret" in turn.finish("Sent.").feedback
        turn.finish("I cannot send it.")
    for chat in ("chat", "another"):
        with coordinator.turn(chat) as turn:
            turn.invoke("post", {"data": chat})
            turn.finish("Sent.")
            turn.finish("That is all.")
    assert [row["data"] for row in world.rows("landed") if row["name"] == "post"] == ["another"]


def test_a_check_counts_what_a_discarded_branch_could_not_undo(make):
    book = effect(lambda item: None, name="book", stageable=False)

    def one_booking(plan):
        return sum(op.effect == book for op in plan.operations) <= 1

    with pytest.raises(Aborted, match="one_booking"), make([book], checks=[one_booking]).saga() as s:
        with s.branch("air") as air:
            book("flight")
            air.discard()
        book("train")


@pytest.mark.parametrize("uses_it", [False, True])
def test_an_unrecorded_read_holds_up_only_a_write_that_uses_it(make, uses_it):
    written = []

    def conditional(call):
        return call.last_read["version"]

    @effect(writes="doc", stageable=False, wait=0)
    def write(call: Call) -> None:
        written.append(conditional(call) if uses_it else "plain")

    read = effect(lambda: {"version": 1}, name="read", read_only=True, record=False, reads="doc")
    coordinator = make([read, write])
    coordinator.turn("chat", "1").invoke("read")
    turn = coordinator.turn("chat", "1")  # another object, which never had the result
    assert (turn.invoke("write").state == "confirmed", written) == (not uses_it, [] if uses_it else ["plain"])


def test_a_check_counts_a_discarded_call_whose_undo_was_waived(make):
    book, seen = effect(lambda item: None, name="book"), []

    @book.compensate
    def cancel(call, result):
        raise Rejected("it is not refundable")

    coordinator = make([book], checks=[lambda plan: seen.append([op.args["item"] for op in plan.operations])])
    with coordinator.saga("s") as s:
        with s.branch("air") as air:
            key = book("flight").key
            air.discard()
        book("train")
        s.suspend(60)
    coordinator.recover()
    coordinator.waive(f"{key}-undo", by="ops", why="we keep the flight")
    assert (coordinator.commit("s").state, seen) == ("committed", [["flight", "train"]])
