"""What stands between a coordinator and PostgreSQL in these tests: a real PgBouncer. See also `benchmarks.proxy`."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from sqlalchemy import make_url

from benchmarks.postgres import free_port, unprivileged
from benchmarks.proxy import through as through
from tests.missing import skip_or_fail
from tests.settling.world import until

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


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
