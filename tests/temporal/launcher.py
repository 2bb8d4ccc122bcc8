"""Runs `python -m MODULE` in forks of one process, since importing the libraries was most of a worker's cost."""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

LIBRARIES = ["psycopg", "sqlalchemy.dialects.postgresql", "saga._cli", "saga.temporal._serving", "tests.temporal.shop"]


class Launcher:
    def __init__(self, cwd, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-m", __name__], cwd=cwd, env=variables, text=True, **pipes)

    def start(self, words, variables, log):
        log.touch()
        print(json.dumps([words, variables, str(log)]), file=self._process.stdin, flush=True)
        return Process(int(self._process.stdout.readline()), log)

    def close(self):
        self._process.communicate()


class Process:
    def __init__(self, pid, log):
        self.pid, self._status = pid, log.with_suffix(".status")

    def poll(self):
        return int(text) if self._status.exists() and (text := self._status.read_text()) else None

    def wait(self):
        while self.poll() is None:
            time.sleep(0.02)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def serve():
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for words, variables, log in map(json.loads, sys.stdin):
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():  # this one stays, to report how the worker ended
            print(pid, flush=True)
            Path(log).with_suffix(".status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        os.environ.update(variables)
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        return


if __name__ == "__main__":
    serve()
