"""What gitea_issues.py runs against: a throwaway Gitea, and a proxy that loses requests and replies, on loopback.

    with gitea() as server, LossyProxy(server.url, at_random(0.3)) as proxy, server.client(proxy.url) as client:
        ...

Gitea is the `gitea` program on PATH or in `.tools/gitea/bin`. Nothing is ever downloaded.
"""

import os
import pwd
import random
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import httpx

HOW_TO_GET_ONE = "put `gitea` on PATH, or run `micromamba create -y -p .tools/gitea -c conda-forge gitea=1.25`"
USER = "agent"
PATIENCE = 90  # seconds for Gitea to start

SETTINGS = """
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
[service]
DISABLE_REGISTRATION = true
[oauth2]
ENABLED = false
[actions]
ENABLED = false
[metrics]
ENABLED = false
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


def find_gitea():
    return shutil.which("gitea") or shutil.which("gitea", path=Path(__file__).resolve().parents[1] / ".tools/gitea/bin")


@dataclass
class Gitea:
    url: str
    token: str

    def client(self, through=None):
        """An httpx client for its API, directly or through a proxy's URL."""
        headers = {"Authorization": f"token {self.token}"}
        return httpx.Client(base_url=f"{through or self.url}/api/v1", headers=headers, timeout=30, trust_env=False)

    def create_repository(self, name):
        with self.client() as client:
            client.post("/user/repos", json={"name": name}).raise_for_status()

    def titles(self, repository):
        """Those of all its issues, by Gitea's own list."""
        titles = []
        with self.client() as client:
            for page in count(1):
                reply = client.get(f"/repos/{USER}/{repository}/issues", params={"state": "all", "page": page})
                if not (issues := reply.raise_for_status().json()):
                    return titles
                titles += [issue["title"] for issue in issues]


@contextmanager
def gitea():
    """Start a Gitea with one user, and remove it on leaving."""
    if not (program := find_gitea()):
        raise RuntimeError(f"Gitea is not installed: {HOW_TO_GET_ONE}")
    with TemporaryDirectory(prefix="saga-gitea-") as folder:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        settings = Path(folder, "app.ini")
        settings.write_text(SETTINGS.format(port=port))
        path = os.pathsep.join([os.path.dirname(program), os.defpath])  # it needs git
        options = {"cwd": folder, "env": {"HOME": folder, "PATH": path}, "stdin": subprocess.DEVNULL, "text": True}
        if os.geteuid() == 0:  # Gitea refuses to run as root, and another user may be unable to reach it where it is
            program, nobody = shutil.copy(program, folder), pwd.getpwnam("nobody")
            for name in folder, settings:
                os.chown(name, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        command = [program, "--work-path", folder, "--config", settings]

        def run(*arguments):
            done = subprocess.run([*command, *arguments], capture_output=True, **options)
            if done.returncode:
                raise RuntimeError(f"gitea {arguments[0]} failed:\n{done.stdout}{done.stderr}")
            return done.stdout

        run("migrate")
        account = ["--username", USER, "--email", f"{USER}@example.com", "--password", secrets.token_hex()]
        said = run("admin", "user", "create", *account, "--access-token", "--access-token-scopes", "all")
        server = Gitea(f"http://127.0.0.1:{port}", said.partition("successfully created... ")[2].split()[0])
        log = Path(folder, "log.txt")
        with (
            log.open("w") as output,
            subprocess.Popen([*command, "web"], stdout=output, stderr=output, **options) as it,
        ):
            try:
                _wait_for(server, it, log)
                yield server
            finally:
                it.kill()


def _wait_for(server, process, log):
    deadline = time.monotonic() + PATIENCE
    with server.client() as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                client.get("/user").raise_for_status()
                return
            time.sleep(0.05)
    raise RuntimeError(f"Gitea did not start:\n{log.read_text()[-2000:]}")


class LossyProxy(ThreadingHTTPServer):
    """Relays HTTP to `target`. `lose(method, path)` says what to lose of an exchange: "request", "reply" or None.

    Either way the client's connection closes with no reply. `seen` counts each method with what was lost of it.
    """

    def __init__(self, target, lose):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.lose, self.seen, self.lock = urlsplit(target).netloc, lose, Counter(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def at_random(rate, seed=0):
    """For `LossyProxy`: loses this share of all exchanges, half of them before they arrive and half after."""
    dice = random.Random(seed)
    return lambda method, path: dice.choice(["request", "reply"]) if dice.random() < rate else None


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            lost = self.server.lose(self.command, self.path)
            self.server.seen[self.command, lost] += 1
        if lost == "request":
            return
        with closing(HTTPConnection(self.server.target, timeout=60)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        if lost == "reply":
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay
