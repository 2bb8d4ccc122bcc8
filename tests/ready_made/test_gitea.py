"""The HTTP effect against a real Gitea, which ignores keys. Each saga is judged by the issues that Gitea lists."""

import importlib
import re
from contextlib import nullcontext
from pathlib import Path
from uuid import uuid4

import pytest

from saga import Absent, Call, Rejected
from tests.missing import skip_or_fail

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module("gitea_issues")


@pytest.fixture(scope="module")
def server():
    from examples.gitea_harness import HOW_TO_GET_ONE, find_gitea, gitea

    if not find_gitea():
        skip_or_fail(f"Gitea is not installed: {HOW_TO_GET_ONE}")
    with gitea() as it:
        yield it


@pytest.fixture
def repo(server):
    server.create_repository(name := uuid4().hex)
    return name


@pytest.fixture
def through(server, enter):
    """A client behind a proxy, and that proxy."""
    from examples.gitea_harness import LossyProxy

    def connect(lose):
        proxy = enter(LossyProxy(server.url, lose))
        return enter(server.client(proxy.url)), proxy

    return connect


def first_of(**faults):
    return lambda method, path: faults.pop(method, None)


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_an_issue_lands_once_and_is_deleted_on_abort(example, server, repo, through, make, lost):
    client, proxy = through(first_of(POST=lost, GET=lost, DELETE=lost))
    with pytest.raises(ZeroDivisionError), make([example.open_issue], deps=lambda: client).saga() as s:
        assert example.open_issue("agent", repo, "Printer is down").value["number"] == 1
        assert server.titles(repo) == ["Printer is down"]
        raise ZeroDivisionError
    assert (s.receipt.state, server.titles(repo)) == ("aborted", [])
    assert [proxy.seen[method, lost] for method in ("POST", "GET", "DELETE")] == [1, 1, 1]


def test_what_gitea_refuses_is_not_done(example, server, repo, through, make):
    client, _ = through(first_of())
    with pytest.raises(Rejected, match="Title"), make([example.open_issue], deps=lambda: client).saga():
        example.open_issue("agent", repo, "")
    assert server.titles(repo) == []


def test_an_issue_that_moves_back_a_page_during_the_probe_is_still_found(example, server, repo, through, enter):
    """Gitea's links name its own port, and not the proxy's."""
    direct, issues, doomed = enter(server.client()), f"/repos/agent/{repo}/issues", [4]
    for title in "abcd":
        direct.post(issues, json={"title": title}).raise_for_status()

    def delete_between_pages(method, path):
        if "page=2" in path and doomed:
            direct.delete(f"{issues}/{doomed.pop()}").raise_for_status()

    client, _ = through(delete_between_pages)

    def find(title):
        return example.api.find(
            Call("k", deps=client), issues, params={"limit": 2}, where=lambda it: it["title"] == title
        )

    assert [find("b")["number"], doomed, find("a")["number"], find("d")] == [2, [], 1, Absent()]


def test_the_example(example, server, monkeypatch, capsys):
    monkeypatch.setattr(example, "gitea", lambda: nullcontext(server))
    assert example.main(6) == 0
    printed = capsys.readouterr().out
    assert re.search(r"POST: .* [1-9]\d* (requests|replies) lost", printed)
    assert "3 committed, 3 aborted\nGitea lists 3 issues: 0 missing, 0 repeated" in printed
    assert server.titles("tracker") == ["Task 4", "Task 2", "Task 0"]
