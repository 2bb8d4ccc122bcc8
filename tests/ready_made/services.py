"""Other people's emulators, each in a process of its own on loopback, and a proxy of ours that loses replies.

Import the fixtures into a conftest, or use `moto()` and `localstripe()` directly. Both emulators ignore keys.
"""

import http.client
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

STRIPE_KEY = "sk_test_dummy12345"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}

# Each prints its port, and ends with its input, so that it cannot outlive the tests.
_WATCH = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
"""
_MOTO = """
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
threading.Event().wait()
"""
# Its own command binds every interface, and it saves its state to one fixed file in /tmp.
_LOCALSTRIPE = """
import socket
from aiohttp import web
from localstripe import resources, server
resources.Store.dump_to_disk = lambda self: None
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
web.run_app(server.app, sock=listener, print=None)
"""


@contextmanager
def _process(script, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([sys.executable, "-c", _WATCH + script], env=inherited | variables, stderr=log, **pipes) as it,
    ):
        try:
            port = it.stdout.readline().strip()
            assert port, (log.seek(0), log.read())
            yield f"http://127.0.0.1:{port}"
        finally:
            it.kill()


def moto():
    """A context manager that gives its URL."""
    return _process(_MOTO, MOTO_EC2_LOAD_DEFAULT_AMIS="false", **AWS_ENVIRONMENT)


def localstripe():
    """A context manager that gives its URL. It is under the GPL, so nothing imports it but this process."""
    return _process(_LOCALSTRIPE)


def _loopback(url):
    assert urlsplit(url).hostname == "127.0.0.1", url
    return url


def aws_client(service, url, **options):
    """Use it under the fixture `aws_environment`."""
    import boto3

    from saga.effects.aws import NO_RETRIES

    assert os.environ.get("AWS_EC2_METADATA_DISABLED") == "true"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": AWS_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    return boto3.client(service, "us-east-1", endpoint_url=_loopback(url), **keys, **{"config": NO_RETRIES, **options})


def stripe_client(url, **options):
    import stripe

    stripe.enable_telemetry = False
    return stripe.StripeClient(STRIPE_KEY, base_addresses={"api": _loopback(url)}, **options)


@pytest.fixture(scope="session")
def moto_url():
    with moto() as url:
        yield url


@pytest.fixture(scope="session")
def localstripe_url():
    with localstripe() as url:
        yield url


@pytest.fixture
def aws_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes

    def __str__(self):
        return f"{self.method} {self.path} {self.body.decode(errors='replace')}"


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


class Server:
    """An HTTP server on loopback. `answer(request)` gives a `Reply`, or None to hang up. It keeps its `requests`."""

    def __init__(self, answer):
        self.requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(request := Request(self.command, self.path, self.headers, body))
                if reply := answer(request):
                    self.send_response_only(reply.status)
                    for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                        self.send_header(name, value)
                    with suppress(OSError):
                        self.end_headers()
                        self.wfile.write(reply.body)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def count(self, text):
        return sum(text in str(request) for request in self.requests)


class LossyProxy(Server):
    """Each fault strikes once, at the next request whose method, path and body hold `text`."""

    def __init__(self, target):
        super().__init__(self._relay)
        self._target, self._faults = urlsplit(_loopback(target)).netloc, []

    def lose_reply(self, text):
        self._faults.append((text, True, None))

    def lose_request(self, text):
        self._faults.append((text, False, None))

    def answer(self, text, reply, *, delivered=False):
        self._faults.append((text, delivered, reply))

    def _relay(self, request):
        fault = next((fault for fault in self._faults if fault[0] in str(request)), None)
        if fault is None:
            return self._forward(request)
        self._faults.remove(fault)
        if fault[1]:
            self._forward(request)
        return fault[2]

    def _forward(self, request):
        connection = http.client.HTTPConnection(self._target, timeout=60)
        try:
            connection.request(request.method, request.path, request.body, dict(request.headers))
            response = connection.getresponse()
            framing = ("content-length", "transfer-encoding", "connection")
            headers = {name: value for name, value in response.getheaders() if name.lower() not in framing}
            return Reply(response.status, response.read(), headers)
        finally:
            connection.close()
