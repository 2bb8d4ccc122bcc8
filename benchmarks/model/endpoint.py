"""A client of an OpenAI-compatible chat completions endpoint, which can keep its replies on disk."""

from __future__ import annotations

import hashlib
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import timing
from saga.effects.outcomes import printable

KEY_VARIABLE = "MODEL_API_KEY"

Json = dict[str, Any]


class Reply(NamedTuple):
    text: str
    calls: list[tuple[str, str, str]]  # id, name, and arguments as JSON text
    tokens_in: int
    tokens_out: int

    @property
    def message(self) -> Json:
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in self.calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """The key would go along to the new address."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    seed: int
    max_tokens: int
    cache: Path | None

    def complete(self, messages: list[Json], tools: list[Json]) -> Reply:
        options = {"temperature": 0, "seed": self.seed, "max_tokens": self.max_tokens, "parallel_tool_calls": True}
        body = json.dumps({"model": self.model, "messages": messages, "tools": tools, **options}).encode()
        if self.cache is None:
            return _parse(self._post(body))
        kept = self.cache / f"{hashlib.sha256(body).hexdigest()}.json"
        if kept.exists():
            return Reply(**json.loads(kept.read_bytes()))
        reply = _parse(self._post(body))
        self.cache.mkdir(parents=True, exist_ok=True)
        timing.save(kept, reply._asdict())
        return reply

    def _post(self, body: bytes) -> bytes:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise timing.CannotRun(f"{KEY_VARIABLE} has a character that a header cannot hold")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = urllib.request.Request(f"{self.url.rstrip('/')}/chat/completions", body, headers)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=1800) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                said = error.read().decode(errors="replace")
            if error.code in (401, 403):  # providers quote a part of the key
                said = f"check {KEY_VARIABLE}"
            said = said.replace(key, "[key]") if key else said
            raise timing.CannotRun(f"The endpoint answered {error.code}: {printable(said[:300])}") from None
        except (OSError, HTTPException) as error:
            raise timing.CannotRun(f"The endpoint did not answer: {printable(str(error))}. Check --url") from None


def _parse(body: bytes) -> Reply:
    try:
        completion = json.loads(body)
        message, usage = completion["choices"][0]["message"], completion["usage"]
        calls = [
            (call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls") or ()
        ]
        return Reply(message.get("content") or "", calls, int(usage["prompt_tokens"]), int(usage["completion_tokens"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise timing.CannotRun("The endpoint's reply is not a chat completion with `usage`. Check --url") from None
