"""The example, with its script, and with each provider's own client against our stand-in on loopback."""

import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "plain_loop.py")


def as_openai(text, calls):
    made = [{"id": id, "type": "function", "function": {"name": name, "arguments": args}} for id, name, args in calls]
    return {"choices": [{"message": {"role": "assistant", "content": text or None, "tool_calls": made or None}}]}


def as_anthropic(text, calls):
    made = [{"type": "tool_use", "id": id, "name": name, "input": json.loads(args)} for id, name, args in calls]
    return {"type": "message", "role": "assistant", "content": made or [{"type": "text", "text": text}]}


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert "Agent: You are booked, as BK-1.\n" in printed
    assert "apply_credit: it is not known whether this happened" in printed
    assert "I've applied it" not in printed
    assert "Agent: Yes, billing has now confirmed it.\n\nThe airline has bookings [7] and credits [25]." in printed


def test_with_its_script(monkeypatch, capsys):
    run(monkeypatch, capsys)


@pytest.mark.parametrize(("provider", "reply"), [("openai", as_openai), ("anthropic", as_anthropic)])
def test_with_a_providers_client(monkeypatch, capsys, provider, reply):
    script, requests = runpy.run_path(EXAMPLE)["Scripted"]().script, []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply(*script.pop(0))).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv(f"{provider.upper()}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", "not-a-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            run(monkeypatch, capsys, provider, "a-model")
        finally:
            server.shutdown()
    assert ["withdraw_staged_call" in json.dumps(it["tools"]) for it in requests[:3]] == [False, True, False]
    assert "Staged, not done yet" in json.dumps(requests[1]["messages"][-1])
    assert "Result: BK-1" in requests[2]["messages"][-1]["content"]
    assert "Result: credited" in requests[-1]["messages"][-1]["content"]
    assert "I've applied it" not in json.dumps(requests[-1])
