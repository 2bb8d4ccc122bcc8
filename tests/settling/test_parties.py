"""An id does not let another scope, actor or context into a saga. The environment names the default journal."""

import pytest

from saga import Call, Conflict, Coordinator, Pruned, effect
from saga.testing import TestCoordinator

ANN = {"scope": "north", "actor": "ann", "context": {"account": 1}}
others = pytest.mark.parametrize(
    "change",
    [
        {"scope": "south"},
        {"scope": None},
        {"actor": "bob"},
        {"actor": None},
        {"context": {"account": 2}},
        {"context": None},
    ],
    ids=str,
)


@pytest.fixture
def used():
    return []


@pytest.fixture
def pay(used):
    @effect(stageable=False)
    def pay(call: Call) -> str:
        used.append(call.deps)
        return f"paid by {call.deps}"

    return pay


@pytest.fixture
def coordinator(make, pay):
    return make([pay], deps=lambda actor, context: actor)


@others
@pytest.mark.parametrize("settled", [False, True])
def test_another_party_is_refused_and_the_first_goes_on(coordinator, pay, used, change, settled):
    with coordinator.saga("s", **ANN) as s:
        pay()
        if not settled:
            s.suspend(60)
    for enter in coordinator.saga, coordinator.resume:
        with pytest.raises(Conflict, match=next(iter(change))), enter("s", **ANN | change):
            pay()
    with coordinator.saga("s", **ANN):
        assert pay().value == "paid by ann"
    assert used == ["ann"]


def test_a_context_that_names_no_party_may_differ_and_the_first_is_kept(make):
    @effect(read_only=True)
    def trace(call: Call) -> int:
        return call.context["trace"]

    for n in 1, 2:
        with make([trace], deps=lambda actor: actor).resume("s", actor="ann", context={"trace": n}) as s:
            s.suspend(60)
            assert trace().value == 1


def test_resume_keeps_what_is_left_out_and_a_run_from_the_top_does_not(coordinator, pay, used):
    with coordinator.resume("s", actor="ann", context={"account": 1}) as s:
        s.suspend(60)
    with pytest.raises(Conflict, match="another actor"), coordinator.saga("s"):
        pay()
    with coordinator.resume("s"):
        pay()
    assert used == ["ann"]


@pytest.mark.parametrize("change", [{"actor": "bob"}, {"actor": None}, {"context": {"account": 2}}], ids=str)
@pytest.mark.parametrize("settled", [False, True])
def test_another_party_is_refused_a_turn(coordinator, used, change, settled):
    turn = coordinator.turn("chat", "t", **ANN)
    turn.invoke("pay", {}, "call-1")
    if settled:
        turn.finish("Paid.")
    with pytest.raises(Conflict):
        coordinator.turn("chat", "t", **ANN | change).invoke("pay", {}, "call-1")
    assert coordinator.turn("chat", "t", **ANN).invoke("pay", {}, "call-1").value == "paid by ann"
    assert used == ["ann"]


def test_a_pruned_saga_tells_only_its_own_actor_how_it_ended(coordinator, pay):
    with coordinator.saga("s", **ANN):
        pay()
    coordinator.prune(0)
    for actor, error in ("bob", Conflict), ("ann", Pruned):
        with pytest.raises(error), coordinator.saga("s", **ANN | {"actor": actor}):
            pay()


def test_a_coordinator_with_no_database_uses_the_one_in_the_environment(make, url, pay, monkeypatch, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SAGA_DATABASE_URL", url)
    schema = None if url.startswith("sqlite") else "billing"
    monkeypatch.setenv("SAGA_SCHEMA", schema or "")
    with Coordinator(effects=[pay]) as coordinator, coordinator.saga("s"):
        pay()
    assert make(schema=schema).receipt("s").state == "committed"
    assert list(folder.iterdir()) == []
    with TestCoordinator([pay]) as kit:
        assert kit.receipts() == []


def test_a_blank_variable_is_unset_and_a_given_database_wins(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAGA_DATABASE_URL", " ")
    with Coordinator(background=False) as coordinator:
        coordinator.recover()
    monkeypatch.setenv("SAGA_DATABASE_URL", "sqlite:///unused.db")
    monkeypatch.setenv("SAGA_SCHEMA", "unused")
    with Coordinator("sqlite:///given.db", background=False) as coordinator:
        coordinator.recover()
    assert sorted(path.name for path in tmp_path.glob("*.db")) == ["given.db", "saga.db"]
