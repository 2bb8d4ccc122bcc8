"""The replay benchmark, on a small trajectory file in tau-bench's format."""

import json
from contextlib import nullcontext

import pytest

from benchmarks.replay import scoring
from benchmarks.replay.__main__ import main
from benchmarks.replay.scenario import Report, Scenario
from benchmarks.replay.trajectories import load
from benchmarks.service import Entry


def turn(*calls):
    """Every call has the same id, as happens in recorded runs."""
    messages = [{"role": "user", "content": "Yes, go ahead."}]
    for name, arguments, reply in calls:
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "call_1", "name": name, "content": reply})
    return [*messages, {"role": "assistant", "content": "Anything else?"}]


LOOK = ("get_room", {"room": 4}, "free")
BOOK = ("book_room", {"room": 4, "guest": "Zoë"}, "booked for Zoë")
SEND = ("send_voucher", {"euros": 20}, "sent")
REFUSED = ("update_room", {"room": 9}, "Error: there is no room 9")
RUNS = [
    {"task_id": 0, "traj": [*turn(LOOK), *turn(), *turn(LOOK, BOOK, SEND)]},
    {"task_id": 1, "traj": turn(("cancel_room", {"room": 2}, "cancelled"), REFUSED)},
]
TEXT = json.dumps(RUNS, indent=2, ensure_ascii=False)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "runs.json"
    path.write_text(TEXT, encoding="utf-8")
    return path


def score(file, runner, offers, fault, url=None):
    """The first two attempts of every write meet the fault."""
    scenario = Scenario(offers, offers, (fault,), rate=1, seed=1)
    return scoring.run(runner, scenario, load(file), lambda: nullcontext(url))


def test_a_turn_is_the_calls_between_two_user_messages(file):
    assert {turn.name: [(call.tool, call.reply) for call in turn.calls] for turn in load(file)} == {
        "run 1 turn 1": [("get_room", "free")],
        "run 1 turn 3": [("get_room", "free"), ("book_room", "booked for Zoë"), ("send_voucher", "sent")],
        "run 2 turn 1": [("cancel_room", "cancelled"), ("update_room", "Error: there is no room 9")],
    }


@pytest.mark.parametrize("offers", ["keys", "probes"])
def test_with_keys_or_probes_a_saga_finishes_through_lost_replies(file, url, offers):
    s = score(file, scoring.AT_ONCE, offers, "lost_reply", url)
    assert s.faults >= 4
    assert (s.breaches, s.missing, s.finished, s.left) == ([], 0, 2, [])


def test_with_neither_the_loop_duplicates_and_a_saga_stops(file, url):
    assert score(file, scoring.LOOP, "neither", "lost_reply").duplicates == 6
    s = score(file, scoring.AT_ONCE, "neither", "lost_reply", url)
    assert (s.breaches, s.missing, s.finished) == ([], 1, 0)  # the voucher is held back behind the unknown booking
    assert [report.reason.split(":")[0] for report in s.left] == ["book_room is unknown", "cancel_room is unknown"]


def test_a_dropped_write_fools_the_loop_and_not_a_saga(file, url):
    assert score(file, scoring.LOOP, "probes", "dropped").false_successes == 3
    s = score(file, scoring.AT_ONCE, "probes", "dropped", url)
    assert (s.breaches, s.missing, s.finished, s.aborted) == ([], 3, 0, 2)


def test_reports_are_judged_by_the_ledger(file):
    _, booking, cancelling = load(file)
    book, send = (call.intention for call in booking.writes)
    reports = [Report(booking, done={send}, not_done={book}), Report(cancelling, "left", avoidable=True)]
    s = scoring.judge(reports, [Entry(book, "book_room", {}, None, None)] * 2, faults=0)
    assert s.missing == 2
    assert s.breaches == [
        "duplicates: 1",
        "false successes: 1",
        "false failures: 1",
        "turns left that should have settled: 1",
    ]


def test_the_command_prints_each_runner_and_why_a_turn_is_left(file, capsys):
    assert main([str(file), "--faults", "unavailable", "--rate", "1"]) == 0
    out = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "Writes: 4, in 2 turns; 3 of them succeeded" in out
    for offers in ("keys", "probes", "neither"):
        assert f"{offers} retry loop 8 0 0 0 0 2 0 0" in lines
        assert f"{offers} saga 8 0 0 0 0 2 0 0" in lines
        assert f"{offers} saga, staged 8 0 0 0 0 1 0 1" in lines
    assert "run 2 turn 1: update_room is failed: Error: there is no room 9" in out
    assert "past the point of no return" in out


def test_the_command_fails_if_a_saga_breaks_its_promise(file, capsys, monkeypatch):
    monkeypatch.setattr(scoring, "run", lambda *_: scoring.Score(1, 1, 0, 0, 0, 2, 0, []))
    assert main([str(file)]) == 1
    assert "FAILED (keys; saga): duplicates: 1" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(file, encoding):
    clean = load(file)
    file.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert load(file) == clean


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read it"),
        (b"", "not JSON"),
        (TEXT[:-40].encode(), "not JSON"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        ("\n".join(map(json.dumps, RUNS)).encode(), "one JSON list of runs"),
        (json.dumps(RUNS[0]).encode(), "at the top level"),
        (b'[{"messages": []}]', "at [0].traj"),
        (json.dumps([{"traj": turn(LOOK)}]).encode(), "no write to replay"),
        (json.dumps([{"traj": turn(BOOK)[:2]}]).encode(), "run 1 turn 1: no tool message"),
    ],
    ids=["missing", "empty", "cut", "cp1252", "JSON lines", "one run", "other format", "only reads", "no reply"],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, capsys, content, complaint):
    path = tmp_path / "runs.json"
    if content is not None:
        path.write_bytes(content)
    assert main([str(path)]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert str(path) in err
    assert complaint in err


@pytest.mark.parametrize(
    ("offers", "faults", "staged", "reasons"),
    [
        ("keys", (), False, {"failed": 1}),
        ("keys", (), True, {"unseen": 2, "failed": 1}),
        ("neither", ("lost_reply",), False, {"open": 2}),
    ],
)
def test_the_gate_steps_in_only_for_a_refusal_a_staged_write_or_a_fault(file, offers, faults, staged, reasons):
    from benchmarks.replay import gate

    scenario, url = Scenario(offers, offers, faults, rate=len(faults), seed=1), f"sqlite:///{file.parent / 'saga.db'}"
    s = gate.run(scenario, load(file), lambda: nullcontext(url), staged=staged)
    assert s.reasons == reasons
    assert (s.untouched, s.clean_stated, s.missed, s.duplicates) == (1 if staged or faults else 2, 0, 0, 0)


def test_an_answer_that_passes_over_a_missing_write_is_counted(file):
    from benchmarks.replay import gate

    answers = [gate.Gated(turn, set(), gate.ANSWER) for turn in load(file)]
    assert gate.judge(Scenario("keys", "keys", (), 0, 1), answers, [], 0).missed == 2
