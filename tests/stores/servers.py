"""What stands between a coordinator and PostgreSQL in these tests: a real PgBouncer, or a proxy of ours."""

import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from sqlalchemy import make_url

from benchmarks.postgres import free_port, unprivileged
from tests.missing import skip_or_fail
from tests.settling.world import until

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def through(url, port):
    return make_url(url).set(host="127.0.0.1", port=port).render_as_string(hide_password=False)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def pgbouncer(server_url):
    """Yields its port. It hands out three server connections in turn, and wipes each after every transaction."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        skip_or_fail("needs PgBouncer (apt install pgbouncer)")
    server, port = make_url(server_url), free_port()
    with tempfile.TemporaryDirectory(prefix="saga-pgbouncer-") as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        (folder / "users").write_text(f'"{server.username}" "{server.password or ""}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.host} port={server.port or 5432}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {folder / 'users'}\nmax_client_conn = 300\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
            "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )
        if account := unprivileged():
            for path in (folder, *folder.iterdir()):
                os.chown(path, account["user"], account["group"])
        with subprocess.Popen([program, folder / "pgbouncer.ini"], cwd="/", stderr=log, **account) as process:
            try:
                until(lambda: process.poll() is not None or _listening(port))
                assert process.poll() is None, (log.seek(0), log.read())
                yield port
            finally:
                process.kill()


class Proxy:
    """Relays TCP to PostgreSQL. A connection in `lost` stays open and passes nothing, as behind a dead router."""

    def __init__(self, url):
        server = make_url(url)
        self._target = server.host, server.port or 5432
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._peers, self._lost, self._dark, self._closed = {}, set(), False, False
        self.url = through(url, self._listener.getsockname()[1])
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._closed = True
        self._thread.join()
        for end in (self._listener, *self._peers):
            end.close()

    def lose_connections(self, *, and_new_ones=False):
        self._dark = and_new_ones
        self._lost = set(self._peers.copy())

    def mend(self):
        """New connections work again. The lost ones stay lost."""
        self._dark = False

    def _serve(self):
        while not self._closed:
            for end in select.select([self._listener, *self._peers.keys() - self._lost], [], [], 0.02)[0]:
                if end is self._listener:
                    near, far = end.accept()[0], socket.create_connection(self._target)
                    self._peers |= {near: far, far: near}
                    if self._dark:
                        self._lost |= {near, far}
                elif end in self._peers and end not in self._lost:
                    self._relay(end)

    def _relay(self, end):
        with suppress(OSError):
            if data := end.recv(1 << 16):
                return self._peers[end].sendall(data)
        other = self._peers.pop(end)
        del self._peers[other]
        end.close()
        other.close()
