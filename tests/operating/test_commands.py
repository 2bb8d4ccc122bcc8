"""The operator's commands. They get only the database, and each verdict is judged by what the service then saw."""

import sys
from contextlib import suppress
from decimal import Decimal

import pytest

from saga import Aborted, Call, InvalidCall, Rejected, Unresolved, effect
from saga.stores import listing
from tests.settling.world import on_sqlite, raises, recovered

from .conftest import HOSTILE


def test_sagas_are_listed_filtered_and_found(shop, ask, run):
    key = shop.committed("order-1")
    shop.unknown("order-2", actor="ada")
    shop.unapproved("100%_refund")

    def ids(*words):
        return [row["saga"] for row in ask("list", *words)]

    assert ids() == ids("--since", "1h") == ["100%_refund", "order-2", "order-1"]
    assert ids("order-") == ["order-1", "order-2"]
    assert (ids("100%"), ids("%"), ids("order_")) == (["100%_refund"], [], [])
    assert ids(f" {key} ") == ids("--state", "Committed") == ["order-1"]
    assert ids("--attention") == ids("order", "--attention") == ids("order", "--state", "open") == ["order-2"]
    assert ids("--state", "open,aborting") == ["100%_refund", "order-2"]
    assert ids("--until", "2020-01-01") == []
    assert "only the first 2" in run("list", "-n", "2").stderr
    assert "open, needs attention" in run("list").stdout


def test_pages_miss_nothing_when_a_filter_passes_over_many(shop, ask, export, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 2)
    monkeypatch.setattr("saga._cli.looking._PAGE", 1)
    monkeypatch.setattr("saga._views.listing._BATCH", 2)
    for n in range(7):
        (shop.unapproved if n % 3 else shop.committed)(f"s{n}")
    assert [row["saga"] for row in ask("list", "--state", "committed")] == ["s6", "s3", "s0"]
    assert [row["saga"] for row in ask("approvals")] == ["s1", "s2", "s4", "s5"]
    assert [it["saga"] for it in export() if it["record"] == "saga"] == [f"s{n}" for n in range(7)]


@on_sqlite
def test_a_business_key_finds_its_saga_within_its_scope(shop, make, ask):
    refund = shop.world.tool("refund", key="refund:{data}")
    with make([refund]).saga("first", scope="acme"):
        refund("7")
    assert [row["saga"] for row in ask("list", "refund:7", "--key-scope", "acme")] == ["first"]
    assert ask("list", "refund:7") == []


def test_an_unknown_call_is_shown_and_resolved(shop, ask, run):
    key = shop.unknown(data="$600")
    [case] = ask("attention", "--exit-code", code=3)
    [concern] = case["concerns"]
    assert (concern["key"], concern["state"], concern["args"]) == (key, "unknown", {"data": "$600"})
    assert "the reply was lost" in " ".join(concern["known"])
    assert {it["name"]: it["risky"] for it in concern["actions"]} == {"resolve": False, "retry": True, "waive": False}
    assert f"saga resolve {key} " in run("attention").stdout

    assert "give the result" in run("resolve", key, "done", code=2).stderr
    assert ask("resolve", key, "done", "--result", '{"id": "W-1"}', "--why", "on the statement")["by"] == "on-call"
    assert "on-call gave the outcome" in ask("attention")[0]["answered"][0]
    assert shop.reaches("lost", "committed").operations[1].result == {"id": "W-1"}
    assert shop.sent("lost") == ["charge", "wire", "email"]
    assert ask("attention", "--exit-code") == []
    assert "needs no verdict" in run("waive", key, code=1).stderr


@on_sqlite
def test_a_call_that_did_not_happen_aborts_its_saga(shop, run):
    run("resolve", shop.unknown(), "Not done")
    shop.reaches("lost", "aborted")
    assert shop.sent("lost") == ["charge", "wire", "undo charge"]


@on_sqlite
@pytest.mark.parametrize("kind", [int, str])
def test_a_typed_result_reaches_the_undo_as_its_declared_type(make, run, kind):
    undone = []

    def pay():
        raise TimeoutError

    pay.__annotations__["return"] = kind
    pay = effect(pay)

    @pay.compensate
    def recall(call: Call, result) -> None:
        undone.append(result)

    coordinator = make([pay])
    with pytest.raises(Unresolved) as raised, coordinator.saga("s"):
        pay()
    run("resolve", raised.value.operation.key, "done", "--result", "42")
    recovered(coordinator, "s", "aborted")
    assert undone == [kind(42)]


@on_sqlite
def test_a_retry_that_may_duplicate_must_be_accepted(shop, run):
    key = shop.unknown()
    assert "--accept-risk" in run("retry", key, code=1).stderr
    shop.coordinator.recover()
    assert shop.sent("lost") == ["charge", "wire"]
    run("retry", key, "--accept-risk")
    shop.reaches("lost", "committed")
    assert shop.sent("lost") == ["charge", "wire", "wire", "email"]


@on_sqlite
def test_a_retry_finishes_an_abort_once_its_undo_is_repaired(shop, run, export):
    key = shop.refused_undo()
    assert "the undo of charge is failed" in run("attention").stdout
    shop.world.before.clear()
    run("retry", key, "--by", "grace", "--why", "unfrozen")
    shop.reaches("stuck", "aborted")
    assert shop.world.ledger == ["charge", "undo charge"]

    _, operation, *steps = export(key)
    assert (operation["took_effect"], operation["writes"]) == ("undone", ["card:main"])
    assert [(it["call"], it["attempts"]) for it in operation["calls"]] == [("do", 1), ("undo", 2)]
    outcomes = [(it["call"], it["attempt"], it["outcome"]) for it in steps if it["type"] == "evidence"]
    assert outcomes == [("do", 1, "done"), ("undo", 1, "denied"), ("undo", 2, "done")]
    assert [(it["type"], it["by"], it["why"]) for it in steps if it["by"]] == [("retried", "grace", "unfrozen")]


@on_sqlite
def test_a_waived_undo_leaves_residue(shop, run, ask):
    run("waive", shop.refused_undo())
    shop.reaches("stuck", "aborted")
    assert shop.world.ledger == ["charge"]
    assert [(it["took_effect"], it["residue"]) for it in ask("show", "stuck")["operations"]] == [("yes", True)]


def test_approving_and_denying(shop, ask, run):
    yes, no = shop.unapproved("yes", {"cents": 10}), shop.unapproved("no")
    wanted = ask("approvals", "--exit-code", code=3)
    assert [(it["key"], it["args"]) for it in wanted] == [(yes, {"data": {"cents": 10}}), (no, {"data": None})]
    assert f"saga approve {yes}" in run("approvals").stdout
    ask("approve", yes)
    ask("deny", no)
    assert ask("approvals", "--exit-code") == []
    shop.reaches("yes", "committed")
    shop.reaches("no", "aborted")
    assert (shop.sent("yes"), shop.sent("no")) == (["charge", "payout"], ["charge", "undo charge"])
    assert ask("show", yes)["operations"][0]["approved_by"] == "on-call"


def test_aborting(shop, run, ask):
    key = shop.unapproved()
    assert "is one operation" in run("abort", key, code=2).stderr
    ask("abort", "asking", "--why", "a duplicate")
    assert ask("approvals") == []
    assert "a duplicate" in shop.reaches("asking", "aborted").reason
    assert shop.sent("asking") == ["charge", "undo charge"]
    assert "is aborted" in run("abort", "asking").stdout
    shop.committed()
    assert "it is committed" in run("abort", "fine", code=1).stderr


@on_sqlite
def test_an_abort_reaches_a_live_owner_before_it_commits(shop, run):
    with pytest.raises(Aborted, match="on-call asked"), shop.coordinator.saga("live"):
        shop.charge()
        shop.email()
        run("abort", "live")
    assert shop.world.ledger == ["charge", "undo charge"]


@on_sqlite
def test_an_abort_is_refused_past_the_point_of_no_return(shop, make, run):
    text = shop.world.tool("text", open_world=True)
    shop.world.before["text"] = raises(Rejected("no such number"))
    coordinator = make([shop.email, text])
    with coordinator.saga("late") as s:
        text(shop.email().ref("id"))
        s.commit_later(3600)
    recovered(coordinator, "late", "flagged")
    assert "point of no return" in run("abort", "late", code=1).stderr


@on_sqlite
def test_a_saga_whose_effect_was_renamed_is_shown_with_the_missing_name(shop, make, run):
    with shop.coordinator.saga("old") as s:
        shop.email()
        s.commit_later(3600)
    make([]).recover()
    assert "waits for a worker that has email registered" in run("attention").stdout


@on_sqlite
def test_the_trail_says_who_asked_for_what_where_and_on_what_evidence(shop, make, export, run):
    book = shop.world.tool("book", undo=True, probe=True, writes="room:{data}")
    shop.world.after["book"] = raises(TimeoutError(), 1)
    with make([shop.charge, book]).saga("trip", actor="ada") as s:
        paid = shop.charge()
        with s.branch("hotel"):
            booked = book("12")
    [saga, first, second, *steps] = export("trip")
    assert (saga["record"], saga["state"], saga["version"]) == ("saga", "committed", 1)
    assert first["calls"][0]["acknowledged"]["source"] == "reply"
    asked = {"operation": booked.key, "actor": "ada", "args": {"data": "12"}, "branch": "hotel", "after": [paid.key]}
    assert second.items() >= {**asked, "writes": ["room:12"], "took_effect": "yes"}.items()
    [call] = second["calls"]
    assert (call["acknowledged"], call["evidence"]["source"]) == (None, "probe")
    assert [it["state"] for it in steps if it["effect"] == "book"][-2:] == ["unknown", "confirmed"]
    shown = run("show", "trip").stdout
    assert all(it in shown for it in ("#1 book  confirmed  in hotel", "The probe: it happened.", "Timeline"))


@on_sqlite
def test_hostile_text_cannot_drive_the_terminal_or_forge_a_line(shop, run, ask):
    key = shop.unknown("[bold]<b>", {HOSTILE: HOSTILE}, HOSTILE, actor=HOSTILE, scope=HOSTILE)
    shop.unapproved(data=HOSTILE)
    run("waive", key, "--why", HOSTILE)
    for words in (["list"], ["show", "[bold]<b>"], ["show", key], ["approvals"], ["attention"], ["export"]):
        for output in (run(*words).stdout, run(*words, "--json").stdout):
            assert "[bold]<b>" in output or "[red]" in output
            assert all(line.isprintable() and not line.startswith("saga approve forged") for line in output.split("\n"))
    assert ask("approvals")[0]["args"] == {"data": HOSTILE}
    assert run("show", HOSTILE, code=1).stderr.rstrip("\n").isprintable()


@on_sqlite
def test_values_that_json_lacks_are_exported_as_strict_json(shop, ask):
    shop.unapproved(data=[float("nan"), Decimal("1.10"), b"\0", 2**70, "\0"])
    assert ask("approvals")[0]["args"]["data"] == ["NaN", "1.10", "AA==", 2**70, "\0"]


@on_sqlite
def test_bad_input_names_its_cause_and_records_nothing(shop, run, export):
    key = shop.unknown()
    before = export()
    for words, code, cause in [
        (["show", "nothing"], 1, "no saga or operation 'nothing'"),
        (["approve", key], 1, "only a call that waits to be sent"),
        (["waive", key + "9"], 1, "no operation with the key"),
        (["resolve", key, "maybe"], 2, "done, not-done, partial"),
        (["resolve", key, "done", "--result", "{'id': 1}"], 2, "starts like JSON"),
        (["resolve", key, "not-done", "--result", "1"], 2, "has no result"),
        (["waive", key, "--by", " "], 2, "say who decides"),
        (["list", "--state", "unknown"], 2, "saga attention"),
        (["list", "--since", "yesterday"], 2, "--since takes"),
        (["export", "lost", "--attention"], 2, "not both"),
        (["list", "--database", "sqlite:///typo.db"], 1, "there is no journal"),
        (["list", "--database", ""], 2, "SAGA_DATABASE_URL"),
    ]:
        result = run(*words, "--json", code=code)
        assert (cause in result.stderr, result.stdout) == (True, ""), words
    assert export() == before


@on_sqlite
def test_a_pruned_saga_is_still_listed_and_exported(shop, run, ask, export):
    shop.committed()
    with suppress(LookupError), shop.coordinator.saga("dropped"):
        shop.charge()
        raise LookupError
    shop.coordinator.prune(0)
    assert [(it["state"], it["pruned"]) for it in ask("list")] == [("aborted", True), ("committed", True)]
    assert [(it["state"], it["pruned"]) for it in export()] == [("committed", True), ("aborted", True)]
    assert "pruned" in run("show", "fine", code=1).stderr


def test_done_about_an_operation_is_never_taken_to_mean_that_it_was_undone(shop, run):
    key = shop.refused_undo()
    assert f"resolve {key}-undo" in run("resolve", key, "done", "--result", "C-1", code=1).stderr
    with pytest.raises(InvalidCall, match="charge itself is confirmed"):
        shop.coordinator.resolve(key, "C-1", by="a script")
    shop.coordinator.recover()
    assert shop.coordinator.receipt("stuck").state == "aborting"
    run("resolve", f" {key}-undo ", "done")
    shop.reaches("stuck", "aborted")


def test_a_result_of_the_wrong_shape_is_refused_with_the_app_and_can_be_corrected_without(make, url, tmp_path, run):
    (tmp_path / "bank.py").write_text(
        "from saga import Coordinator, effect\n"
        "recalled = []\n"
        "@effect\ndef wire() -> dict[str, int]: raise TimeoutError\n"
        "wire.compensate(lambda call, result: recalled.append(result))\n"
        f"coordinator = Coordinator({url!r}, effects=[wire], background=False)"
    )
    run("migrate")
    run("audit", SAGA_APP="bank:coordinator")
    bank = sys.modules["bank"]
    coordinator = make([bank.wire])
    with coordinator.saga("lost") as s, suppress(Unresolved):
        s.suspend(3600)
        bank.wire()
    key = s.receipt.operations[0].key

    assert "dict" in run("resolve", key, "done", "--result", "W-1", "--app", "bank:coordinator", code=1).stderr
    run("resolve", key, "done", "--result", "W-1")
    assert coordinator.abort("lost").needs_attention
    run("dispute", key, "--why", "its result was mistyped")
    run("resolve", key, "done", "--result", '{"id": 1}')
    run("retry", key)
    recovered(coordinator, "lost", "aborted")
    assert bank.recalled == [{"id": 1}]
