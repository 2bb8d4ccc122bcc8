"""Signatures keep their types. Both checkers report an ignore that is not needed, so each one asserts an error."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import saga
from tests.missing import skip_or_fail

from . import connections, effects, workflows

ROOT = Path(saga.__file__).parent.parent
PROGRAMS = {f"uses_{it.__name__.rpartition('.')[2]}.py": it.PROGRAM for it in (connections, effects, workflows)}


def test_mypy(tmp_path):
    for name, program in PROGRAMS.items():
        (tmp_path / name).write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", *(tmp_path / name for name in PROGRAMS)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_pyright(tmp_path):
    node = shutil.which("node") or skip_or_fail("pyright needs node")
    pyright = Path(find_spec("pyright").origin).parent / "dist" / "index.js"  # its launcher would use the network
    for name, program in PROGRAMS.items():
        shared = re.sub(r".*# mypy only", "", program)
        (tmp_path / name).write_text(re.sub(r"# type: ignore\S.*", "# pyright: ignore", shared))
    config = {"typeCheckingMode": "strict", "reportUnnecessaryTypeIgnoreComment": "error", "extraPaths": [str(ROOT)]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    command = [node, str(pyright), "--pythonpath", sys.executable, *PROGRAMS]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0 and "0 errors" in checked.stdout, checked.stdout + checked.stderr
