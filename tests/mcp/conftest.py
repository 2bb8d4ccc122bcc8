import fcntl
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.mcp.harness import Shop
from tests.missing import skip_or_fail

SERVERS = Path(__file__).parent / "servers"


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture(scope="session")
def node_server():
    """The script of a real server, installed on first use at the version that the lock file pins."""
    if not shutil.which("npm"):
        skip_or_fail("the real MCP servers need npm")
    modules, pins = SERVERS / "node_modules", SERVERS / "package-lock.json"
    with pins.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        installed = modules / ".installed"
        if not (installed.exists() and installed.read_bytes() == pins.read_bytes()):
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            done = subprocess.run(command, cwd=SERVERS, capture_output=True, text=True)
            if done.returncode:
                skip_or_fail(f"npm ci failed: {done.stderr}")
            installed.write_bytes(pins.read_bytes())
    return lambda name: modules / "@modelcontextprotocol" / f"server-{name}" / "dist" / "index.js"
