"""Naming a coordinator, a journal and a duration."""

import threading

import pytest

from saga._cli import options

APP = "from saga import Coordinator\ncoordinator = Coordinator('sqlite:///found.db')\n"
FILES = {
    "shop.py": APP + "class services:\n    sagas = coordinator\ndef build(): ...\n",
    "pack/__init__.py": "",
    "pack/made.py": APP,
    "pack/app.py": "from .made import coordinator\n",
    "some folder/neighbour.py": APP,
    "some folder/my-app.py": "from neighbour import coordinator\n",
    "lacking.py": "import shop_dependency\n",
    "raising.py": "x = 1\nint('postgresql://ada:hunter2@db/shop')\n",
    "unfinished.py": "def\n",
    "leaving.py": "raise SystemExit(0)\n",
    "closed.py": APP + "coordinator.close()\n",
    "json.py": APP,
    "shop.v2.py": APP,
}


@pytest.fixture
def folder(tmp_path, saga_command):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    "target",
    [
        "shop:coordinator",
        " shop : coordinator ",
        "shop:services.sagas",
        "shop.py:coordinator",
        "./shop.py:coordinator",
        "pack.app:coordinator",
        "pack/app.py:coordinator",
        "{folder}/some folder/my-app.py:coordinator",
    ],
)
def test_a_coordinator_is_found_and_loading_it_starts_nothing(folder, target):
    threads = set(threading.enumerate())
    with options.load(target.format(folder=folder)) as coordinator:
        assert str(folder / "found.db") in repr(coordinator)
        assert set(threading.enumerate()) <= threads
    assert not (folder / "found.db").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("shop", "as module:attribute"),
        ("shop:", "as module:attribute"),
        (":coordinator", "as module:attribute"),
        ("shop:build()", "as module:attribute"),
        (".shop:coordinator", "not a module's full name"),
        ("shpo:coordinator", "there is no module 'shpo' in"),
        ("pack.nope.app:coordinator", "there is no module 'pack.nope' in"),
        ("shpo.py:coordinator", "there is no Python file at"),
        ("pack/:coordinator", "there is no Python file at"),
        ("shop:sagas", "has no attribute 'sagas'. It has the coordinator coordinator"),
        ("shop:services.nope", "shop:services has no attribute 'nope'. It has the coordinator sagas"),
        ("shop:build", "is of type function, not a Coordinator. Call it"),
        ("json.py:coordinator", "another module is already named 'json'"),
        ("shop.v2.py:coordinator", "has a dot in it"),
    ],
)
def test_each_mistake_has_its_message(folder, saga_command, target, message):
    done = saga_command("worker", target)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("module", "line", "error"),
    [
        ("lacking", 1, "No module named 'shop_dependency'"),
        ("raising", 2, "ValueError"),
        ("unfinished", 1, "SyntaxError"),
        ("leaving", 1, "SystemExit"),
    ],
)
def test_an_error_in_the_module_is_shown_as_its_own(folder, saga_command, module, line, error):
    done = saga_command("worker", f"{module}:coordinator")
    assert done.exit_code == 1
    assert f'{module}.py", line {line}' in done.stderr
    assert error in done.stderr
    frames = [it for it in done.stderr.splitlines() if 'File "' in it]
    assert len([it for it in frames if "beartype" not in it]) == 1  # an MCP client's import hook, if one was loaded
    assert "hunter2" not in done.stderr


def test_a_closed_coordinator_is_refused(folder, saga_command):
    done = saga_command("worker", "closed:coordinator")
    assert (done.exit_code, done.stderr) == (1, "saga: this coordinator is closed; make another\n")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30d", 30 * 86400), (" 12H ", 43200), ("1h30m", 5400), ("2 weeks", 14 * 86400), ("1.5s", 1.5), ("0", 0)],
)
def test_durations(text, seconds):
    assert options.duration(text, "--age") == seconds


@pytest.mark.parametrize("text", ["30", "6M", "6mo", "-1d", "d", "", "1,5d", "1e9d", "inf", "30d!", "9" * 400 + "d"])
def test_a_duration_that_could_be_misread_is_refused(saga_command, text):
    done = saga_command("prune", f"--older-than={text}", "--database", "sqlite:///saga.db")
    assert done.exit_code == 2
    assert "--older-than takes a number and a unit" in done.stderr
