"""The console's guards and its mounting, by HTTP requests made in this process."""

import re
import socket

import pytest

from saga.console import application
from tests.settling.world import on_sqlite

from .conftest import HOSTILE, TOKEN

pytestmark = on_sqlite

SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}


def test_nothing_is_shown_or_recorded_without_the_token(shop, console, ask):
    key = shop.unapproved(data="confidential")
    for authorization in ("", "Bearer ", "Bearer wrong", f"Basic {TOKEN}"):
        headers = {"Authorization": authorization, **SAME_ORIGIN}
        for path in ("/", "/approvals", "/sagas", f"/sagas/{key}", f"/sagas/{key}/trail.jsonl", "/?token=wrong"):
            page = console.get(path, headers=headers)
            assert (page.status_code, "confidential" in page.text) == (401, False)
        assert console.post(f"/sagas/{key}/approve", data={"by": "x"}, headers=headers).status_code == 401
    assert len(ask("approvals")) == 1


def test_a_session_is_signed_and_ends(shop, console, monkeypatch):
    shop.committed()
    del console.headers["Authorization"]
    answer = console.get(f"/sagas?token={TOKEN}&q=fi", follow_redirects=False)
    assert answer.headers["Location"] == "/sagas?q=fi"
    assert re.search("HttpOnly.*SameSite=strict", answer.headers["Set-Cookie"])
    assert console.get("/").status_code == 200
    [(name, session)] = console.cookies.items()
    assert console.get("/", headers={"Cookie": f"{name}=9{session}"}).status_code == 401

    monkeypatch.setattr("saga.console._guard.SESSION", -1)
    cookie = console.get(f"/?token={TOKEN}", follow_redirects=False).headers["Set-Cookie"].partition(";")[0]
    assert console.get("/", headers={"Cookie": cookie}).status_code == 401


def test_signing_in_never_leads_out_of_the_console(console):
    for place in ("//other.example", "https://other.example/", "/\\other.example", "/sagas\r\nX: y"):
        answer = console.post("/sign-in", data={"token": TOKEN, "next": place}, follow_redirects=False)
        assert answer.headers["Location"] == "/"


def test_foreign_hosts_are_refused_even_with_the_token(shop, console):
    shop.committed()
    for host in ("other.example", "localhost.other.example", "localhost@other.example", ""):
        assert console.get("/sagas", headers={"Host": host}).status_code == 421
    for host in ("127.0.0.1:8642", "LOCALHOST", "[::1]:80"):
        assert console.get("/sagas", headers={"Host": host}).status_code == 200


def test_cross_site_requests_are_refused_even_when_signed_in(shop, console, ask):
    key = shop.unapproved()
    del console.headers["Authorization"]
    console.get(f"/?token={TOKEN}")
    sites = [{"Sec-Fetch-Site": it} for it in ("cross-site", "same-site")]
    for headers in (*sites, {"Origin": "http://localhost:81"}, {"Origin": "null"}, {}):
        assert console.post(f"/sagas/{key}/approve", data={"by": "x"}, headers=headers).status_code == 403
    assert console.get(f"/sagas/{key}/approve?by=x").status_code == 404
    assert len(ask("approvals")) == 1
    console.post(f"/sagas/{key}/approve", data={"by": "x"}, headers={"Origin": "http://localhost"})
    assert ask("approvals") == []


def test_it_is_mounted_in_another_application(shop, client_of):
    from starlette.applications import Starlette
    from starlette.routing import Mount

    key = shop.unapproved()
    ours = application(shop.coordinator, token=TOKEN, hosts="ops.example", operator=lambda it: it.headers["X-User"])
    client = client_of(Starlette(routes=[Mount("/admin/sagas", ours)]))
    assert client.get("/admin/sagas/").status_code == 421
    client.headers.update({"Host": "ops.example", "X-User": "grace"})
    for path in ("", "approvals", "sagas", f"sagas/{key}"):
        page = client.get(f"/admin/sagas/{path}").text
        assert all(it.startswith("/admin/sagas/") for it in re.findall(r'(?:href|src|action)="([^"]*)"', page))
        for link in set(re.findall(r'(?:href|src)="([^"]*)"', page)):
            assert client.get(link).status_code == 200
    answer = client.post(f"/admin/sagas/sagas/{key}/approve", data={"by": "someone else"}, follow_redirects=False)
    assert answer.headers["Location"].startswith("/admin/sagas/sagas/")
    assert shop.reaches("asking", "committed").operations[1].approved_by == "grace"
    assert shop.sent("asking") == ["charge", "payout"]


def test_a_form_that_is_sent_twice_retries_once(shop, console):
    key = shop.unknown()
    seen = re.search(r'name="seen" value="([^"]*)"', console.get("/").text)[1]
    form = {"by": "ada", "seen": seen, "accept_risk": "yes"}
    assert console.post(f"/sagas/{key}/retry", data={**form, "accept_risk": ""}).status_code == 409
    assert [console.post(f"/sagas/{key}/retry", data=form).status_code for _ in range(2)] == [200, 409]
    shop.reaches("lost", "committed")
    assert shop.sent("lost").count("wire") == 2


def test_a_dispute_is_recorded_from_an_operation_s_page(shop, console):
    key = shop.committed()
    action = re.search(r'action="([^"]*/dispute)"', console.get(f"/sagas/{key}").text)[1]
    assert console.post(action, data={"by": "ada"}).status_code == 400
    console.post(action, data={"by": "ada", "why": "it is not on the statement"})
    assert "it is not on the statement" in console.get("/").text
    shop.coordinator.recover()
    assert shop.sent("fine") == ["charge"]


def test_bad_requests_get_a_page_that_says_why(shop, console, tmp_path, client_of):
    key = shop.unknown()
    assert console.get("/sagas", params={"q": HOSTILE + "\0", "scope": "\0"}).status_code == 200
    assert console.get(f"/sagas/{key}?steps=-1&ops={'9' * 5000}").status_code == 200
    for path, status in (("/sagas?state=x", 400), ("/?after=%00", 400), ("/sagas/%00", 404), ("/x", 404)):
        assert console.get(path).status_code == status
    assert console.post(f"/sagas/{key}/waive", data={"by": ""}).status_code == 400
    assert console.post(f"/sagas/{key}/waive", data={"by": "x", "why": "x" * 2**20}).status_code == 413

    missing = tmp_path / "typo.db"
    assert "no journal" in client_of(application(f"sqlite:///{missing}", token=TOKEN)).get("/").text
    assert not missing.exists()
    with pytest.raises(ValueError, match="at least 16"):
        application(shop.coordinator, token="short")


def test_a_large_saga_is_paged_and_its_trouble_is_drawn(shop, console):
    shop.world.after["wire"] = lambda call: 1 / 0
    with shop.coordinator.saga("large") as s:
        for n in range(120):
            shop.email(n)
        key = s.invoke("wire", {}).operation.key
        s.suspend(3600)
    path = f"/sagas/{key.partition('-')[0]}"
    page = console.get(path).text
    assert (page.count('<a class="node '), page.count('<a class="node unknown')) == (80, 1)
    assert "101 to 121 of 121" in console.get(f"{path}?ops=100").text


def test_no_page_scans_a_large_journal(postgres_url, url, monkeypatch):
    from benchmarks import console

    monkeypatch.setattr("saga.stores.listing.WINDOW", 200)
    console.fill(postgres_url, 8000)
    assert [page for page in console.measure(postgres_url, repeats=1) if page.rows > 2000] == []


def test_the_command_says_why_it_cannot_start(shop, run):
    shop.committed()
    assert "at least 16" in run("console", code=2, SAGA_CONSOLE_TOKEN="short").stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in run("console", "--port", str(taken.getsockname()[1]), code=1).stderr


def test_a_waiver_does_not_dismiss_a_dispute_that_its_page_did_not_show(shop, console):
    key = shop.committed()

    def form():
        return {"by": "ada", "seen": re.search(r'name="seen" value="([^"]*)"', console.get("/").text)[1]}

    shop.coordinator.dispute(key, by="grace", why="a hunch")
    stale = form()
    shop.coordinator.dispute(key, by="edsger", why="the bank has no such charge")
    assert [console.post(f"/sagas/{key}/waive", data=it).status_code for it in (stale, form())] == [409, 200]
