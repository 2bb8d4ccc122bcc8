"""The first release, taken from git's history, is still running when this one migrates its journal."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.missing import skip_or_fail
from tests.settling.world import recovered

RELEASE = "0b862473df3d1662057d1374c42a86784fbf8341"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    if not shutil.which("git"):
        skip_or_fail("git is not installed")
    wanted = ["saga", "effects", "stores", "tests/__init__.py", "tests/settling"]
    archive = subprocess.run(["git", "archive", RELEASE, *wanted], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        skip_or_fail(f"this checkout lacks the commit {RELEASE[:7]}: fetch the whole history")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def test_it_stops_and_this_release_finishes_its_sagas(released, url, world, make, run):
    line = [sys.executable, Path(__file__).with_name("released_app.py"), url, world.path]
    env = os.environ | {"PYTHONPATH": str(released)}
    with subprocess.Popen(line, cwd=released, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as old:
        try:
            assert Path(old.stdout.readline()).is_relative_to(released)
            assert "from schema version 0001" in run("migrate").stdout
            assert json.loads(old.communicate("\n", timeout=60)[0]) == []
        finally:
            old.kill()
    assert world.requests == ["charge", "wire"]

    ours = make([world.tool("wire", undo=True), world.tool("charge", undo=True), world.tool("mail", approval=True)])
    recovered(ours, "due", "committed")
    assert not recovered(ours, "in flight", "aborted").needs_attention  # the wire has no key: its reply was kept
    assert ours.receipt("settled").operations[0].result == {"id": "charge-id"}
    assert sorted(world.requests) == ["charge", "mail", "undo wire", "wire"]
