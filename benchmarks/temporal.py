"""A Temporal dev server for tests and benchmarks, on loopback.

    with Server() as server:
        client = await Client.connect(server.address)

It is the `temporal` program on PATH or in `.tools/temporal/bin`. Nothing is ever downloaded.
"""

from __future__ import annotations

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from json import dumps
from pathlib import Path
from typing import Self

from .postgres import free_port

HOW_TO_GET_ONE = (
    "put Temporal's `temporal` command on PATH, or run"
    " `micromamba create -y -p .tools/temporal -c conda-forge temporalio-cli`"
)

_HOST = "127.0.0.1"
_LOCAL = Path(__file__).resolve().parent.parent / ".tools" / "temporal" / "bin"
_PATIENCE = 90.0
_DEFAULTS = {
    "frontend.enableServerVersionCheck": False,  # it would report to Temporal's makers
    "matching.numTaskqueueReadPartitions": 1,  # more only spread a few pollers thinly
    "matching.numTaskqueueWritePartitions": 1,
    "history.timerProcessorMaxTimeShift": "100ms",  # or no timer fires in less than a second
}


class TemporalUnavailable(RuntimeError):
    """The `temporal` program is not installed."""


def find_binary() -> str | None:
    return shutil.which("temporal") or shutil.which("temporal", path=_LOCAL)


class Server:
    """Its port and its workflows survive `kill` and `start`. `settings` are dynamic configuration values."""

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        binary = find_binary()
        if binary is None:
            raise TemporalUnavailable(f"Temporal's dev server is not installed: {HOW_TO_GET_ONE}")
        self.binary, self.settings = binary, {**_DEFAULTS, **(settings or {})}
        self.port = free_port()
        self._scratch = Path(tempfile.mkdtemp(prefix="saga-temporal-"))
        self._log = self._scratch / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    @property
    def address(self) -> str:
        return f"{_HOST}:{self.port}"

    def log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def start(self) -> None:
        """Start the server unless it is running, and return once it accepts connections."""
        if self._process and self._process.poll() is None:
            return
        command = [self.binary, "server", "start-dev", "--headless", "--ip", _HOST, "--port", str(self.port)]
        command += ["--db-filename", str(self._scratch / "temporal.db"), "--log-level", "error"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]  # enough for a kill
        for name, value in self.settings.items():
            command += ["--dynamic-config-value", f"{name}={dumps(value)}"]
        variables = environment() | {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(self._scratch)}
        variables["GOGC"] = "400"  # less of its CPU time goes on collecting garbage
        started = self.log().count("Server:")
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)
        deadline = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            if self.log().count("Server:") > started:  # it prints its address once its namespace exists
                with suppress(OSError), socket.create_connection((_HOST, self.port), 1):
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"Temporal did not start:\n{self.log()[-2000:]}")

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def close(self) -> None:
        atexit.unregister(self.close)
        self.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        for _ in range(2):  # it chooses several ports before it binds them, and another process can take one
            with suppress(RuntimeError):
                self.start()
                return self
            self.port = free_port()
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def environment() -> dict[str, str]:
    """For a child process: ours, without the settings that would point it at the user's own Temporal."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull}
