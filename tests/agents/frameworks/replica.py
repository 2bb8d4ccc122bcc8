"""Resume the paused run in each folder, and die by SIGKILL when the model is next asked after the writes.

Each replica is a fork, so that the framework is imported once. Prints their exit codes.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from . import load
from .airline import Airline


def replica(framework, folder, url):
    agent = Airline(framework, guarded=bool(url)).open(folder, url=url).agent(approve=["refund"])
    before_the_commit = ["Done."] * bool(url)
    agent.resume(Path(folder, "paused").read_bytes(), *before_the_commit, lambda: os.kill(os.getpid(), signal.SIGKILL))


if __name__ == "__main__":
    kind, bare, ours, journal = sys.argv[1:]
    for folder, url in (bare, None), (ours, journal):
        process = multiprocessing.get_context("fork").Process(target=replica, args=(load(kind), folder, url))
        process.start()
        process.join()
        print(process.exitcode)
