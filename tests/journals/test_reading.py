"""Today's code reads a pinned journal as its release did."""

import json

import pytest
from sqlalchemy import text

from saga import Pruned, SagaError
from saga._rules.fold import OF_A_LEG, OF_THE_SAGA
from saga.stores import once

from . import described, records, restore, saga_command, shop

KINDS = {*OF_A_LEG, *OF_THE_SAGA}
# Kinds added since the last pinned release. Pinning the next one empties this.
NOT_RELEASED = {
    "closed",
    "retraced",
    "unattended",
    "wanted",
    "filled",
    "passed_over",
    "planned",
    "returned",
    "started",
    "stopped",
}

both_journals = pytest.mark.parametrize("journal", ["plain", "encrypted"])


def differences(pinned, now, path=""):
    """Where `now` departs from `pinned`. It may have more fields, and other wording where there was prose."""
    if isinstance(pinned, dict) and isinstance(now, dict):
        payload = path.endswith((".args", ".result", ".preview", ".value"))
        found = [f"{path}.{name} is new" for name in now.keys() - pinned.keys() if payload]
        for name, value in pinned.items():
            if name not in now:
                found.append(f"{path}.{name} is gone")
            elif payload or name not in ("text", "reason"):
                found += differences(value, now[name], f"{path}.{name}")
            elif bool(value) != bool(now[name]):
                found.append(f"{path}.{name} was {value!r}, and is {now[name]!r}")
        return found
    if isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        return [it for n, value in enumerate(pinned) for it in differences(value, now[n], f"{path}[{n}]")]
    return [] if (type(pinned), pinned) == (type(now), now) else [f"{path} was {pinned!r}, and is {now!r}"]


def correct(operations):
    """Release 0.1.0 said that a call waits for approval even when its saga had been told to abort."""
    for operation in operations:
        if operation.get("reason") == "it waits for approval":
            operation["reason"] = None


def test_the_comparison_allows_only_new_fields_and_new_wording():
    pinned = {"text": "done", "reason": "late", "args": {"text": "hi"}, "calls": [{"attempts": 1}]}
    assert differences(pinned, pinned | {"text": "Done.", "more": 1}) == []
    for change in ({"reason": None}, {"args": {"text": "ho"}}, {"args": {"text": "hi", "to": 1}}, {"calls": [{}]}):
        assert len(differences(pinned, pinned | change)) == 1


@both_journals
def test_every_receipt_is_the_pinned_one(reopen, journal):
    pinned, coordinator = reopen(journal)
    with pytest.raises(Pruned) as pruned:
        coordinator.receipt("pruned")
    assert pinned.receipts.pop("pruned") == {"id": pruned.value.id, "state": pruned.value.state, "pruned": True}
    if asked_to_abort := pinned.receipts.get("abort-requested"):
        correct(asked_to_abort["operations"])
    assert differences(pinned.receipts, {id: described(coordinator.receipt(id)) for id in pinned.receipts}) == []


@both_journals
def test_the_export_is_the_pinned_one(url, journal, tmp_path):
    pinned = restore(url, journal)
    if journal == "plain":
        source = ["--database", url]
        migrated = saga_command("migrate", *source)
        assert migrated.returncode == 0, migrated.stderr
    else:  # only an application has the key, and its coordinator migrates
        app = tmp_path / "app.py"
        app.write_text(f"from tests.journals import shop\nit = shop.coordinator({url!r}, None, codec=shop.CODEC)\n")
        source = ["--app", f"{app}:it"]
    exported = saga_command("export", *source)
    assert exported.returncode == 0, exported.stderr
    now = records(exported.stdout)
    assert [(it["saga"], it["record"]) for it in now] == [(it["saga"], it["record"]) for it in pinned.export]
    correct(it for it in pinned.export if it["saga"] == "abort-requested")
    assert differences(pinned.export, now) == []


def test_the_encrypted_journal_is_unreadable_without_its_key(url):
    pinned = restore(url, "encrypted")
    with shop.coordinator(url, pinned.service) as coordinator:
        for id in pinned.receipts:
            with pytest.raises(SagaError, match=r"encrypted|codec"):
                coordinator.receipt(id)


@both_journals
def test_an_erased_saga_shows_no_payload(reopen, journal):
    _, coordinator = reopen(journal)
    assert [(it.effect, it.state, it.args, it.result) for it in coordinator.receipt("erased").operations] == [
        ("enrol", "confirmed", {"card": "***"}, "***"),
        ("pay", "confirmed", {"order": "***", "cents": "***"}, "***"),
    ]


def test_the_once_table_still_answers(reopen, engine):
    def never(*_):
        pytest.fail("it ran again")

    reopen()
    reverted = []
    with engine.begin() as db:
        assert once.run(db, "ran", ["charge", 900], never, scope="client-1") == shop.VALUES
        with pytest.raises(once.Mismatch):
            once.run(db, "ran", ["charge", 500], never, scope="client-1")
        with pytest.raises(once.Undone):
            once.run(db, "undone-early", ["charge", 900], never, scope="client-1")
        assert once.lookup(db, "ran", scope="client-2") is None
        assert once.undo(db, "ran", lambda _, reply: reverted.append(reply), scope="client-1")
    assert reverted == [shop.VALUES]


def test_the_journal_holds_every_kind_of_event(url, engine):
    restore(url)
    with engine.connect() as db:  # nothing has migrated it, so these are the release's tables
        rows = db.scalars(text("SELECT events FROM saga_history UNION ALL SELECT events FROM saga_inbox")).all()
    found = {event["e"] for row in rows for event in json.loads(row)}
    # Only physical backout writes these, and it needs PostgreSQL.
    impossible = {"sealing", "rolled_back"} if url.startswith("sqlite") else set()
    assert found == KINDS - NOT_RELEASED - impossible
