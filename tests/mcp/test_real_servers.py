"""The contracts that ship, against the servers that they are for. What is judged is their files."""

import asyncio
import json
import os
import random
import subprocess
import sys

import pytest

from tests.mcp.harness import Plan, in_loop, launch, state, text, through


def entity(name, *observations):
    return {"name": name, "entityType": "thing", "observations": list(observations)}


def relation(start, end):
    return {"from": start, "to": end, "relationType": "knows"}


@pytest.fixture
def memory(tmp_path, node_server):
    env = f"env.MEMORY_FILE_PATH = {json.dumps(str(tmp_path / 'graph'))}\n"
    server = launch("memory", "node", node_server("memory"))
    (tmp_path / "saga.toml").write_text(f'plans = true\n{server}{env}contracts = "memory"\n')
    return tmp_path / "saga.toml"


@pytest.fixture
def lose(monkeypatch):
    """The next successful reply of each tool that is put in this set is lost."""
    from saga.mcp import _tools

    real, unlucky = _tools.call, set()

    async def call(upstream, tool, *rest):
        reply = await real(upstream, tool, *rest)
        if tool in unlucky:
            unlucky.remove(tool)
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(_tools, "call", call)
    return unlucky


def graph(config):
    path = config.parent / "graph"
    return sorted(path.read_text().splitlines()) if path.exists() else []


async def create_ten(client):
    calls = (client.call_tool("create_entities", {"entities": [entity(f"e{n}")]}) for n in range(10))
    assert not any(result.is_error for result in await asyncio.gather(*calls))


@in_loop
async def test_memory_alone_loses_parallel_creates(memory, node_server):
    from mcp import Client, StdioServerParameters, stdio_client

    env = {"MEMORY_FILE_PATH": str(memory.parent / "graph")}
    server = StdioServerParameters(command="node", args=[str(node_server("memory"))], env=env)
    async with Client(stdio_client(server, errlog=subprocess.DEVNULL)) as client:
        await create_ten(client)
    assert 0 < len(graph(memory)) < 10


@in_loop
async def test_memory_keeps_ten_parallel_creates_through_the_gateway(memory, url):
    memory.write_text(f"database = {json.dumps(url)}\n{memory.read_text()}")
    async with through(memory) as client:
        await create_ten(client)
        assert len(graph(memory)) == 10
        shown = await client.read_resource("memory://knowledge-graph")
        assert len(json.loads(shown.contents[0].text)["entities"]) == 10


def every_write(rng):
    """In any order, on things that are there and things that are not."""
    names, facts = ["a", rng.choice(["b", "c", "it's `{{ key }}`"])], [rng.choice("wxy"), "v"]
    writes = [
        ("create_entities", {"entities": [entity(name, *facts) for name in names]}),
        ("create_relations", {"relations": [relation("a", "b"), relation(*reversed(names))]}),
        ("add_observations", {"observations": [{"entityName": "a", "contents": facts}]}),
        ("delete_entities", {"entityNames": names[rng.randrange(2) :]}),
        ("delete_observations", {"deletions": [{"entityName": name, "observations": facts} for name in names]}),
        ("delete_relations", {"relations": [relation(*names), relation("b", "a")]}),
    ]
    return rng.sample(writes, len(writes))


@in_loop
async def test_an_abort_restores_the_graph_even_if_replies_are_lost(memory, lose):
    done = set()
    async with through(memory, "2025") as client:
        await client.call_tool("create_entities", {"entities": [entity("a", "w", "x", "y"), entity("b", "z", "w")]})
        await client.call_tool("create_relations", {"relations": [relation("a", "b"), relation("b", "c")]})
        before = graph(memory)
        for seed in range(4):
            plan, writes = await Plan.begin(client), every_write(random.Random(seed))
            lose.update(name for name, _ in writes if seed % 2)
            for name, arguments in writes:
                result = await plan(name, **arguments)
                assert state(result) == "confirmed" or "not found" in text(result), text(result)
                assert "saga" not in (result.structured_content or {})
                done |= set() if result.is_error else {(name, seed % 2)}
            assert graph(memory) != before
            lose.update(name for name, _ in writes if seed % 2)
            assert not (await plan("saga_abort")).is_error
            assert graph(memory) == before, f"seed {seed}"
            lose.clear()
    assert len(done) == 12


@in_loop
async def test_a_read_outside_a_plan_is_told_that_it_may_not_be_final(memory):
    async with through(memory) as client:
        plan = await Plan.begin(client)
        await plan("create_entities", entities=[entity("a")])
        assert "not final" in text(await client.call_tool("read_graph"))
        assert not (await plan("saga_commit")).is_error
        read = await client.call_tool("read_graph")
        assert "not final" not in text(read)
        assert read.structured_content["entities"] == [entity("a")]


@in_loop
async def test_filesystem(tmp_path, node_server, lose):
    root, config = tmp_path / "root", tmp_path / "saga.toml"
    root.mkdir()
    config.write_text(
        f'plans = true\n{launch("files", "node", node_server("filesystem"), root)}contracts = "filesystem"\n'
    )
    original = {"notes": "\ufeffone\r\ntwo {{ key }}\r\n".encode(), "latin": b"caf\xe9 one"}
    for name, content in original.items():
        (root / name).write_bytes(content)

    def files():
        return {path.name: path.read_bytes() for path in root.iterdir() if path.is_file()}

    async def rework(plan):
        edits = [{"oldText": "one", "newText": "1"}]
        assert state(await plan("edit_file", path=f"{root}/notes", edits=edits)) == "confirmed"
        assert state(await plan("move_file", source=f"{root}/notes", destination=f"{root}/moved")) == "confirmed"
        assert state(await plan("create_directory", path=f"{root}/folder")) == "staged"
        assert state(await plan("write_file", path=f"{root}/folder/new", content="")) == "staged"
        assert set(os.listdir(root)) == {"moved", "latin"}

    async with through(config) as client:
        plan = await Plan.begin(client)
        await rework(plan)
        lose.update(["move_file", "write_file"])
        assert not (await plan("saga_abort")).is_error
        assert files() == original and not (root / "folder").exists()

        for name, arguments, words in [
            ("edit_file", {"path": f"{root}/latin", "edits": [{"oldText": "one", "newText": "1"}]}, "not be undone"),
            ("edit_file", {"path": f"{root}/notes", "edits": [{"oldText": "six", "newText": "6"}]}, "exact match"),
            ("move_file", {"source": f"{root}/notes", "destination": f"{root}/latin"}, "already exists"),
            ("move_file", {"source": f"{root}/none", "destination": f"{root}/other"}, "ENOENT"),
            ("write_file", {"path": f"{tmp_path}/outside", "content": "x"}, "Access denied"),
            ("write_file", {"path": f"{root}/no/folder", "content": "x"}, "Not done"),
        ]:
            result = await client.call_tool(name, arguments)
            assert (state(result), result.is_error) == ("failed", True) and words in text(result), text(result)
        assert files() == original

        plan = await Plan.begin(client)
        lose.update(["edit_file", "move_file", "create_directory", "write_file"])
        await rework(plan)
        assert not (await plan("saga_commit")).is_error and not lose
        assert b"1" in files()["moved"] and (root / "folder/new").read_text() == ""


ALARMING = ["failed", "queued", "Error: not found", "pending", '{"ok": false, "error": "declined"}']


async def succeed(client, calls):
    """Alone, and in a plan that is aborted, so that the undos are heard too."""
    plan = await Plan.begin(client)
    for name, arguments in calls:
        result = await plan(name, **arguments)
        assert state(result) in ("confirmed", "staged"), text(result)
    assert state(await plan("saga_abort")) == "aborted"
    for name, arguments in calls:
        result = await client.call_tool(name, arguments)
        assert state(result) == "confirmed" and not result.is_error, text(result)


@pytest.mark.parametrize("contracts", ['contracts = "memory"', ""], ids=["shipped", "none"])
@in_loop
async def test_memorys_successes_confirm_whatever_words_they_echo(memory, contracts):
    memory.write_text(memory.read_text().replace('contracts = "memory"', contracts))
    async with through(memory) as client:
        for word in ALARMING:
            link = {"from": word, "to": word, "relationType": word}
            calls = [
                ("create_entities", {"entities": [entity(word, word) | {"entityType": word}]}),
                ("create_relations", {"relations": [link]}),
                ("add_observations", {"observations": [{"entityName": word, "contents": [f"{word}!"]}]}),
                ("delete_observations", {"deletions": [{"entityName": word, "observations": [word]}]}),
                ("delete_relations", {"relations": [link]}),
                ("delete_entities", {"entityNames": [word]}),
            ]
            await succeed(client, calls)


@pytest.mark.parametrize("contracts", ['contracts = "filesystem"', ""], ids=["shipped", "none"])
@in_loop
async def test_filesystems_successes_confirm_whatever_words_they_echo(tmp_path, node_server, contracts):
    root, config = tmp_path / "root", tmp_path / "saga.toml"
    root.mkdir()
    server = launch("files", "node", node_server("filesystem"), root)
    config.write_text(f'plans = true\n{server}cwd = "root"\n{contracts}\n')
    async with through(config) as client:
        for word in ALARMING:
            path = word if contracts else f"{root}/{word}"  # its replies end with the path as it was given
            await succeed(client, [("write_file", {"path": path, "content": word})])
            edit = {"path": path, "edits": [{"oldText": word, "newText": f"{word}!"}]}
            await succeed(client, [("edit_file", edit), ("move_file", {"source": path, "destination": f"{path} 2"})])
            await succeed(client, [("create_directory", {"path": path})])
            assert (root / f"{word} 2").read_text() == f"{word}!" and (root / word).is_dir()


@pytest.mark.parametrize("contracts", ['contracts = "git"', ""], ids=["shipped", "none"])
@in_loop
async def test_gits_successes_confirm_whatever_words_they_echo(tmp_path, contracts):
    repo, config = tmp_path / "repo", tmp_path / "saga.toml"
    subprocess.run(["git", "init", "-q", "-b", "main", repo], check=True)
    server = launch("git", sys.executable, "-m", "mcp_server_git", "--repository", repo)
    config.write_text(f"plans = true\n{server}env.HOME = {json.dumps(str(tmp_path))}\n{contracts}\n")
    at = {"repo_path": str(repo)}
    async with through(config) as client:
        for word in ("failed", "queued", "error"):
            (repo / word).write_text(word)
            await succeed(client, [("git_add", at | {"files": [word]}), ("git_commit", at | {"message": word})])
            await succeed(client, [("git_reset", at), ("git_create_branch", at | {"branch_name": f"x/{word}"})])
            await succeed(client, [("git_checkout", at | {"branch_name": f"x/{word}"})])


@in_loop
async def test_git(tmp_path, lose):
    repo, config = tmp_path / "repo", tmp_path / "saga.toml"
    repo.mkdir()

    def git(*arguments):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.run(["git", *arguments], cwd=repo, env=env, capture_output=True, text=True, check=True).stdout

    git("init", "-b", "main")
    (repo / ".gitignore").write_text("ignored\n")
    (repo / "ignored").write_text("x")
    server = launch("git", sys.executable, "-m", "mcp_server_git", "--repository", repo)
    config.write_text(f'plans = true\n{server}env.HOME = {json.dumps(str(tmp_path))}\ncontracts = "git"\n')
    at = {"repo_path": str(repo)}
    async with through(config) as client:
        plan = await Plan.begin(client)
        assert state(await plan("git_add", files=[".gitignore"], **at)) == "staged"
        await plan("git_commit", message="First", **at)
        await plan("git_create_branch", branch_name="side", **at)
        assert git("ls-files") == ""
        lose.update(["git_add", "git_commit", "git_create_branch", "git_checkout"])
        committed = await plan("saga_commit")
        assert not committed.is_error, text(committed)
        assert git("log", "--format=%s", "side") == "First\n"

        plan = await Plan.begin(client)
        assert state(await plan("git_checkout", branch_name="side", **at)) == "confirmed"
        await plan("git_create_branch", branch_name="never", **at)
        assert git("branch") == "  main\n* side\n"
        assert not (await plan("saga_abort")).is_error

        for name, arguments in [
            ("git_commit", {"message": "Empty"}),
            ("git_create_branch", {"branch_name": "side"}),
            ("git_create_branch", {"branch_name": "new", "base_branch": "none"}),
            ("git_checkout", {"branch_name": "none"}),
            ("git_add", {"files": ["none"]}),
            ("git_add", {"files": ["ignored"]}),
            ("git_reset", {"repo_path": str(tmp_path)}),
        ]:
            result = await client.call_tool(name, at | arguments)
            assert state(result) == "failed", text(result)
        assert git("branch") == "* main\n  side\n"
