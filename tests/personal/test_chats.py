"""What a chat's turns know of one another: across actors, and after pruning."""

import json

import pytest
from sqlalchemy import NullPool, create_engine, text

from saga import Call, Conflict, Pending, effect
from saga._agents import reading
from saga.checks import confine
from saga.stores.urls import parse


@pytest.fixture
def sent():
    return []


@pytest.fixture
def office(make, sent):
    @effect(read_only=True, labels="secret")
    def salary() -> int:
        return 70_000

    @effect(read_only=True)
    def weather() -> str:
        return "rain"

    @effect(open_world=True)
    def post(text: str) -> None:
        sent.append(text)

    @effect(stageable=False, wait=0)
    def pay(call: Call, cents: int) -> str | Pending:
        sent.append((call.deps, cents))
        return Pending() if cents > 1000 else f"paid by {call.deps}"

    def office(**options):
        return make([salary, weather, post, pay], checks=[confine("secret")], deps=lambda actor: actor, **options)

    return office


def say(coordinator, id, tool, arguments=None, chat="chat", **options):
    with coordinator.turn(chat, id, **options) as turn:
        result = turn.invoke(tool, arguments, "call-1")
        while turn.finish("Done.").feedback:
            pass
    return result


def as_the_first_release_pruned(url):
    with create_engine(parse(url), poolclass=NullPool).begin() as connection:
        (event,) = json.loads(connection.scalar(text("SELECT events FROM saga_history")))
        del event["shown"], event["actor"]
        connection.execute(text("UPDATE saga_history SET events = :events"), {"events": json.dumps([event])})


@pytest.mark.parametrize("steps", ["prune", "erase", "forget", "prune erase forget", "erase prune prune"])
@pytest.mark.parametrize("read", ["salary", "weather"])
def test_a_label_outlasts_its_turn(office, sent, steps, read):
    coordinator = office()
    say(coordinator, "1", read)
    for step in steps.split():
        if step == "erase":
            coordinator.erase("turn:chat/1/0")
        else:
            coordinator.prune(0, keep_ids=0 if step == "forget" else 3600)
    say(coordinator, "2", "post", {"text": "here"})
    say(coordinator, "2", "post", {"text": "elsewhere"}, chat="another")
    assert sent == (["elsewhere"] if read == "salary" else ["here", "elsewhere"])


@pytest.mark.parametrize("since", ["nothing", "forgotten", "many turns"])
def test_a_turn_that_the_first_release_pruned_may_have_met_any_label(office, make, url, sent, monkeypatch, since):
    coordinator = office()
    say(coordinator, "1", "weather")
    coordinator.prune(0)
    as_the_first_release_pruned(url)
    if since == "forgotten":
        coordinator.prune(0, keep_ids=0)
    elif since == "many turns":
        monkeypatch.setattr(reading, "REMEMBERED", 2)
        for id in "ab":
            say(make(), id, "nothing")
    say(coordinator, "2", "post", {"text": "here"})
    assert sent == []


def test_a_turn_that_cannot_be_read_may_have_met_any_label(office, sent):
    class Reversed:
        encrypt = decrypt = staticmethod(lambda data: data[::-1])

    say(office(codec=Reversed()), "1", "salary")
    say(office(), "2", "post", {"text": "here"})
    assert sent == []


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("actor", ["bob", None])
def test_another_actor_cannot_enter_a_turn(office, sent, actor, finished):
    coordinator = office()
    anns = coordinator.turn("chat", "1", actor="ann")
    anns.invoke("pay", {"cents": 900}, "call-1")
    if finished:
        anns.finish("Done.")
    other = coordinator.turn("chat", "1", actor=actor)
    for attempt in other.news, other.finish, other.abort, lambda: other.invoke("pay", {"cents": 900}, "call-1"):
        with pytest.raises(Conflict, match="another actor"):
            attempt()
    assert "paid by ann" in say(coordinator, "1", "pay", {"cents": 900}, actor="ann").text
    assert (sent, coordinator.receipt("turn:chat/1/0").state) == ([("ann", 900)], "committed")


def test_in_a_group_chat_each_hears_only_their_own_outcomes(office, sent):
    coordinator = office()
    key = say(coordinator, "1", "pay", {"cents": 5000}, actor="ann").operation.key
    assert say(coordinator, "2", "pay", {"cents": 5000}, actor="bob").state == "failed"
    assert "paid by bob" in say(coordinator, "3", "pay", {"cents": 900}, actor="bob").text
    coordinator.report(key, "from Ann's account")
    coordinator.recover()
    assert coordinator.turn("chat", "4", actor="bob").news() is None
    assert "from Ann's account" in coordinator.turn("chat", "5", actor="ann").news()
    assert sent == [("ann", 5000), ("bob", 900)]


def test_an_unsettled_write_is_remembered_however_many_turns_follow(office, sent, monkeypatch):
    monkeypatch.setattr(reading, "REMEMBERED", 2)
    coordinator = office()
    for id, cents in enumerate([5000, 5001, 5002, 1, 2, 3, 5000]):
        say(coordinator, str(id), "pay", {"cents": cents})
    assert [cents for _, cents in sent] == [5000, 5001, 5002, 1, 2, 3]


def test_a_label_binds_every_actor_in_the_chat(office, sent):
    coordinator = office()
    say(coordinator, "1", "salary", actor="ann")
    say(coordinator, "2", "post", {"text": "here"}, actor="bob")
    assert sent == []
