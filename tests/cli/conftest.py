import sys

import pytest
from typer.testing import CliRunner

from saga._cli import app


@pytest.fixture
def saga_command(tmp_path, monkeypatch):
    """Run the command in this process, from the test's folder. What it imports from there is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("SAGA_DATABASE_URL", "SAGA_SCHEMA", "SAGA_APP", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    before = set(sys.modules)
    yield lambda *words, **env: CliRunner().invoke(app, words, env=env, catch_exceptions=False)
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]
