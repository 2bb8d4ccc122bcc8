"""The contract file: as people save it, with their mistakes, and as `saga mcp init` drafts it."""

import json
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from saga._cli import app
from tests.mcp.harness import CHARGE, PROBE, UNDO

PACKAGE = Path(__file__).parents[2] / "saga" / "mcp"
TOOL = "[servers.shop.tools.charge]\n"


def saga_mcp(*arguments):
    return CliRunner().invoke(app, ["mcp", *map(str, arguments)], catch_exceptions=False)


def test_the_published_schema_is_current_and_takes_what_ships():
    import jsonschema

    from saga.mcp._format import json_schema

    published = json.loads((PACKAGE / "schema.json").read_text())
    assert published == json.loads(json_schema()), "run: python -m saga.mcp._format > saga/mcp/schema.json"
    fits = jsonschema.Draft202012Validator(published).is_valid
    shipped = [tomllib.loads(path.read_text()) for path in (PACKAGE / "contracts").glob("*.toml")]
    assert [fits({"servers": {"it": {"command": "x", **contracts}}}) for contracts in shipped] == [True] * 3
    assert not fits({"servers": {"it": {"command": "x", "tools": {"a": {"undoo": {}}}}}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(shop, encoding):
    from saga.mcp._config import read

    path = shop.file(f'{CHARGE}{UNDO}{PROBE}arguments.note = """Café\nand more"""')
    clean = read(path)
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert read(path) == clean


MISTAKES = [
    (TOOL + "undoo = {}", "servers.shop.tools.charge.undoo: there is no such key. Did you mean undo?"),
    (TOOL + "read-only = true", "Did you mean read_only?"),
    (TOOL + 'key = "id"', 'arguments = { NAME = "{{ key }}" }, or business_key'),
    (TOOL + "plans = true", "charge.plans: this key belongs at the top"),
    (TOOL + 'verify = "yes"', "charge.verify: write true or false"),
    (TOOL + 'idempotent = "1d"', "charge.idempotent: write true or false, with no quotes, or a number of seconds"),
    (TOOL + "wait = -1", "charge.wait: it must be greater than or equal to 0"),
    (TOOL + 'writes = ""', "charge.writes: it is empty"),
    (TOOL + 'undo = "refund"', "charge.undo: write a table"),
    (TOOL + 'probe = { tool = "find" }', "charge.probe: found is missing"),
    (TOOL + 'probe = { tool = "find", found = "reply.id" }', "charge.probe.found: a condition is one expression"),
    (TOOL + 'writes = "till:{cents}"', "An expression has two braces: {{ args.cents }}"),
    (
        TOOL + 'writes = "{{ cents }}"',
        "charge.writes: an expression here can use args, server, result, but not 'cents'",
    ),
    (TOOL + 'writes = "{{ args. }}"', "charge.writes: '{{ args. }}' is not a JMESPath expression"),
    (TOOL + 'writes = "{{ lower(args.note) }}"', "there is no function lower()"),
    (TOOL + 'no_effect = ["ok", "("]', "charge.no_effect[1]: it is not a regular expression"),
    (TOOL + 'no_effect = "("', "charge.no_effect: it is not a regular expression"),
    (TOOL + "undo.steps = [{ tool = 'a' }, { tool = 'b' }]", "charge.undo: steps start again from the first"),
    (TOOL + "verify = True", "(at line 6, column 10)"),
    (TOOL + "writes = “till”", "U+201C. Use plain quotes"),
    ('cwd = "C:\\Users\\me"', "in 'single quotes'"),
    ('cwd = "C:\\temp\\new"', "servers.shop.cwd: it has a control character"),
    ('cwd = "nowhere"', "servers.shop.cwd: there is no folder"),
    ('url = "http://127.0.0.1:1"', "servers.shop: give either command"),
    ('contracts = "memroy"', "Did you mean memory?"),
    ('contracts = "none.toml"', "none.toml: No such file"),
    ('env.KEY = "${NOT_SET_ANYWHERE}"', "servers.shop.env.KEY: the environment variable NOT_SET_ANYWHERE is not set"),
    ('env.KEY = ["hunter2"]', "servers.shop.env.KEY: write text in quotes"),
    ("[servers.b]\ncommand = 'no-such-program'", "servers.b: the server b cannot be reached: [Errno 2]"),
    ("[servers.b]\ncommand = 'no-such-program --flag'", "Give each of its arguments apart, in args"),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_its_place_and_its_fix(shop, text, words):
    done = saga_mcp(shop.file(text), *["--check"] * ("servers.b]" in text))
    assert (done.exit_code, done.stdout) == (2, "") and words in done.stderr and "hunter2" not in done.stderr


def test_contracts_are_checked_against_the_server_before_any_call(shop):
    text = """
    tools.chrage = {}
    tools.tip = { verify = true, writes = "{{ args.cent }}", arguments.kee = "{{ key }}" }
    tools.charge.undo = { tool = "refnud" }
    tools.capture.undo = { tool = "refund", arguments.note = "{{ before.note }}" }
    tools.find = { read_only = true, writes = "till" }
    """
    done = saga_mcp(shop.file(text), "--check")
    for words in [
        "tools.chrage: the server has no such tool. Did you mean charge?",
        "tools.tip.verify: it needs a probe",
        "tools.tip.writes: tip has no argument cent. Did you mean cents?",
        "tools.tip.arguments.kee: tip has no argument kee",
        "tools.charge.undo.tool: the server has no tool refnud. Did you mean refund?",
        "tools.capture.undo.arguments: refund needs the argument id",
        "tools.capture.undo: it uses before, which only a snapshot gives",
        "tools.find: read_only cannot go with",
    ]:
        assert words in done.stderr
    assert done.exit_code == 2 and not (shop.folder / "saga.db").exists()


def test_files_in_one_folder_have_a_journal_each(shop):
    from saga.mcp._config import read
    from saga.mcp._journal import url
    from saga.stores.urls import parse

    (folder := shop.folder / "why? 100%25").mkdir()
    path = shop.file().rename(folder / "my work.toml")
    assert parse(url(read(path), path)).database == str(folder / "my work.db")


def test_the_file_changes_borrowed_contracts_key_by_key(shop):
    (shop.folder / "shop.toml").write_text((CHARGE + UNDO).replace("servers.shop.", ""))
    done = saga_mcp(shop.file('contracts = "shop.toml"\ntools.charge.idempotent = true'), "--check")
    assert "charge: at once, idempotent, undo\n" in done.stdout


def test_a_draft_loads_and_is_seeded_by_hints_and_offers(shop, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2")
    path = shop.folder / "draft.toml"
    assert saga_mcp("init", "-o", path, "--name", "my shop", "--env", "SHOP_KEY", *shop.command()).exit_code == 0
    draft = path.read_text()
    assert list(tomllib.loads(draft)["servers"]) == ["my shop"] and "\x1b" not in draft
    assert "database" not in tomllib.loads(draft)
    assert "${SHOP_KEY}" in draft and "hunter2" not in draft and 'arguments.idempotency_key = "{{ key }}"' in draft
    lines = saga_mcp(path, "--check").stdout.splitlines()
    assert {"find: read-only", "tip: at once, undo", "odd.name: waits for the commit, open_world"} <= set(lines)
    again = saga_mcp("init", "-o", path, *shop.command())
    assert again.exit_code == 2 and path.read_text() == draft


def test_a_draft_for_a_known_server_names_the_contracts_that_ship(node_server):
    draft = saga_mcp("init", "node", node_server("memory")).stdout
    assert tomllib.loads(draft)["servers"]["main"]["contracts"] == "memory"


@pytest.mark.parametrize(
    ("address", "token", "words"),
    [("0.0.0.0:0", "", "clients need a token"), ("0", "short", "at least 16"), ("eighty", "", "--http takes a port")],
)
def test_http_is_refused_before_anything_listens(shop, monkeypatch, address, token, words):
    from saga.mcp import _serving

    monkeypatch.setattr(_serving, "listen", lambda *address: pytest.fail("it listened"))
    monkeypatch.setenv("SAGA_MCP_TOKEN", token)
    done = saga_mcp(shop.file(), "--http", address)
    assert done.exit_code == 2 and words in done.stderr and "short" not in done.stderr
