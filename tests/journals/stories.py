"""The sagas that `write.py` runs. Each story is given a `Scene` and its own name, which is its saga's id."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from decimal import Decimal

from sqlalchemy import event

from saga import Aborted, Denied, NotSent, Rejected, Unresolved, effect
from saga.checks import confine

from . import shop
from .shop import charge, email, hold, pay, payout, post, put, ship, wire

CENTURY = 100 * 365 * 86400  # for what must still be waiting when the tests run

# In the order of their running. `prune` and `recover` touch every saga that they can, so their stories come first.
PRUNED, WORKED_ON, LEFT, KILLED = [], [], [], []


def story(stage, *, encrypted_too=False, only_on=None):
    def add(fn):
        fn.id, fn.encrypted_too, fn.only_on = fn.__name__.replace("_", "-"), encrypted_too, only_on
        stage.append(fn)
        return fn

    return add


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raises(error):
    def fault():
        raise error

    return fault


def lose_wire(scene, id):
    scene.faults["after wire"] = raises(TimeoutError("the bank did not answer"))
    with scene.coordinator.saga(id) as s:
        charge(900)
        with suppress(Unresolved):
            wire(500)
        email("sent")
        s.commit_later(CENTURY)
    return s.receipt.operations[1].key


def refuse_refund(scene, id):
    scene.faults["before undo_charge"] = raises(Denied("the account is frozen"))
    with suppress(LookupError), scene.coordinator.saga(id):
        key = charge(900).key
        raise LookupError("out of stock")
    del scene.faults["before undo_charge"]
    return key


def ask_for_payout(scene, id, within=CENTURY, **options):
    with scene.open(**options).saga(id, scope="tenant-1", actor="billing-agent") as s:
        charge(900)
        key = payout(700).key
        s.commit_later(within)
    return key


def start_render(scene, id):
    with scene.coordinator.saga(id) as s:
        job = s.start(shop.render, 3)
        email(job.ref())
        s.commit_later(CENTURY)
    return job.key


def around_commit(scene, act):
    """The next transactional call's COMMIT is made by `act`, which is given a function that commits."""

    def arm():
        dialect = scene.service.connection.dialect
        commit = dialect.do_commit

        def instead(driver):
            del dialect.do_commit
            act(lambda: commit(driver), dialect.loaded_dbapi.OperationalError("the connection was lost"))

        event.listen(scene.service.connection, "commit", lambda _: setattr(dialect, "do_commit", instead), once=True)

    scene.faults["after post"] = arm


@story(PRUNED, encrypted_too=True)
def pruned(scene, id):
    with scene.coordinator.saga(id):
        pay("pruned", 900)
    scene.coordinator.prune(0)


@story(WORKED_ON, encrypted_too=True)
def committed(scene, id):
    coordinator = scene.open(checks=[shop.budget, confine("secret")], on_event=lambda event: None)
    with coordinator.saga(id, scope="tenant-1", actor="billing-agent", context={"budget": Decimal(5000)}):
        shop.look_up(7)
        shop.enrol(shop.CARD)
        pay("committed", 900)
        hold("101")
        ship("lamp")
        shop.annotate(shop.open_ticket("delivery").ref("topic"))
        email("shipped")


@story(WORKED_ON)
def aborted(scene, id):
    with suppress(LookupError, Unresolved), scene.coordinator.saga(id):
        pay("aborted", 900)
        shop.offer(50)
        email("shipped")
        shop.fill(3)


@story(WORKED_ON, encrypted_too=True)
def erased(scene, id):
    with scene.coordinator.saga(id):
        shop.enrol(shop.CARD)
        pay("erased", 900)
    scene.coordinator.erase(id, by="ops", why="request 17")


@story(WORKED_ON)
def went_on(scene, id):
    with scene.coordinator.saga(id) as s:
        for error in (Rejected("the card was declined"), NotSent("the gateway is down")):
            scene.faults["before charge"] = raises(error)
            with suppress(Rejected, NotSent):
                charge(900)
        s.invoke("ship", {"thing": "lamp"}, "call_1")
        s.proceed_without(ship)
        s.invoke("email", {"text": "no lamp"}, "call_2")
        s.invoke("email", {"text": "no lamp"}, "call_3")
        s.withdraw(email("by mistake"))


@story(WORKED_ON)
def settled_by_people(scene, id):
    key = lose_wire(scene, id)
    scene.coordinator.resolve(key, Rejected("it is not on the statement"), by="on-call", why="looked it up")
    scene.coordinator.recover()
    scene.coordinator.dispute(key, by="support", why="the payee has it")
    scene.coordinator.recover()
    scene.coordinator.waive(key, by="on-call", why="it is written off")


@story(WORKED_ON)
def retried(scene, id):
    scene.coordinator.retry(refuse_refund(scene, id), by="on-call", why="the account is open again")


@story(WORKED_ON)
def denied(scene, id):
    scene.coordinator.deny(ask_for_payout(scene, id), by="finance", why="too much")


@story(WORKED_ON)
def approval_expired(scene, id):
    scene.coordinator.approve(ask_for_payout(scene, id), by="finance", expires_in=0.01)
    time.sleep(0.1)


@story(WORKED_ON)
def commit_reply_lost(scene, id):
    def lose_reply(commit, error):
        commit()
        raise error

    around_commit(scene, lose_reply)
    with scene.coordinator.saga(id):
        post(900)


@story(WORKED_ON, only_on="postgres")
def physical(scene, id):
    with scene.coordinator.saga(id, backout="physical"):
        post(900)
    around_commit(scene, lambda commit, error: raises(error)())
    with suppress(Aborted), scene.coordinator.saga(f"{id}-rolled-back", backout="physical"):
        post(900)


@story(WORKED_ON)
def interrupted(scene, id):
    """A turn of a LangChain agent, whose tool stops to ask a person."""
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command, interrupt

    from saga.integrations.langchain import SagaMiddleware, as_tool

    @effect(stageable=False)
    def ask() -> str:
        """Ask a person."""
        return interrupt("May I?")

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    model = Scripted(messages=iter([AIMessage("", tool_calls=[{"name": "ask", "args": {}, "id": "call_1"}]), "Yes."]))
    guard = SagaMiddleware(scene.open(effects=[ask]))
    agent = create_agent(model, [as_tool(ask)], middleware=[guard], checkpointer=InMemorySaver())
    for message in ({"messages": [HumanMessage("Ask.", id="1")]}, Command(resume="yes")):
        agent.invoke(message, {"configurable": {"thread_id": id}})


@story(WORKED_ON)
def chat(scene, id):
    with scene.coordinator.turn(id, "1") as turn:
        turn.invoke("ship", {"item": "lamp"}, "call_1")
        turn.finish("It is shipped.")
        turn.finish("It is shipped.")
    with scene.coordinator.turn(id, "2") as turn:
        turn.invoke("charge", {"cents": 900}, "call_2")
        turn.invoke("email", {"text": "paid"}, "call_3")
        turn.pause(CENTURY)


@story(WORKED_ON, encrypted_too=True)
def holder(scene, id):
    """It holds a resource and a business key, and three sagas wait for it."""
    with scene.coordinator.saga(id, touches=["stock:desk"]) as s:
        put("desk", 9)
        pay("holder", 900)
        s.suspend(CENTURY)
    if scene.journal == "encrypted":
        return
    with scene.engine.begin() as connection:
        scene.coordinator.saga("queued").enqueue(connection, put, "desk", 8)
    with scene.coordinator.saga("reader") as s:
        email(f"{shop.get('desk').value} left")
        s.commit_later(CENTURY)
    with scene.coordinator.saga("joiner") as s:
        pay("holder", 900)
        email("paid")
        s.commit_later(CENTURY)


@story(WORKED_ON)
def unknown(scene, id):
    lose_wire(scene, id)


@story(WORKED_ON)
def stuck_undo(scene, id):
    refuse_refund(scene, id)


@story(WORKED_ON)
def stuck_release(scene, id):
    scene.faults["before email"] = raises(Rejected("the mailbox is full"))
    with scene.coordinator.saga(id) as s:
        ship("lamp")
        email("shipped")
        s.commit_later(CENTURY)
    scene.coordinator.recover()


@story(WORKED_ON, encrypted_too=True)
def awaiting_approval(scene, id):
    ask_for_payout(scene, id, checks=[shop.budget])


@story(WORKED_ON)
def awaiting_webhook(scene, id):
    start_render(scene, id)


@story(LEFT)
def parked(scene, id):
    with scene.coordinator.saga(id) as s:
        shop.retired()
        s.suspend(CENTURY)
    with suppress(Exception):
        scene.open(effects=[charge]).abort(id)


@story(LEFT)
def pending(scene, id):
    with scene.coordinator.saga(id) as s:
        s.start(shop.transfer, 900)
        email("sent")
        s.commit_later(CENTURY)


@story(LEFT)
def branches(scene, id):
    with scene.coordinator.saga(id) as s:
        with s.branch("air") as air:
            charge(900)
            email("by air")
            air.discard()
        with s.branch("rail"):
            pay("branches", 300)
            email("by rail")
        with s.branch("seat"):
            pay("branches", 300)
        s.commit_later(CENTURY)


@story(LEFT)
def staged_values(scene, id):
    with scene.coordinator.saga(id, context={"budget": Decimal(5000)}) as s:
        shop.archive(shop.VALUES)
        shop.annotate(shop.open_ticket("values").ref("topic"))
        s.commit_later(CENTURY)


@story(LEFT)
def stale_reader(scene, id):
    """The write that it read is undone, and the notice waits in its inbox."""
    with scene.coordinator.saga("withdrawn-write") as s:
        put("chair", 9)
        s.suspend(CENTURY)
    with scene.coordinator.saga(id) as s:
        email(f"{shop.get('chair').value} left")
        s.commit_later(CENTURY)
    scene.coordinator.abort("withdrawn-write")


@story(LEFT)
def enqueued(scene, id):
    with scene.engine.begin() as connection:
        scene.coordinator.saga(id).enqueue(connection, email, "welcome")


@story(LEFT)
def past_deadline(scene, id):
    ask_for_payout(scene, id, 3600)


@story(LEFT)
def hold_expired(scene, id):
    with scene.coordinator.saga(id) as s:
        hold("101")
        s.commit_later(CENTURY)


@story(LEFT)
def abandoned(scene, id):
    with scene.coordinator.turn(id, "1") as turn:
        turn.invoke("charge", {"cents": 900}, "call_1")


@story(LEFT)
def approved(scene, id):
    scene.coordinator.approve(ask_for_payout(scene, id), by="finance", expires_in=CENTURY)


@story(LEFT, encrypted_too=True)
def reported(scene, id):
    scene.coordinator.report(start_render(scene, id), "report.pdf")


@story(LEFT)
def resolved(scene, id):
    key = lose_wire(scene, id)
    scene.coordinator.resolve(key, scene.service.ledger[-1]["id"], by="on-call", why="it is on the statement")


@story(LEFT)
def abort_requested(scene, id):
    ask_for_payout(scene, id)
    command = [sys.executable, "-m", "saga", "abort", id, "--database", scene.url, "--by", "on-call", "--why", "fraud"]
    subprocess.run(command, check=True)


@story(LEFT)
def late_reply(scene, id):
    let_go = threading.Event()
    scene.faults["after slow_wire"] = let_go.wait
    with suppress(Unresolved), scene.coordinator.saga(id):
        shop.slow_wire(500)
    let_go.set()
    time.sleep(1)


def killed_in(name, moment, *calls, ending=None, encrypted_too=False, **options):
    """A story whose process gets SIGKILL at `moment`."""

    def run(scene, id):
        scene.faults[moment] = die
        with scene.coordinator.saga(id, **options) as s:
            for call in calls:
                s.call(*call)
            if ending == "abort":
                raise LookupError("out of stock")
            if ending == "later":
                s.commit_later(CENTURY)
        scene.coordinator.commit(id)

    run.__name__ = run.__qualname__ = name
    globals()[name] = story(KILLED, encrypted_too=encrypted_too)(run)


_ORDER = [(charge, 900), (ship, "lamp"), (email, "shipped")]
killed_in("killed_before_send", "before charge", *_ORDER)
killed_in("killed_after_send", "after charge", *_ORDER, encrypted_too=True)
killed_in("killed_and_awaited", "after charge", (shop.enrol, shop.CARD), *_ORDER, resume_within=CENTURY)
killed_in("killed_without_key", "after wire", (wire, 500))
killed_in("killed_past_key_life", "after top_up", (shop.top_up, 500))
killed_in("killed_before_release", "before ship", *_ORDER, ending="later")
killed_in("killed_after_release", "after ship", *_ORDER, encrypted_too=True)
killed_in("killed_in_confirm", "after book", (hold, "101"), (email, "booked"))
killed_in("killed_in_undo", "after undo_charge", (put, "shelf", 3), (charge, 900), ending="abort")


@story(KILLED)
def killed_after_sql_commit(scene, id):
    around_commit(scene, lambda commit, error: (commit(), die()))
    with scene.coordinator.saga(id):
        post(900)


@story(KILLED, only_on="postgres")
def killed_in_physical(scene, id):
    scene.faults["after charge"] = die
    with scene.coordinator.saga(id, backout="physical"):
        post(900)
        charge(900)
