"""Every Markdown page in the repository: its examples run, and its links lead somewhere.

A page's `python` blocks run in order, as one script, in a new process and an empty folder. Words after a fence's
language, which readers do not see, change that:

    ```python postgres       The page needs PostgreSQL. DATABASE_URL names an empty database.
    ```python needs=MODULE   The page needs an extra. Without MODULE it is skipped, or fails in CI.
    ```python file=NAME      Save the block in the folder and do not run it. For any language.
    ```python fragment       Only check its syntax. For what cannot run here, such as a call to a hosted model.
    ```sh run                Run it with `sh -e`. This environment's `python` and `saga` are on the PATH.
    ```text output           What the last block that ran must print. `...` stands for any text.

Other blocks are not run.
"""

import doctest
import glob
import importlib.util
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

from saga import Coordinator, effect
from saga._rules import transitions
from tests.missing import skip_or_fail

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    page
    for page in glob.glob("**/*.md", root_dir=ROOT, recursive=True)
    if {"node_modules", "site-packages"}.isdisjoint(Path(page).parts)
)
FENCE = re.compile(r"^ *(?P<ticks>`{3,})(?P<info>[^`\n]*)\n(?P<code>.*?)^ *(?P=ticks) *$", re.MULTILINE | re.DOTALL)
MARKS = {"postgres", "needs", "file", "fragment", "run", "output"}
NEXT_BLOCK = "\x1e"


@dataclass
class Block:
    line: int
    language: str
    marks: dict[str, str]
    code: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(text):
    blocks = []
    for match in FENCE.finditer(text):
        language, *words = match["info"].split() or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        line = text.count("\n", 0, match.start()) + 1
        assert marks.keys() <= MARKS, f"line {line}: the marks are {sorted(MARKS)}, not {words}"
        blocks.append(Block(line, language, marks, textwrap.dedent(match["code"])))
    return blocks


def as_script(blocks):
    """The script, whose line numbers are the page's, and what each of its parts must print."""
    script, expected, parts = "", [], 0
    for block in blocks:
        if "output" in block.marks:
            expected.append((parts, block))
            continue
        if "file" in block.marks:
            code = f"__import__('pathlib').Path({block.marks['file']!r}).write_text({block.code!r}, 'utf-8')\n"
        elif "run" in block.marks:
            code = f"__import__('subprocess').run(['sh', '-ec', {block.code!r}], check=True)\n"
        elif block.language == "python" and "fragment" not in block.marks:
            code = block.code
        else:
            continue
        script += "\n" * (block.line - 1 - script.count("\n")) + f"print(end={NEXT_BLOCK!r})\n{code}"
        parts += 1
    return script, expected


def run_examples(blocks, folder, **variables):
    for block in blocks:
        if block.language == "python":
            compile("\n" * block.line + block.code, "the page", "exec", dont_inherit=True)
    script, expected = as_script(blocks)
    (folder / "the_page.py").write_text(script, encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-u", "the_page.py"],
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONUTF8": "1", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, f"an example failed; line numbers are the page's\n{done.stderr}"
    printed = done.stdout.split(NEXT_BLOCK)
    for part, block in expected:
        same = doctest.OutputChecker().check_output(
            block.code, printed[part], doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        )
        assert same, f"line {block.line} shows\n{block.code}but the example printed\n{printed[part]}"


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, request):
    blocks = blocks_of(read(page))
    for module in (block.marks["needs"] for block in blocks if "needs" in block.marks):
        if importlib.util.find_spec(module) is None:
            skip_or_fail(f"{page} needs {module}, which is not installed")
    needs_postgres = any("postgres" in block.marks for block in blocks)
    run_examples(blocks, tmp_path, DATABASE_URL=request.getfixturevalue("postgres_url") if needs_postgres else "")


def anchors(path):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        name, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), f"{page} links to {link}"
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), f"{page} links to {link}"


def test_the_state_diagrams_are_the_transition_tables():
    diagrams = [block.code for block in blocks_of(read("docs/architecture.md")) if block.language == "mermaid"]
    saga, leg = (re.findall(r"^ +(\w+) --> (\w+)(?:: (.*))?", it, re.MULTILINE) for it in diagrams)
    allowed = {(state, to) for state, following in transitions.SAGA.items() for to in following}
    assert {(state, to) for state, to, _ in saga} == allowed
    changes = {(state, fact, to) for state, row in transitions.CALL.items() for fact, to in row.items() if to != state}
    assert {(state, fact, to) for state, to, facts in leg for fact in facts.split(", ")} == changes


def test_a_call_takes_the_path_on_the_architecture_page(tmp_path):
    section = read("docs/architecture.md").split("## The path of a call")[1].split("\n## ")[0]
    steps = "".join(re.findall(r"^(?:\d+\.|   ) .*", section, re.MULTILINE))
    told = re.findall(r"\[`(?:\w+\.)?(\w+)`\]\(\.\./(\S+?\.py)\)", steps)
    taken = []

    @effect(idempotent=True)
    def charge(cents: int) -> None: ...

    charge.compensate(idempotent=True)(lambda call, result: None)
    with Coordinator(f"sqlite:///{tmp_path / 'saga.db'}", [charge], background=False) as coordinator:
        coordinator.recover()  # so that the tables exist
        sys.setprofile(lambda frame, event, _: event == "call" and taken.append(frame.f_code))
        try:
            with coordinator.saga("order-1"):
                charge(900)
        finally:
            sys.setprofile(None)
    rest = ((code.co_name, Path(code.co_filename).resolve()) for code in taken)
    assert len(told) > 20
    for function, file in told:
        assert (function, (ROOT / file).resolve()) in rest, f"{function} in {file} is not called at this point"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Prose.\n\n```python\nx = 1\n```\n\n```python\nx / 0\n```\n", 'the_page.py", line 8'),
        ("```python\nprint(1)\n```\n```python\nprint(2)\n```\n```text output\n1\n```\n", "printed\n\\s*2"),
        ("```sh run\nfalse\ntrue\n```\n", "non-zero exit status"),
        ("```python fragment\ndef\n```\n", "invalid syntax"),
        ("```python postgers\n```\n", "the marks are"),
    ],
    ids=["an error", "other output", "a failed command", "bad syntax", "an unknown mark"],
)
def test_a_wrong_example_is_caught(text, complaint, tmp_path):
    with pytest.raises((AssertionError, SyntaxError), match=complaint):
        run_examples(blocks_of(text), tmp_path)
