import logging
import traceback
from contextlib import suppress
from dataclasses import asdict

import pytest

from saga import Busy, Call, Coordinator, Rejected, SagaError, effect
from saga._rules.redactor import Redactor
from tests.monitoring.watching import Watcher

from .clinic import SECRET, Clinic, has_secret, raw


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("sensitive", [False, True])
def test_a_secret_is_in_no_view_if_it_is_marked_and_in_no_telemetry_at_all(make, url, saga_command, caplog, sensitive):
    caplog.set_level(logging.DEBUG, "saga")
    clinic, watcher, events = Clinic(sensitive), Watcher(), []
    coordinator = make(clinic.effects, telemetry=watcher.telemetry, on_event=events.append)

    def command(*words):
        done = [saga_command(*words, *more, "--database", url) for more in ([], ["--json"] * (words[0] != "export"))]
        assert [it.exit_code for it in done] == [0, 0], done[0].output
        return done[0].output + done[1].output

    letter = clinic.stay(coordinator)
    views = {"approvals()": repr(coordinator.approvals()), "approvals": command("approvals")}
    assert coordinator.approvals(reveal=True)[0].preview == f"Dear {SECRET}"
    ids = clinic.settle(coordinator, url, letter)
    coordinator.dispute(letter, by="ops", why=f"{SECRET} never got it")
    views |= {f"receipt {id}": str(asdict(make().receipt(id))) for id in ids}
    views |= {f"show {id}": command("show", id) for id in ids}
    views |= {name: command(name) for name in ("attention", "export")}
    views |= {"on_event": str([asdict(it) for it in events]), "errors": "".join(map(printed, clinic.errors))}
    lines = [(name, line) for name, text in views.items() for line in text.splitlines() if has_secret(line)]
    assert lines == [] if sensitive else {name for name, _ in lines} == set(views)

    telemetry = [
        str([vars(it) for it in caplog.records]),
        str([it.to_json() for it in watcher.spans()]),
        watcher.page(),
    ]
    assert all("bill" in it and not has_secret(it) for it in telemetry)
    assert has_secret(raw(url))  # masks are for views; recovery needs the values


def test_only_what_is_named_is_masked_and_the_caller_and_the_undo_get_it_all(make):
    undone = []

    @effect(sensitive=["card", "result"])
    def charge(card: str, cents: int) -> str:
        return "token-of-the-card"

    charge.compensate(lambda call, result: undone.append((call.args["card"], result)))
    coordinator = make([charge])
    with coordinator.saga("order") as s:
        assert charge("4111 1111 1111 1111", 900).value == "token-of-the-card"
        s.suspend(3600)
    (entry,) = make([charge]).abort("order").operations
    assert (entry.args, entry.result) == ({"card": "***", "cents": 900}, "***")
    assert undone == [("4111 1111 1111 1111", "token-of-the-card")]


def test_a_name_that_is_not_an_argument_is_refused():
    with pytest.raises(ValueError, match="sensitive names 'crad', which is not one of card, result"):
        Coordinator(effects=[effect(name="charge", sensitive="crad")(lambda card: None)])


def test_a_sensitive_result_that_never_arrives_whole_is_not_quoted(make):
    @effect(sensitive="result", stageable=False, wait=0)
    def misshapen() -> int:
        return SECRET

    @effect(sensitive="result", stageable=False, wait=0)
    def broken() -> int:
        return int(SECRET)

    @effect(sensitive="result")
    def quoted() -> int:
        return 0

    @quoted.preview
    def quote(call: Call) -> int:
        return SECRET

    @effect(sensitive="name", stageable=False, wait=0)
    def rename(name: str) -> None: ...

    @rename.snapshot
    def old_name(call: Call) -> int:
        return SECRET

    coordinator = make([misshapen, broken, quoted, rename])
    for call in (misshapen, broken, quoted, lambda: rename("Ada")):
        with pytest.raises(SagaError) as raised, coordinator.saga() as s:
            call()
        assert not has_secret(printed(raised.value) + str(asdict(s.receipt)))


def test_the_error_of_an_unmarked_effect_keeps_its_cause_unless_that_repeats_a_secret(make):
    @effect(read_only=True, sensitive="result")
    def look_up() -> str:
        return SECRET

    @effect(stageable=False)
    def greet(name: str) -> None:
        raise Rejected(f"no {name} here")

    with make([look_up, greet]).saga():
        for name in (look_up().value, "Ada"):
            with pytest.raises(Rejected) as raised:
                greet(name)
            assert (raised.value.__cause__ is None) == (name == SECRET)
            assert not has_secret(printed(raised.value))


def test_waiting_for_a_resource_does_not_name_it(make):
    @effect(sensitive="name", writes="patient:{name}", stageable=False, wait=0)
    def edit(name: str) -> None: ...

    coordinator = make([edit])
    with coordinator.saga("first") as s:
        edit(SECRET)
        s.suspend(3600)
    with pytest.raises(Busy, match="first") as raised, coordinator.saga() as s:
        edit(SECRET)
    assert not has_secret(printed(raised.value) + str(asdict(s.receipt)))


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        ("4111 1111 1111 1234", "card 4111-1111-1111-1234 was declined", "card *** was declined"),
        ("ada@example.com", "GET /users/ada%40example.com: 404", "GET /users/***: 404"),
        ("Zoë Ångström", r'{"name": "Zo\u00eb \u00c5ngstr\u00f6m"}', '{"name": "***"}'),
        ({"pin": 1234}, "pin 1234 is not 12345", "pin *** is not 12345"),
        ("Ann", "ANN cannot", "*** cannot"),
        ("Ann", "x" * 30_000, "***"),
    ],
    ids=["respaced", "in a URL", "in JSON", "a whole word", "another case", "too long to search"],
)
def test_an_echo_is_found_however_it_is_written(value, text, shown):
    assert Redactor(value).scrub(text) == shown


@pytest.mark.parametrize("transactional", [False, True])
def test_an_unrecorded_result_never_reaches_the_database_and_is_read_again(make, url, transactional):
    reads, sent = [], []

    @effect(read_only=True, record=False, transactional=transactional)
    def read_chart(id: int) -> str:
        reads.append(id)
        return SECRET

    @effect(stageable=False)
    def count(letters: int) -> None:
        sent.append(letters)

    def plan(suspend):
        with make([read_chart, count]).saga("order") as s:
            count(len(read_chart(7).value))
            if suspend:
                s.suspend(3600)
        return s.receipt.state

    assert [plan(True), plan(False), plan(False)] == ["open", "committed", "committed"]
    assert (reads, sent) == ([7, 7, 7], [len(SECRET)])
    assert "read_chart" in raw(url) and not has_secret(raw(url))


def test_an_unrecorded_result_is_not_journaled_in_an_error_either(make, url):
    @effect(read_only=True, record=False)
    def read_chart() -> str:
        return SECRET

    @effect(read_only=True, record=False, wait=0)
    def misread() -> int:
        return SECRET

    coordinator = make([read_chart, misread])
    with suppress(Rejected), coordinator.saga() as s:
        with suppress(SagaError):
            misread()
        raise Rejected(f"{s.invoke('read_chart', {}).text} is not insured")
    assert "is not insured" in raw(url) and not has_secret(raw(url))


def test_a_write_must_be_recorded():
    with pytest.raises(ValueError, match="record=False is for a read_only effect"):
        Coordinator(effects=[effect(name="write", record=False)(lambda: None)])
