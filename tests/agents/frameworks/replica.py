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


def replica(framework, folder, guarded):
    agent = Airline(framework, folder, guarded=guarded).agent(approve=["refund"])
    before_the_commit = ["Done."] * guarded
    agent.resume(Path(folder, "paused").read_bytes(), *before_the_commit, lambda: os.kill(os.getpid(), signal.SIGKILL))


if __name__ == "__main__":
    kind, bare, ours = sys.argv[1:]
    for folder in (bare, ours):
        process = multiprocessing.get_context("fork").Process(target=replica, args=(load(kind), folder, folder == ours))
        process.start()
        process.join()
        print(process.exitcode)
