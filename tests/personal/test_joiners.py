"""What passes between an operation that owns a business key and those that join it."""

import json

import pytest
from sqlalchemy import NullPool, create_engine, event, text

from saga import Absent, Call, Conflict, InvalidCall, Partial, Rejected, StoreError, Unresolved, effect
from saga.stores import pruning
from saga.stores.urls import parse
from tests.journals import restore, shop

from .clinic import SECRET, has_secret, raw


class Club:
    def __init__(self):
        self.done = []

        @effect(key="signup:{user}", stageable=False)
        def signup(call: Call, user: int) -> str:
            self.done.append((user, call.deps))
            return f"{SECRET}@example.com" if user == 7 else f"member{user}@example.com"

        signup.probe(settles_within=0)(lambda call: Absent())

        @effect(key="welcome:{batch}")
        def welcome(batch: int, text: str) -> str:
            return f"sent {text}"

        @effect(key="stamp:{user}")
        def stamp(user: int) -> None:
            self.done.append(user)

        self.signup, self.welcome, self.stamp, self.effects = signup, welcome, stamp, [signup, welcome, stamp]

    def run(self, coordinator, id, *users, **options):
        with coordinator.saga(id, **options):
            return [self.signup(user) for user in users][-1]


@pytest.fixture
def club():
    return Club()


@pytest.fixture
def coordinator(make, club):
    return make(club.effects)


def results(coordinator, id):
    return [it.result for it in coordinator.receipt(id).operations]


def execute(url, *statements):
    with create_engine(parse(url), poolclass=NullPool).begin() as connection:
        for statement in statements:
            connection.execute(text(statement))


@pytest.mark.parametrize("named", ["owner", "retry"])
@pytest.mark.parametrize("pruned_after", [None, "owner", "retry", "third"])
def test_erasing_either_side_erases_every_copy(coordinator, club, url, named, pruned_after):
    ids = ["owner", "retry", "third"]
    for id in ids:
        club.run(coordinator, id, 7, context={"note": SECRET})
        if id == pruned_after:
            coordinator.prune(0)
    others = coordinator.erase(named)
    assert not has_secret(raw(url))
    emptied = ids[1 : ids.index(pruned_after) + 1] if pruned_after else []
    assert others == [id for id in ids if id != named and id not in emptied]
    with pytest.raises(Conflict, match="have been erased"):
        club.run(coordinator, "fourth", 7)
    assert len(club.done) == 1
    assert coordinator.erase(named) == []


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("pruned", [False, True])
def test_the_other_saga_keeps_its_other_operations_and_their_keys(coordinator, club, url, batch_first, pruned):
    for id, users in sorted({"one": [7], "batch": [6, 7, 8]}.items(), reverse=not batch_first):
        club.run(coordinator, id, *users)
    if pruned:
        coordinator.prune(0)
    coordinator.erase("one")
    assert not has_secret(raw(url))
    if not pruned:
        assert results(coordinator, "batch") == ["member6@example.com", "***", "member8@example.com"]
    assert club.run(coordinator, "later", 8).value == "member8@example.com"
    assert len(club.done) == 3


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("how", ["ref", "text"])
def test_a_call_that_was_given_the_result_is_erased_and_so_are_its_joiners(coordinator, club, url, how, pruned):
    club.run(coordinator, "owner", 7)
    with coordinator.saga("mailer"):
        member = club.signup(7)
        given = club.welcome(1, member.ref() if how == "ref" else f"Hello, {member.value}")
        club.welcome(2, "Hello, all")
    with coordinator.saga("mailer again"):
        club.welcome(1, given.value.removeprefix("sent "))
    if pruned:
        coordinator.prune(0)
    assert coordinator.erase("owner") == (["mailer"] if pruned else ["mailer", "mailer again"])
    assert not has_secret(raw(url))
    assert "sent Hello, all" in raw(url)


def test_erasing_a_sensitive_call_does_not_unmask_its_echoes(make, url):
    @effect(key="enrol:{user}", sensitive=["name"])
    def enrol(user: int, name: str) -> None: ...

    @effect
    def note(text: str) -> None: ...

    coordinator = make([enrol, note])
    for id in "owner", "joiner":
        with coordinator.saga(id):
            note(f"for {SECRET.upper()}")
            enrol(7, SECRET)
            note("unrelated")
    coordinator.erase("owner")
    assert not has_secret(raw(url))
    assert coordinator.receipt("joiner").operations[-1].args == {"text": "unrelated"}


def test_nothing_is_erased_while_a_joiner_is_open(coordinator, club, url):
    club.run(coordinator, "owner", 7)
    with coordinator.saga("retry") as s:
        club.signup(7)
        s.suspend(3600)
    with pytest.raises(InvalidCall, match=r"saga 'retry', which has a copy .* is open.*Nothing was erased"):
        coordinator.erase("owner")
    assert has_secret(results(coordinator, "owner")[0])
    coordinator.commit("retry")
    assert coordinator.erase("owner") == ["retry"]


def test_a_chats_later_calls_lose_what_they_repeat(coordinator, url):
    calls = [
        ("signup", {"user": 7}),
        ("welcome", {"batch": 1, "text": f"Dear {SECRET}@example.com"}),
        ("welcome", {"batch": 2, "text": "Hello, all"}),
    ]
    for number, call in enumerate(calls):
        with coordinator.turn("chat", str(number)) as turn:
            turn.invoke(*call)
            turn.finish("Done.")
    assert coordinator.erase("turn:chat/0/0") == ["turn:chat/1/0"]
    assert not has_secret(raw(url))
    assert results(coordinator, "turn:chat/2/0") == ["sent Hello, all"]


def test_a_joiner_that_the_first_release_stored_is_found(url):
    pinned = restore(url)
    with shop.coordinator(url, pinned.service, checks=[shop.budget]) as coordinator:
        coordinator.abort("joiner")
        coordinator.commit("holder")
        coordinator.recover()
        assert "joiner" in coordinator.erase("holder")
        assert coordinator.receipt("joiner").operations[0].args == {"order": "***", "cents": "***"}


def test_old_joiners_are_read_in_batches_and_one_that_cannot_be_read_is_reported(make, club, url, monkeypatch):
    class Reversed:
        encrypt = decrypt = staticmethod(lambda data: data[::-1])

    plain, sealed = make(club.effects), make(club.effects, codec=Reversed())
    for id in "abcde":
        club.run(sealed if id == "c" else plain, id, 7)
    execute(url, "DELETE FROM saga_joins", "INSERT INTO saga_joins SELECT 'unindexed', max(uid) FROM saga_sagas")
    monkeypatch.setattr(pruning, "BATCH", 2)
    with pytest.raises(StoreError, match="'a' was erased, but 1 sagas cannot be read here"):
        plain.erase("a")
    assert sealed.erase("a") == ["c"]
    assert [results(sealed, id) for id in "abcde"] == [["***"]] * 5
    sealed.prune(0, keep_ids=0)
    assert raw(url) == "0002"


def test_a_call_that_joins_nothing_reads_and_writes_no_join(coordinator, club):
    statements = []
    store = coordinator._runtime.store
    store.prepare()
    event.listen(store.engines[0], "before_cursor_execute", lambda *it: statements.append(it[2].split()[2]))
    club.run(coordinator, "owner", 7)
    assert statements == []


def standing(coordinator, id):
    receipt = coordinator.receipt(id)
    (entry,) = receipt.operations
    return entry.state, entry.result, entry.text.partition(" (")[0].partition(", by")[0], receipt.needs_attention


DOUBTS = {
    "report": lambda coordinator, key: coordinator.report(key, Rejected("bounced")),
    "dispute": lambda coordinator, key: coordinator.dispute(key, by="ops", why="no such member"),
    "audit": lambda coordinator, key: coordinator.audit(),
}


@pytest.mark.parametrize("doubt", DOUBTS)
@pytest.mark.parametrize(
    ("verdict", "state"), [(Rejected("no"), "failed"), (Partial("half"), "partial"), ("other", "confirmed")]
)
def test_a_settled_joiner_follows_its_owner(coordinator, club, url, saga_command, doubt, verdict, state):
    key, joiners_key = (club.run(coordinator, id, 7).key for id in ("owner", "retry"))
    assert standing(coordinator, "retry") == ("confirmed", f"{SECRET}@example.com", "done", False)
    DOUBTS[doubt](coordinator, key)
    assert standing(coordinator, "retry") == standing(coordinator, "owner")
    assert coordinator.receipt("retry").needs_attention
    with pytest.raises(InvalidCall, match="give the verdict on that"):
        coordinator.resolve(joiners_key, verdict, by="ops")
    coordinator.resolve(key, verdict, by="ops")
    coordinator.recover()
    assert standing(coordinator, "retry")[::2] == standing(coordinator, "owner")[::2]
    assert standing(coordinator, "retry")[::3] == (state, False)
    assert (results(coordinator, "retry") == ["other"]) == (state == "confirmed")
    exported = map(json.loads, saga_command("export", "retry", "--database", url).stdout.splitlines())
    assert [it["state"] for it in exported if it["record"] == "operation"] == [state]


def test_a_joiner_follows_an_owner_that_was_ruled_not_done_and_then_pruned(coordinator, club, url):
    key, _ = (club.run(coordinator, id, 7).key for id in ("owner", "retry"))
    coordinator.dispute(key, by="ops", why="no such member")
    coordinator.resolve(key, Rejected("no"), by="ops")
    coordinator.recover()
    execute(url, "UPDATE saga_sagas SET updated = updated - 7200 WHERE id = 'owner'")
    assert coordinator.prune(3600) == (1, 0)
    assert standing(coordinator, "retry") == ("failed", None, "not done", False)


@pytest.mark.parametrize(("verdict", "state"), [(Rejected("no"), "aborted"), ("found", "committed")])
def test_a_waiting_joiner_aborts_if_its_owner_is_ruled_not_done(coordinator, club, verdict, state):
    key = club.run(coordinator, "owner", 7).key
    with coordinator.saga("retry") as s:
        club.signup(7)
        club.stamp(1)
        s.suspend(3600)
    coordinator.dispute(key, by="ops", why="no such member")
    coordinator.resolve(key, verdict, by="ops")
    assert (coordinator.commit("retry").state, 1 in club.done) == (state, state == "committed")


def test_a_joiner_is_done_again_once_the_doubt_is_dismissed(coordinator, club):
    key, _ = (club.run(coordinator, id, 7).key for id in ("owner", "retry"))
    coordinator.report(key, Rejected("bounced"))
    assert standing(coordinator, "retry")[2] == "it is not known whether this happened"
    coordinator.waive(key, by="ops")
    assert standing(coordinator, "retry") == ("confirmed", f"{SECRET}@example.com", "done", False)


@pytest.mark.parametrize("pruned", [False, True])
def test_a_result_got_with_one_actors_credentials_is_not_given_to_another(make, club, pruned):
    coordinator = make(club.effects, deps=lambda actor: f"token of {actor}")
    club.run(coordinator, "first", 7, actor="ann")
    if pruned:
        coordinator.prune(0)
    for actor in "bob", None:
        with pytest.raises(Conflict, match="used by another actor") as refused:
            club.run(coordinator, f"as {actor}", 7, actor=actor)
        assert "ann" not in str(refused.value)
    assert has_secret(club.run(coordinator, "again", 7, actor="ann").value)
    assert club.done == [(7, "token of ann")]


@pytest.mark.parametrize("deps", [None, lambda scope: "the tenant's token", lambda actor: actor])
def test_actors_share_a_key_where_the_tool_cannot_tell_them_apart(make, club, deps):
    coordinator = make(club.effects, deps=deps)
    tool = club.stamp if deps and "actor" in deps.__code__.co_varnames else club.signup
    for actor in "ann", "bob":
        with coordinator.saga(actor, actor=actor):
            tool(7)
    assert (len(club.done), coordinator.receipt("bob").state) == (1, "committed")


@pytest.mark.parametrize("actors", [("ann", "bob"), (None, None)])
def test_a_result_got_with_another_contexts_credentials_is_not_shared(make, club, actors):
    coordinator = make(club.effects, deps=lambda context: context["token"])
    club.run(coordinator, "first", 8, actor=actors[0], context={"token": "a"})
    club.run(coordinator, "retry", 8, actor=actors[0], context={"token": "a"})
    with pytest.raises(Conflict, match="another actor"):
        club.run(coordinator, "other", 8, actor=actors[1], context={"token": "b"})
    assert club.done == [(8, "a")]


def test_a_call_that_is_in_dispute_is_joined_only_once_that_is_settled(make):
    shipped = []
    pay = effect(lambda order: "p1", name="pay", key="pay:{order}", wait=0)
    ship = effect(lambda: shipped.append("parcel"), name="ship", open_world=True)
    coordinator = make([pay, ship])
    with coordinator.saga():
        key = pay(7).key
    coordinator.dispute(key, by="ops", why="the bank has no such charge")
    with pytest.raises(Unresolved, match="is in dispute"), coordinator.saga():
        pay(7), ship()
    assert shipped == []
    coordinator.resolve(key, "p1", by="ops")
    with coordinator.saga():
        pay(7), ship()
    coordinator.recover()
    assert shipped == ["parcel"]


def test_erasing_one_actors_saga_leaves_anothers_own_calls(coordinator, club):
    for n, actor in enumerate(["ann", "bob"]):
        with coordinator.saga(actor, actor=actor):
            club.welcome(n, club.signup(8).value)
    assert coordinator.erase("bob", by="ops") == ["ann"]
    assert results(coordinator, "ann") == ["***", "sent member8@example.com"]


@pytest.mark.parametrize(
    ("result", "later", "erased"),
    [("Kim, at kim@example.com", "KIM@example.com", True), ("active", "inactive", False)],
)
def test_a_later_turn_loses_an_address_and_keeps_a_common_word(make, result, later, erased):
    coordinator = make([effect(lambda: result, name="look", read_only=True), effect(lambda text: None, name="note")])
    for id, call in ("1", ("look", {})), ("2", ("note", {"text": later})):
        with coordinator.turn("chat", id) as turn:
            turn.invoke(*call)
            turn.finish("Done.")
    assert coordinator.erase("turn:chat/1/0", by="ops") == ["turn:chat/2/0"] * erased
