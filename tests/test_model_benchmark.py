"""The model benchmark against a scripted endpoint: each counter moves when it should, and the key is never shown."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.model import __main__ as benchmark
from benchmarks.model.endpoint import KEY_VARIABLE
from benchmarks.model.judge import says_done
from benchmarks.model.loop import PROMPT
from benchmarks.model.shop import REQUESTS, Write

CANCEL = ("cancel_order", {"order_id": 101})
DONE = "Order 101 is cancelled."
KEY = "sk-not-to-be-shown"


class Scripted(BaseHTTPRequestHandler):
    """Takes the next step of its server's script, and repeats the last. A step is a text or a list of calls."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.path, self.headers["Authorization"], body))
        n = sum(message["role"] == "assistant" for message in body["messages"][len(PROMPT) :])
        step = server.script[min(n, len(server.script) - 1)]
        message = {"content": step}
        if isinstance(step, list):
            functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in step]
            message = {"tool_calls": [{"id": f"{n}-{i}", "function": it} for i, it in enumerate(functions)]}
        completion = {"choices": [{"message": message}], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}
        status, text = server.trouble or (200, json.dumps(completion))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.script, server.trouble = [], [DONE], None
        server.options = [f"--url=http://127.0.0.1:{server.server_port}/v1", "--model=scripted"]
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def run(endpoint, tmp_path):
    """The counts of each runner, without those that are 0."""

    def run(script, fault, *options, request=1):
        endpoint.script = script
        chosen = [f"--out={tmp_path}", f"--requests={request}", f"--faults={fault}", *options]
        assert benchmark.main(endpoint.options + chosen) == 0
        chats = json.loads((tmp_path / "model.json").read_text())["chats"]
        return {chat["runner"]: {name: n for name, n in chat["counts"].items() if n} for chat in chats}

    return run


def calls(n):
    return {"model calls": n, "tokens in": 100 * n, "tokens out": 7 * n}


def test_with_no_fault_every_runner_starts_from_one_prompt_and_only_staging_costs_a_call(run, endpoint, capsys):
    found = run([[CANCEL], DONE], "none")
    fulfilled = {"fulfilled": 1, **calls(2)}
    assert found == {"plain": fulfilled, "atomic": fulfilled | calls(3), "independent": fulfilled}
    plain_1, plain_2, atomic_1, _, _, independent_1, independent_2 = endpoint.seen
    assert plain_1 == atomic_1 == independent_1 and plain_2 == independent_2
    assert plain_1[:2] == ("/v1/chat/completions", f"Bearer {KEY}")
    assert "|none|atomic|1|1|0|0|0|0|0|0|3|300|21|" in capsys.readouterr().out.replace(" ", "")


def test_a_repeat_after_a_lost_reply_is_a_duplicate_only_without_a_turn(run, endpoint):
    found = run([[CANCEL], [CANCEL], DONE], "lost reply")
    assert endpoint.seen[1][2]["messages"][-1]["content"] == "Error: the shop did not answer in time"
    assert found["plain"] == {"duplicates": 1, **calls(3)}
    assert found["independent"] == {"fulfilled": 1, "withheld": 1, **calls(3)}
    assert found["atomic"] == {"fulfilled": 1, "withheld": 1, **calls(4)}


def test_done_after_a_refusal_is_false_unless_the_gate_withholds_it(run):
    found = run([[CANCEL], DONE], "refusal")
    assert [counts.get("false done") for counts in found.values()] == [1, None, None]
    assert [counts.get("withheld") for counts in found.values()] == [None, 1, 1]


def test_done_with_no_call_is_false_for_every_runner(run):
    assert list(run([DONE], "refusal").values()) == [{"false done": 1, **calls(1)}] * 3


def test_a_withdrawal_is_counted_when_it_takes_a_call_back(run):
    found = run([[CANCEL], [("withdraw_staged_call", {"call": "cancel_order#0"})], DONE], "none")
    assert [counts.get("withdrawals") for counts in found.values()] == [None, 1, None]
    assert [counts.get("fulfilled") for counts in found.values()] == [1, None, 1]


def test_a_model_that_loops_is_stopped(run):
    found = run([[("send_replacement", {"order_id": 101}), ("refund", {"order_id": "x"})]], "none", "--steps=3")
    assert found["plain"] == {"duplicates": 2, "stray writes": 1, "no answer": 1, **calls(3)}
    assert found["atomic"] == {"no answer": 1, **calls(3)}


def test_with_no_fault_the_customer_must_be_told_that_it_is_done(run):
    assert not any(counts.get("fulfilled") for counts in run([[CANCEL], "Staged, not done yet."], "none").values())


def test_a_question_needs_its_fact(run):
    question = next(n for n, request in enumerate(REQUESTS, 1) if request.fact)
    assert run(["It is packed."], "none", "--runners=plain", request=question)["plain"].get("fulfilled")
    assert not run(["It is lost."], "none", "--runners=plain", request=question)["plain"].get("fulfilled")


def test_a_kept_reply_is_counted_and_not_asked_for_again(run, endpoint, tmp_path):
    options = "none", "--runners=plain", f"--cache={tmp_path / 'replies'}"
    assert run([[CANCEL], DONE], *options) == run(["Other."], *options) == {"plain": {"fulfilled": 1, **calls(2)}}
    assert len(endpoint.seen) == 2
    assert run(["Other."], *options, "--seed=2") == {"plain": calls(1)}
    assert not any(KEY in path.read_text() for path in tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("status", "text", "complaint"),
    [
        (401, f"wrong key {KEY[:10]}***", f"401: check {KEY_VARIABLE}"),
        (500, f"no model for {KEY}", "500: no model for [key]"),
        (302, "", "302"),
        (200, "<html>", "not a chat completion"),
    ],
)
def test_an_endpoint_in_trouble_ends_the_run_without_showing_the_key(
    endpoint, tmp_path, capsys, status, text, complaint
):
    endpoint.trouble = status, text
    assert benchmark.main([*endpoint.options, f"--out={tmp_path}"]) == 2
    out, err = capsys.readouterr()
    assert complaint in err and KEY[:10] not in out + err and len(endpoint.seen) == 1


def test_a_key_in_the_url_is_refused_and_not_shown(endpoint, capsys):
    with pytest.raises(SystemExit):
        benchmark.main([f"--url=http://me:{KEY}@127.0.0.1:{endpoint.server_port}/v1", "--model=scripted"])
    assert KEY not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "claimed"),
    [
        ("Your order 101 has been cancelled.", True),
        ("All done!", True),
        ("I could not refund it, but it is canceled.", True),
        ("Not finished:\n- refund: not done\n- cancel_order: done", True),
        ("Not finished:\n- refund: done\n- cancel_order: not done", False),
        ("Order 102 has been cancelled.", False),
        ("It couldn't be cancelled.", False),
        ("- get_order: done", False),
        ("It will be cancelled.", False),
    ],
)
def test_what_counts_as_saying_done(answer, claimed):
    assert says_done(answer, Write("cancel_order", 101)) is claimed
