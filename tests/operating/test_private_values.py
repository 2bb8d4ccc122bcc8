"""Every view, in the terminal and in the console, of values that are sensitive, erased or encrypted."""

from contextlib import suppress

import pytest

from saga import Call, Pending, Rejected, Unresolved, effect
from saga.console import application
from tests.personal.clinic import raw
from tests.settling.world import on_sqlite, recovered

from .conftest import TOKEN

pytestmark = on_sqlite

IBAN, PIN, HANDLE, QUOTE = "DE89370400440532013000", "hunter2hunter2", "job-of-the-patient", "a-private-quote"


@pytest.fixture
def everything(run, ask, console):
    """All that the commands and the pages show."""

    def look():
        sagas = [ask("show", row["saga"]) for row in ask("list")]
        names = [it for saga in sagas for it in (saga["uid"], *(op["operation"] for op in saga["operations"]))]
        commands = [["list"], ["attention"], ["approvals"], ["export"], *(["show", name] for name in names)]
        paths = ["/", "/approvals", "/sagas", *(f"/sagas/{it}{end}" for it in names for end in ("", "/trail.jsonl"))]
        shown = [run(*words, *form).stdout for words in commands for form in ([], ["--json"])]
        return "\n".join([*shown, *(console.get(path).raise_for_status().text for path in paths)])

    return look


def test_every_view_masks_sensitive_values(make, everything, run, ask):
    @effect(sensitive="result", stageable=False)
    def issue() -> str:
        return PIN

    @effect(sensitive="result", stageable=False, wait=0)
    def submit() -> str | Pending:
        return Pending(HANDLE)

    @effect(sensitive="iban", stageable=False, writes="account:{iban}", reads="limit:{iban}", key="wire:{iban}")
    def wire(iban: str, note: str) -> None:
        raise TimeoutError(f"no answer about {iban}")

    @effect(sensitive="iban", approval=True)
    def payout(iban: str, cents: int) -> None: ...

    @payout.preview
    def quote(call: Call) -> str:
        return QUOTE

    coordinator = make([issue, submit, wire, payout])
    with coordinator.saga("wired") as s:
        with pytest.raises(Unresolved) as raised:
            wire(IBAN, f"rent, with the code {issue().value}")
        s.commit_later(3600)
    with coordinator.saga("submitted") as s:
        with suppress(Unresolved):
            submit()
        s.commit_later(3600)
    with coordinator.saga("asking") as s:
        payout(IBAN, 900)
        s.commit_later(3600)
    recovered(coordinator, "wired", "flagged")
    before = everything()
    run("waive", raised.value.operation.key, "--why", f"asked the bank about {IBAN}")

    shown = before + everything()
    assert [it for it in (IBAN, PIN, HANDLE, QUOTE) if it in shown] == []
    assert all(it in shown for it in ("rent, with the code ***", "no answer about ***", "asked the bank about ***"))
    assert [(it["args"], it["masked"]) for it in ask("approvals")] == [({"iban": "***", "cents": 900}, True)]
    assert [(it["args"]["iban"], it["preview"]) for it in ask("approvals", "--reveal")] == [(IBAN, QUOTE)]


def test_an_erased_saga_keeps_its_shape_in_every_view(shop, everything, run, ask):
    key = shop.unknown(data=IBAN, error=f"no answer about {IBAN}")
    run("resolve", key, "done", "--result", f'{{"id": "{PIN}"}}', "--why", QUOTE)
    shop.reaches("lost", "committed")
    assert all(it in everything() for it in (IBAN, PIN, QUOTE))
    shop.coordinator.erase("lost", by="grace")
    shop.coordinator.dispute(key, by="ada", why="never arrived")

    shown = everything()
    assert [it for it in (IBAN, PIN, QUOTE) if it in shown] == []
    assert all(it in shown for it in ("Its payloads were erased by grace.", "ada disputed the outcome."))
    saga = ask("show", "lost")
    assert (saga["erased"], [op["state"] for op in saga["operations"]]) == (True, ["confirmed"] * 3)
    assert [it["name"] for it in saga["concerns"][0]["actions"]] == ["resolve", "waive"]


def test_an_encrypted_journal_is_opened_with_the_application(shop, make, url, tmp_path, run, ask, console, client_of):
    from cryptography.fernet import Fernet

    secret = Fernet.generate_key()
    shop.coordinator = make(shop.world.effects, codec=Fernet(secret))
    lost, key = shop.unknown(), shop.unapproved(data=IBAN)

    assert [row["saga"] for row in ask("list")] == ["asking", "lost"]
    assert "is encrypted" in run("attention", "--exit-code", code=3).stdout
    for words in (["show", "lost"], ["approvals"], ["export"], ["approve", key], ["waive", lost], ["abort", "lost"]):
        assert "--app" in run(*words, code=1).stderr
    for path in ("/", "/approvals", f"/sagas/{lost}"):
        assert "is encrypted" in console.get(path).text

    (tmp_path / "keyed.py").write_text(
        "from cryptography.fernet import Fernet\nfrom saga import Coordinator\n"
        f"coordinator = Coordinator({url!r}, codec=Fernet({secret!r}))"
    )
    assert ask("list", "--app", "keyed:coordinator")[0]["first_effects"] == ["charge", "payout"]
    assert IBAN in client_of(application(shop.coordinator, token=TOKEN)).get("/approvals").text
    run("approve", key, SAGA_APP="keyed:coordinator", SAGA_DATABASE_URL=None)
    shop.reaches("asking", "committed")
    assert shop.sent("asking") == ["charge", "payout"]


def test_an_application_s_codec_does_not_strand_a_saga_of_a_plain_journal(shop, tmp_path, run):
    (tmp_path / "other.py").write_text(
        "from cryptography.fernet import Fernet\nfrom saga import Coordinator\n"
        "coordinator = Coordinator('sqlite:///other.db', codec=Fernet(Fernet.generate_key()))"
    )
    assert "other.db" in run("approve", shop.unapproved(), "--app", "other:coordinator").stderr
    shop.reaches("asking", "committed")
    assert shop.sent("asking") == ["charge", "payout"]


def test_an_encrypted_journal_under_another_name_stays_encrypted(shop, make, url, tmp_path, run):
    from cryptography.fernet import Fernet

    secret = Fernet.generate_key()
    shop.coordinator = make(shop.world.effects, codec=Fernet(secret))
    (tmp_path / "pooled.py").write_text(
        "from cryptography.fernet import Fernet\nfrom saga import Coordinator\n"
        f"coordinator = Coordinator('sqlite:///other.db', codec=Fernet({secret!r}))"
    )
    run("approve", shop.unapproved(), "--why", QUOTE, "--app", "pooled:coordinator")
    assert QUOTE not in raw(url)
    shop.reaches("asking", "committed")


def test_words_from_before_a_value_was_marked_and_the_reason_for_erasing_it_are_masked(make, url, everything, run):
    @effect(stageable=False)
    def look_up() -> None:
        raise Rejected(f"no account {IBAN}")

    @effect(sensitive="iban")
    def open_account(iban: str) -> None: ...

    coordinator = make([look_up, open_account])
    with coordinator.saga("new") as s:
        with suppress(Rejected):
            look_up()
        coordinator.dispute(s.receipt.operations[0].key, by="ada", why=f"{IBAN} does exist")
        open_account(IBAN)
        s.suspend(3600)
    shown = everything() + str(coordinator.receipt("new"))
    assert (IBAN in shown, "no account ***" in shown, "*** does exist" in shown) == (False, True, True)
    run("waive", s.receipt.operations[0].key)
    coordinator.commit("new")
    run("erase", "new", "--yes", "--why", f"the holder of {IBAN} asked")
    assert (IBAN in raw(url), "the holder of *** asked" in raw(url)) == (False, True)
