import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("extra", "package"), [("http", "httpx"), ("stripe", "stripe"), ("aws", "botocore")])
def test_a_missing_client_names_its_extra(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"saga.effects.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'staged-saga\[{extra}\]'"):
        importlib.import_module(f"saga.effects.{extra}")


@pytest.mark.parametrize("folder", [".", "saga"])
def test_in_a_checkout_their_names_shadow_nothing(folder):
    """The folder effects/ is a package, so nothing puts it on the path."""
    script = (
        "import importlib.util as u; print(*(u.find_spec(it).origin for it in ('http', 'email', 'stripe')), sep='\\n')"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / folder, text=True).splitlines()
    assert [Path(file).name for file in found] == ["__init__.py"] * 3
    assert ROOT / "effects" not in {Path(entry).resolve() for entry in sys.path}


def test_each_can_be_offered_to_a_model_and_is_safe_after_a_lost_reply(make, tmp_path):
    from saga.effects import aws, email, files, profiles, stripe

    (tmp_path / "root").mkdir()
    sets = files.Workspace(tmp_path / "root"), stripe.Payments(lambda call: None), aws.Instances(lambda call: None)
    effects = [effect for it in sets for effect in it.effects]
    tools = make([*effects, email.sender(lambda call: None)]).tools("anthropic")
    assert all(tool["description"] and "call" not in tool["input_schema"]["properties"] for tool in tools[:12])
    assert tools[11]["input_schema"]["required"] == ["to", "subject", "body"]
    assert all("unknown-safe" in profiles.assess(effect._contract).profiles for effect in effects)


WITHOUT_POSIX = """
import asyncio, importlib, os, pathlib, pkgutil, signal, sys, tempfile

for name in ("fcntl", "grp", "pwd", "resource", "termios"):
    sys.modules[name] = None
for name in (
    "O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown fchmod fchown fork geteuid getuid getxattr killpg listxattr"
    " register_at_fork removexattr setsid setxattr"
).split():
    vars(os).pop(name, None)
del signal.SIGHUP, signal.SIGKILL

import pytest_saga, saga
from saga.effects.files import Workspace

for package in ("saga.effects", "saga.stores", "saga.testing", "saga._cli"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        if not module.name.endswith((".aws", ".stripe", ".env")):  # slow to import, or run by Alembic
            importlib.import_module(module.name)

done = []
pay = saga.effect(lambda: done.append(1), name="pay")
with saga.Coordinator("sqlite:///saga.db", effects=[pay]) as coordinator, coordinator.saga() as s:
    pay()
saga.effects.tested.save(pathlib.Path("results.json"), pay._contract, {})
print(s.receipt.state, done)
try:
    Workspace("root")
except NotImplementedError as error:
    print(error)
"""


def test_without_posix_the_modules_import_a_saga_runs_and_a_workspace_is_refused(tmp_path):
    """Our stand-in for Windows: a process that lacks the names that Windows lacks."""
    (tmp_path / "root").mkdir()
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_POSIX], cwd=tmp_path, text=True).splitlines()
    assert said[0] == "committed [1]" and "needs a POSIX system" in said[1]
    assert '"pay"' in (tmp_path / "results.json").read_text()
    assert not (tmp_path / ".root.shadow").exists()


def test_on_windows_an_export_does_not_set_a_mode(tmp_path, monkeypatch):
    """Before Python 3.13, chmod raises a TypeError there when it is given an open file."""
    from saga.stores import file_modes

    (path := tmp_path / "export").touch()
    path.chmod(0o666)
    with path.open() as file, monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        file_modes.restrict(file.fileno())
    assert path.stat().st_mode & 0o777 == 0o666
