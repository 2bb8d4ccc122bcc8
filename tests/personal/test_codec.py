from types import SimpleNamespace

import pytest
from cryptography.fernet import Fernet, MultiFernet

from saga import Coordinator, StoreError
from tests.monitoring.watching import Watcher

from .clinic import SECRET, has_secret, raw

OLD, NEW = (Fernet(Fernet.generate_key()) for _ in range(2))


def test_no_table_ever_holds_a_payload(make, url, clinic):
    letter = clinic.stay(make(clinic.effects, codec=NEW))
    assert not has_secret(raw(url))  # while it holds its resources
    coordinator = make(clinic.effects, codec=NEW)
    clinic.settle(coordinator, url, letter)
    assert not has_secret(raw(url))
    assert coordinator.prune(0).histories == 4
    assert not has_secret(raw(url))
    with coordinator.saga():
        assert clinic.admit(SECRET).value.name == SECRET
    assert clinic.done.count(f"admit {SECRET}") == 1


@pytest.mark.parametrize(("codec", "complaint"), [(None, "no codec here"), (OLD, "this codec cannot open it")])
def test_a_worker_without_the_key_leaves_a_saga_to_one_that_has_it(make, clinic, codec, complaint):
    with make(clinic.effects, codec=NEW).saga("sealed") as s:
        clinic.remind(SECRET)
        s.commit_later(3600)
    watcher = Watcher()
    stranger = make(clinic.effects, codec=codec, telemetry=watcher.telemetry)
    with stranger.saga("its own") as s:
        clinic.remind("Ada")
        s.commit_later(3600)
    stranger.recover()
    assert (clinic.done, watcher.value("saga_unread")) == (["remind Ada"], 1)
    for attempt in (stranger.receipt, stranger.erase, stranger.abort):
        with pytest.raises(StoreError, match=complaint):
            attempt("sealed")
    assert make(clinic.effects, codec=NEW).commit("sealed").state == "committed"
    assert clinic.done == ["remind Ada", f"remind {SECRET}"]


def test_reencrypting_covers_a_plain_journal_and_retires_a_key(make, url, clinic, saga_command, importable):
    plain = make(clinic.effects)
    receipts = [plain.receipt(id) for id in clinic.run(plain, url)]
    assert has_secret(raw(url))
    rows = make(codec=OLD).reencrypt().rewritten
    assert not has_secret(raw(url))
    done = saga_command("reencrypt", importable(make(codec=NEW)))
    assert (done.exit_code, f"{rows} rows could not be opened" in done.stderr) == (1, True)
    done = saga_command("reencrypt", importable(make(codec=MultiFernet([NEW, OLD]))))
    assert (done.exit_code, done.stdout) == (0, f"Encrypted {rows} rows anew.\n")
    reader = make(codec=NEW)
    assert [reader.receipt(it.id) for it in receipts] == receipts
    assert "no codec" in saga_command("reencrypt", importable(plain)).stderr


def test_commands_take_the_codec_from_the_application(make, url, clinic, saga_command, importable):
    coordinator = make(clinic.effects, codec=NEW)
    with coordinator.saga("stay"):
        key = clinic.admit(SECRET).key
    done = saga_command("dispute", key, "--why", SECRET, "--by", "ops", "--database", url)
    assert (done.exit_code, "--app" in done.stderr) == (1, True)
    app = ["--app", importable(coordinator)]
    assert saga_command("dispute", key, "--why", SECRET, "--by", "ops", *app).exit_code == 0
    assert has_secret(saga_command("attention", *app).stdout) and not has_secret(raw(url))
    coordinator.waive(key, by="ops")
    coordinator.recover()
    assert saga_command("erase", "stay", "--yes", "--by", "ops", *app).exit_code == 0
    assert not has_secret(saga_command("show", "stay", *app).stdout) and "admit" not in raw(url)
    assert saga_command("prune", "--older-than", "0", *app).exit_code == 0


def refuse(data):
    raise ValueError(data)


@pytest.mark.parametrize(
    ("codec", "complaint"),
    [
        (SimpleNamespace(encrypt=refuse, decrypt=bytes), "the codec failed with ValueError"),
        (SimpleNamespace(encrypt=NEW.encrypt, decrypt=bytes), "does not decrypt what it encrypts"),
    ],
)
def test_nothing_is_sent_under_a_broken_codec(make, clinic, codec, complaint, caplog):
    with pytest.raises(StoreError, match=complaint) as raised, make(clinic.effects, codec=codec).saga():
        clinic.admit(SECRET)
    assert not (clinic.done or has_secret(str(raised.value) + caplog.text))


@pytest.mark.parametrize("codec", [Fernet, Fernet.generate_key()], ids=["its class", "its key"])
def test_what_is_not_a_codec_is_refused_and_not_quoted(codec):
    with pytest.raises(TypeError, match=r"such as Fernet\(key\), not a \w+$"):
        Coordinator(codec=codec)
