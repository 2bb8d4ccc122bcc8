"""The file that `as_effects` is given: where it may come from, and its mistakes."""

import os
import subprocess
import sys

import pytest

from saga import as_effects
from tests.toolsets.shop import Shop, aborted

GOOD = """\
# The shop

[tools.refund]
no_effect = [
  'Too late',
]
undo = { tool = "void", arguments.refund_id = "{{ result.id }}" }
"""
SERVER = '[servers.shop]\ncommand = "no-such-program"\nenv.KEY = "${NOT_SET}"\n'


@pytest.mark.parametrize(
    "data",
    [
        GOOD.encode(),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        GOOD.encode("utf-8-sig"),
        ("plans = true\n" + SERVER + GOOD.replace("[tools", "[servers.shop.tools")).encode(),
    ],
    ids=["plain", "utf-16", "bom", "a gateway's"],
)
def test_a_file_gives_its_undo(start, tmp_path, data):
    shop, path = Shop(), tmp_path / "shop.toml"
    path.write_bytes(data)
    aborted(start(as_effects(shop.tools(), contracts=path)), "refund", order_id="7")
    assert shop.ledger == [("refund", "7", 100), ("void", 41)]


MISTAKES = [
    ("[tools.refnud]", "line 8: tools.refnud: the toolset has no such tool. Did you mean refund?"),
    ("[set_address]\napproval = true", "line 8: set_address: there is no such key. A tool's table is [tools.set_ad"),
    ("[tool.void]", "line 8: tool: there is no such key. Did you mean tools?"),
    ("\naproval = true", "line 9: tools.refund.aproval: there is no such key. Did you mean approval?"),
    ("refuses = 'Error'", "line 8: tools.refund.refuses: there is no such key. Write no_effect ="),
    ("try_again = [\n'(',\n]", "line 8: tools.refund.try_again[0]: it is not a regular expression"),
    ("title = 'Refund {order_id}'", "An expression has two braces: {{ args.order_id }}"),
    ("writes = '{{ args.order }}'", "line 8: tools.refund.writes: refund has no argument order. Did you mean order_id"),
    ("probe.found = '{{ reply }}'\nprobe.tool = 'find'", "line 9: tools.refund.probe.tool: the toolset has no tool"),
    ("snapshot.tool = 'get_order'", "line 8: tools.refund.snapshot.arguments: get_order needs the argument order_id"),
    ("snapshot = { tool = 'refund', arguments.order_id = '7' }", "that would call refund again"),
    ("meta.key = '{{ key }}'", "line 8: tools.refund.meta: only the gateway sends a _meta"),
    ("read_only = true", "line 3: tools.refund: read_only cannot go with an undo"),
    ("approval = True", "(at line 8, column 12)"),
    (SERVER, "line 8: servers: as_effects reads the tables of one toolset"),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_the_file_the_line_and_the_cure(tmp_path, text, words):
    (path := tmp_path / "shop.toml").write_text(GOOD + text)
    with pytest.raises(ValueError) as raised:
        as_effects(Shop().tools(), contracts=str(path))
    assert str(raised.value).startswith(str(path)) and words in str(raised.value)


@pytest.mark.parametrize(
    ("contracts", "words"),
    [
        ("nowhere.toml", "nowhere.toml: No such file"),
        (os.devnull, "it is empty. Add a [tools.NAME] table"),
        (GOOD, "pass tomllib.loads(text)"),
        (["shop.toml"], "the path of a TOML file"),
        ({"tools": {"void": {"wait": "1"}}}, "contracts: tools.void.wait: write a number"),
        ({"servers": {"a": {}, "b": {}}}, "use saga.mcp.load"),
        ({"servers": {"a": {"contracts": "git"}}}, "as_effects does not follow this"),
    ],
)
def test_what_is_not_a_toolsets_contracts_is_refused(contracts, words):
    with pytest.raises((TypeError, ValueError)) as raised:
        as_effects(Shop().tools(), contracts=contracts)
    assert words in str(raised.value)


def test_a_table_for_an_effect_that_is_declared_already_is_refused():
    with pytest.raises(ValueError, match=r"give as_effects its function, void\.fn"):
        as_effects(as_effects(Shop().tools()), contracts={"tools": {"void": {"approval": True}}})


def test_a_file_needs_no_extra(tmp_path):
    (tmp_path / "shop.toml").write_text(GOOD)
    script = """
import sys
sys.modules.update(dict.fromkeys(["mcp", "jsonschema", "tomlkit", "anyio"]))
from saga import Coordinator, as_effects
def refund(): return {"id": 4}
def void(refund_id): print("void", refund_id)
with Coordinator(effects=as_effects([refund, void], contracts="shop.toml")) as coordinator, coordinator.saga() as s:
    s.invoke("refund", {})
    raise SystemExit
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "void 4\n"), done.stderr
