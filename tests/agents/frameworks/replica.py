"""Resume a paused run, and die by SIGKILL after the commit, before the framework has saved anything."""

import os
import signal
import sys
from pathlib import Path

from . import load
from .airline import Airline

if __name__ == "__main__":
    airline = Airline(load(sys.argv[1]), sys.argv[2])
    agent = airline.framework(airline.tools, airline.coordinator(), approve=["refund"])
    agent.resume(Path(sys.argv[2], "paused").read_bytes(), "Done.", lambda: os.kill(os.getpid(), signal.SIGKILL))
