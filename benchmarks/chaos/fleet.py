"""Keeps the application's processes running, and shares the sagas among them."""

from __future__ import annotations

import json
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from .plans import Plan, Settings

_ROOT = Path(__file__).resolve().parents[2]
_RUNS = 5  # of one saga, after which its caller leaves it to recovery


class Process:
    def __init__(self, given: dict[str, Any], log: IO[bytes], messages: queue.Queue[Any]) -> None:
        self.ready = self.killed = False
        self.sagas: set[int] = set()
        self.stopped_until = 0.0
        command = [sys.executable, "-m", "benchmarks.chaos.caller"]
        self._child = subprocess.Popen(command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        self.send(given)
        threading.Thread(target=self._listen, args=[messages], daemon=True).start()

    def _listen(self, messages: queue.Queue[Any]) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                messages.put((self, json.loads(line)))
        messages.put((self, {"exit": self._child.wait()}))

    def send(self, message: Any) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # its exit is on the way as a message
            self._child.stdin.write(json.dumps(message).encode() + b"\n")
            self._child.stdin.flush()

    def kill(self) -> None:
        assert self._child.stdin
        self.ready, self.killed = False, True
        self._child.kill()
        self._child.wait()
        with suppress(BrokenPipeError):
            self._child.stdin.close()

    def stop(self, seconds: float) -> None:
        self.stopped_until = time.monotonic() + seconds
        self._child.send_signal(signal.SIGSTOP)
        timer = threading.Timer(seconds, self._child.send_signal, [signal.SIGCONT])
        timer.daemon = True
        timer.start()


class Fleet:
    def __init__(self, settings: Settings, plans: list[Plan], url: str, port: int, log: IO[bytes]) -> None:
        self._settings, self._plans, self._log = settings, plans, log
        self._given = {"settings": asdict(settings), "url": url, "port": port}
        self._messages: queue.Queue[tuple[Process, dict[str, Any]]] = queue.Queue()
        self._again: deque[int] = deque()
        self.begun = self.finished = 0
        self.runs: Counter[int] = Counter()
        self.endings: Counter[str] = Counter()
        self.errors: list[tuple[str, str]] = []
        self.processes = [self._start() for _ in range(settings.processes)]

    def _start(self) -> Process:
        return Process(self._given, self._log, self._messages)

    def close(self) -> None:
        for process in self.processes:
            process.kill()

    def hand_out(self, limit: int) -> None:
        """Fill the free places: first with sagas to run again, then with new ones numbered below `limit`."""
        for process in self.processes:
            while (
                process.ready
                and process.stopped_until < time.monotonic()
                and len(process.sagas) < self._settings.callers
                and (self._again or self.begun < limit)
            ):
                if self._again:
                    number = self._again.popleft()
                else:
                    number, self.begun = self.begun, self.begun + 1
                self.runs[number] += 1
                process.sagas.add(number)
                process.send(number)

    def listen(self, seconds: float) -> None:
        """Take in all that the processes have said, waiting this long for the first of it."""
        with suppress(queue.Empty):
            self._take(*self._messages.get(timeout=seconds))
            while True:
                self._take(*self._messages.get_nowait())

    def _take(self, process: Process, message: dict[str, Any]) -> None:
        if "ready" in message:
            process.ready = not process.killed
        elif "exit" in message:
            if not process.killed:
                raise RuntimeError(f"a process ended by itself, with status {message['exit']}")
            for number in sorted(process.sagas):
                self._ended(number, "killed")
            self.processes[self.processes.index(process)] = self._start()
        else:
            process.sagas.remove(message["number"])
            self._ended(message["number"], message["told"])
            if "error" in message:
                self.errors.append((self._plans[message["number"]].id, message["error"]))

    def _ended(self, number: int, told: str) -> None:
        self.endings[told] += 1
        final = told in ("committed", "aborted", "later", "enqueued", "error")
        if not final and self._plans[number].rerun and self.runs[number] < _RUNS:
            self._again.append(number)
        else:
            self.finished += 1
