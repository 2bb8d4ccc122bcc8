"""`saga console` as a process, used through Chromium."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.missing import skip_or_fail
from tests.settling.world import on_sqlite

from .conftest import HOSTILE

pytestmark = on_sqlite


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        skip_or_fail("needs Chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page()


@pytest.fixture
def link(shop, url):
    """The address that the command prints."""
    shop.committed()
    command = [sys.executable, "-m", "saga", "console", "--port", "0", "--json", "--database", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "SAGA_CONSOLE_TOKEN": ""}) as process:
        try:
            address = json.loads(process.stdout.readline())["url"]
            assert {it.laddr.ip for it in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
            yield address
            process.send_signal(signal.SIGTERM)
            process.wait(30)
        finally:
            process.kill()


def submit_from_another_port(page, action):
    class Form(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f'<html><form method=post action="{action}"><button name=by value=x>Go'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Form) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            page.click("button")
        finally:
            server.shutdown()


def test_an_operator_settles_what_is_stuck(shop, link, page, ask):
    """One visit, as starting a browser costs more than all the rest."""
    lost = shop.unknown("<i>lost</i>", {HOSTILE: HOSTILE}, HOSTILE, actor=HOSTILE)
    asking = shop.unapproved(data=HOSTILE)
    shop.unapproved("unwanted")
    root, _, token = link.partition("?token=")
    fetched, blocked = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: "Content Security" in message.text and blocked.append(message.text))

    def shows_text_as_text():
        page.get_by_text("<script>document.title=").first.wait_for()
        assert page.locator("script, main img, main i").count() == 0
        assert not set("\x1b\x9b\u202e") & set(page.content())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.goto(root)
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    shows_text_as_text()
    assert "Whether it happened. It may have." in page.inner_text(".concern")

    page.get_by_role("link", name="<i>lost</i>").click()
    page.wait_for_selector(".dag")
    shows_text_as_text()
    assert page.locator(".node .state").all_text_contents() == ["✓ confirmed", "? unknown", "○ staged"]
    assert len(set(page.locator(".node rect").evaluate_all("all => all.map(it => getComputedStyle(it).stroke)"))) == 3
    assert page.locator(".edge").count() == 2
    page.click(".node.unknown")
    page.wait_for_url(f"**/{lost}")
    page.set_viewport_size({"width": 390, "height": 800})
    shows_text_as_text()
    page.locator("summary", has_text="Resolve").click()
    form = page.locator("details[open]")
    form.get_by_label("It happened", exact=True).check()
    form.get_by_label("Result").fill('{"id": "W-1"}')
    form.get_by_label("Your name").fill("Zoë")
    form.get_by_role("button", name="Resolve").click()
    assert "Zoë resolved wire as done" in page.get_by_role("status").inner_text()
    shop.reaches("<i>lost</i>", "committed")
    assert shop.sent("<i>lost</i>") == ["charge", "wire", "email"]

    page.get_by_label("Search", exact=True).fill("unw")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="unwanted").click()
    page.locator("summary", has_text="Abort").click()
    page.get_by_role("button", name="Abort this saga").click()
    page.get_by_role("status").wait_for()
    shop.reaches("unwanted", "aborted")
    assert shop.sent("unwanted") == ["charge", "undo charge"]
    assert ([it for it in fetched if not it.startswith(root)], blocked) == ([], [])

    submit_from_another_port(page, f"{root}sagas/{asking}/approve")
    page.get_by_text("This request came from another site").wait_for()
    assert len(ask("approvals")) == 1

    page.goto(f"{root}approvals")
    shows_text_as_text()
    assert json.loads(page.inner_text(".arguments pre").replace("\\x9b", "\\u009b")) == HOSTILE
    page.get_by_role("button", name="Approve").click()
    page.get_by_role("status").wait_for()
    assert shop.reaches("asking", "committed").operations[1].approved_by == "Zoë"
    assert shop.sent("asking") == ["charge", "payout"]
