"""Which server a call goes to, servers that are missing, and the journal beside a server's own files."""

import sqlite3
import time
from contextlib import closing

import pytest

from saga import Coordinator
from tests.mcp.harness import CHARGE, UNDO, Plan, Shop, in_loop, launch, state, text, through, until

CONTRACT = CHARGE + UNDO.replace("{ tool", "{ wait = 0.1, retry.max_backoff = 0.01, tool")


def second(shop):
    (shop.folder / "other").mkdir()
    return Shop(shop.folder / "other")


def loaded(file, url, use):
    from saga.mcp import load

    with load(file) as tools, Coordinator(url, tools.values(), background=False) as coordinator:
        return use(tools, coordinator)


def charge(tools, coordinator):
    with coordinator.saga("trip") as s:
        s.call(tools["charge"], cents=900)
        s.suspend(60)


def abort(tools, coordinator):
    time.sleep(0.02)
    coordinator.abort("trip")
    coordinator.recover()
    return coordinator.receipt("trip")


@pytest.mark.parametrize("other_by", ["its file", "its folder", "a variable", "its name"])
def test_a_call_from_python_is_undone_only_on_its_own_server(shop, monkeypatch, other_by):
    other, url = second(shop), f"sqlite:///{shop.folder}/both.db"
    monkeypatch.setenv("SHOP", str(shop.folder))
    monkeypatch.setenv("SHOP_TOKEN", "the first token")

    def file_of(it):
        folder = {"its folder": ".", "a variable": "${SHOP}"}.get(other_by, it.folder)
        name = "west" if other_by == "its name" and it is other else "shop"
        server = launch(name, *it.command()[:3], folder, "2026") + 'env.TOKEN = "${SHOP_TOKEN}"\n'
        path = (shop if other_by in ("a variable", "its name") else it).folder / "saga.toml"
        path.write_text(server + CONTRACT.replace("shop", name))
        monkeypatch.setenv("SHOP", str(it.folder))
        return path

    loaded(file_of(shop), url, charge)
    receipt = loaded(file_of(other), url, abort)
    assert receipt.state == "aborting" and ("${SHOP}" if other_by == "a variable" else "shop") in str(
        receipt.operations
    )
    monkeypatch.setenv("SHOP_TOKEN", "a new token")
    assert loaded(file_of(shop), url, abort).state == "aborted"
    assert (len(shop.did("refund")), len(other.did("refund"))) == (1, 0)


def test_a_folder_that_was_moved_has_the_same_server(shop):
    old, url = second(shop), f"sqlite:///{shop.folder}/both.db"
    (old.folder / "saga.toml").write_text(launch("shop", *old.command()[:3], ".", "2026") + CONTRACT)
    loaded(old.folder / "saga.toml", url, charge)
    new = Shop(old.folder.rename(shop.folder / "moved"))
    assert loaded(new.folder / "saga.toml", url, abort).state == "aborted" and new.did("refund")


def test_a_saga_of_the_first_release_names_its_server_in_its_context(shop):
    import hashlib

    from saga.mcp import _config
    from saga.mcp._destinations import Destination

    file = shop.file()
    destination = Destination("shop", _config.read(file).servers["shop"], file)
    assert not destination.differs(None, {"mcp_servers": [hashlib.sha256(bytes(file)).hexdigest()[:8], "0" * 8]})
    assert destination.differs(None, {"mcp_servers": ["0" * 8]})


def two_servers(shop, other):
    contract = CONTRACT.replace("shop", "other")
    return shop.file(launch("other", *other.command()) + 'prefix = "b_"\n' + contract, top="plans = true")


@in_loop
async def test_a_missing_server_stops_no_other_and_is_taken_up_when_it_comes(shop, caplog):
    from mcp.shared.exceptions import MCPError

    file = two_servers(shop, other := second(shop))
    async with through(file) as client:
        plan = await Plan.begin(client)
        await plan("b_charge", cents=900)
    other.set("down")
    async with through(file) as plan.client:
        assert "servers.other: the server other cannot be reached" in caplog.text
        assert state(await plan.client.call_tool("tip", {"cents": 1})) == "confirmed"
        with pytest.raises(MCPError, match="the server other, which is not available"):
            await plan.client.call_tool("b_tip", {"cents": 1})
        assert state(await plan("saga_abort")) == "aborting"
        (other.folder / "down").unlink()
        await until(lambda: other.did("refund"))
        assert "b_tip" in [tool.name for tool in (await plan.client.list_tools()).tools]
        assert state(await plan.client.call_tool("b_tip", {"cents": 1})) == "confirmed"


@in_loop
async def test_a_server_that_hangs_holds_up_the_start_only_for_a_while(shop, monkeypatch):
    monkeypatch.setattr("saga.mcp._gateway._PATIENCE", 0.05)
    async with through(shop.file(launch("mute", "sh", "-c", "cat > /dev/null") + "timeout = 3600")) as client:
        assert text(await client.call_tool("tip", {"cents": 1})) == '{"id": "tip-1"}'


def test_load_leaves_out_a_missing_server_and_names_it(shop):
    from saga.mcp import load

    file = two_servers(shop, other := second(shop))
    other.set("down")
    with load(file) as tools:
        assert "charge" in tools
        with pytest.raises(KeyError, match="the server other, which is not available"):
            tools["b_charge"]
    shop.set("down")
    with pytest.raises(ValueError, match=r"servers\.shop: (.|\n)*servers\.other: "):
        load(file)


@in_loop
async def test_the_default_journal_is_never_somebody_elses_database(shop):
    file, theirs = shop.file().rename(shop.folder / "shop.toml"), shop.folder / "shop.db"
    with closing(sqlite3.connect(theirs)) as connection:
        connection.execute("CREATE TABLE customers (name text)")
    before = theirs.read_bytes()
    async with through(file) as client:
        first = (await client.call_tool("tip", {"cents": 1})).meta["staged-saga/saga"]["id"]
    assert theirs.read_bytes() == before
    theirs.unlink()
    async with through(file):
        assert not theirs.exists()
    with Coordinator(f"sqlite:///{shop.folder}/shop.saga.db", background=False) as coordinator:
        assert coordinator.receipt(first).state == "committed"


@in_loop
async def test_a_file_that_cannot_be_read_may_be_a_damaged_journal(shop):
    shop.set("saga.db", "These are notes, and they are long enough to fill a header. " * 9)
    with pytest.raises(ValueError, match=r"saga\.db would be its journal.*left alone.*database ="):
        async with through(shop.file()):
            pass
