"""The package as a user installs it: away from the checkout, and beside modules of their own.

Each install goes into a new environment that borrows only the dependencies from this one, which keeps it quick.
"""

import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.missing import skip_or_fail

ROOT = Path(__file__).parent.parent
SOURCES = {"saga": "saga", "effects": "saga/effects", "stores": "saga/stores"}
UV = os.environ.get("UV") or shutil.which("uv") or shutil.which("uv", path=ROOT / ".tools" / "bin")


def run(*command, cwd, **variables):
    # Under a git hook, GIT_DIR and its kin would point these commands at the real repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def uv(*arguments, cwd):
    assert UV, "these tests need uv; `make test` fetches it"
    return run(UV, *arguments, cwd=cwd)


@pytest.fixture
def project(tmp_path):
    """A copy of the sources as they are now, committed or not."""
    copy = tmp_path / "project"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "pytest_saga.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def build_wheel(project, *options):
    uv("build", *options, cwd=project)
    (wheel,) = (project / "dist").glob("*.whl")
    return wheel


def from_wheel(project):
    return [build_wheel(project, "--wheel")]


def from_git(project):
    if not shutil.which("git"):
        skip_or_fail("git is not installed")
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=project, GIT_CONFIG_GLOBAL=os.devnull)
    return [f"git+{project.as_uri()}"]


def editable(project):
    return ["--editable", project]


def install(requirement, tmp_path):
    """Install into a new environment, and return its programs and a user's folder to run them in."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    uv("pip", "install", "--no-deps", "--python", environment / "bin" / "python", *requirement, cwd=tmp_path)
    # Python does not follow the .pth files of a folder added this way, so the checkout stays out of sight.
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    home = tmp_path / "user"
    home.mkdir()
    for name in ("effects.py", "stores.py"):
        (home / name).write_text(f'raise SystemExit("the user\'s own {name} was imported")\n')
    return environment / "bin", home


@pytest.mark.parametrize("options", [["--wheel"], []], ids=["from the sources", "from the sdist"])
def test_a_wheel_holds_every_source_file_and_all_but_the_pytest_plugin_inside_saga(project, options):
    expected = [
        f"{target}/{(Path(folder) / name).relative_to(project / source).as_posix()}"
        for source, target in SOURCES.items()
        for folder, _, names in os.walk(project / source)
        for name in names
    ]
    with zipfile.ZipFile(build_wheel(project, *options)) as wheel:
        packed = wheel.namelist()
    assert sorted(name for name in packed if ".dist-info/" not in name) == sorted([*expected, "pytest_saga.py"])
    assert "saga/py.typed" in packed
    assert any(name.startswith("saga/stores/migrations/") for name in packed)
    assert any(name.endswith("/LICENSE") for name in packed)


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_demo_runs_beside_a_users_own_effects_module(source, project, tmp_path):
    requirement = source(project)
    programs, home = install(requirement, tmp_path)
    shutil.rmtree(project)
    assert run(programs / "saga", "demo", cwd=home, PYTHONPATH=str(home), TMPDIR=str(tmp_path)).strip()


def test_an_editable_install_reads_the_checkout(project, tmp_path):
    programs, home = install(editable(project), tmp_path)
    script = "import saga.effects, saga.stores; print(saga.effects.__file__); print(saga.stores.__file__)"
    found = run(programs / "python", "-c", script, cwd=home).splitlines()
    assert [Path(file).resolve().parent for file in found] == [project / "effects", project / "stores"]
