"""A PostgreSQL server for tests and benchmarks.

    with find_server() as server, fresh_database(server) as url:
        ...

Code that stops or restarts its server makes a `Cluster` of its own. Every URL is a plain `postgresql://` one.
"""

from __future__ import annotations

import atexit
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import psycopg
from psycopg import sql
from sqlalchemy import make_url

URL_VARIABLE = "SAGA_TEST_POSTGRES_URL"
HOW_TO_GET_ONE = (
    f"set {URL_VARIABLE} to a server where you may create databases, start Docker, "
    "or install PostgreSQL (apt install postgresql, brew install postgresql)"
)

Settings = Mapping[str, str | int | bool]
StopMode = Literal["smart", "fast", "immediate"]

_IMAGE = "postgres:17-alpine"
_DEFAULTS: Settings = {"max_connections": 300}
_PATIENCE = 60.0  # seconds for a server to start, crash recovery included, or to stop
_STOP_SIGNALS = {"smart": "SIGTERM", "fast": "SIGINT", "immediate": "SIGQUIT"}
# Packages that keep the server's programs off PATH: Debian, Red Hat, Homebrew.
_INSTALL_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


class PostgresUnavailable(RuntimeError):
    """There is no PostgreSQL to use. One that exists but does not work raises something else."""


def find_binaries() -> Path | None:
    """The folder with `initdb` and `postgres`: the one on PATH, else the newest installed."""
    folders = [folder for pattern in _INSTALL_PATTERNS for folder in Path("/").glob(pattern)]
    folders.sort(key=lambda folder: [int(number) for number in re.findall(r"\d+", str(folder))], reverse=True)
    if initdb := shutil.which("initdb"):
        folders.insert(0, Path(initdb).resolve().parent)
    return next((folder for folder in folders if (folder / "initdb").exists() and (folder / "postgres").exists()), None)


def free_port() -> int:
    """A loopback port that nothing listens on at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def unprivileged() -> dict[str, Any]:
    """`subprocess` arguments that drop root, which PostgreSQL refuses to run as. Empty for any other user."""
    if os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Cluster:
    """A throwaway server run from local binaries, on loopback and without a password.

    `with Cluster() as cluster` starts it and closes it; one left open is closed when Python exits. Its port and data
    survive `stop` and `start`. `settings` are server parameters, read at each start; fsync is on unless they say
    otherwise. A `data_dir` is reused if it holds a cluster, and is never removed. Under root the server runs as
    `nobody`, who must be able to reach that folder (pytest's `tmp_path` is closed to other users).
    """

    def __init__(self, settings: Settings | None = None, *, data_dir: str | Path | None = None) -> None:
        binaries = find_binaries()
        if binaries is None:
            raise PostgresUnavailable("PostgreSQL's initdb and postgres are not installed (apt install postgresql)")
        self.binaries = binaries
        self.settings = {**_DEFAULTS, **(settings or {})}
        self.port = 0  # chosen by the first start
        self._scratch = Path(tempfile.mkdtemp(prefix="saga-postgres-"))
        self._log = self._scratch / "server.log"
        self.data_dir = Path(data_dir).resolve() if data_dir else self._scratch / "data"
        self._process: subprocess.Popen[bytes] | None = None
        self._creator = os.getpid()
        atexit.register(self.close)

    @property
    def url(self) -> str:
        """The maintenance database, as the superuser. Pass it to `fresh_database`."""
        if not self.port:
            raise RuntimeError("the cluster has no URL until it is started")
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def log(self) -> str:
        """What the server has printed, over all its starts."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def start(self) -> None:
        """Start the server unless it is running, and return once it accepts connections."""
        if self.running:
            return
        if not (self.data_dir / "PG_VERSION").exists():
            self._initialise()
        # Another process may take a free port before the server binds it, so a first start tries a few.
        for port in [self.port] if self.port else (free_port() for _ in range(3)):
            if self._launch(port):
                self.port = port
                return
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log()[-2000:]}")

    def stop(self, mode: StopMode = "fast") -> None:
        """Stop the server in one of pg_ctl's modes. "immediate" is a crash: the next start replays the WAL."""
        if mode not in _STOP_SIGNALS:
            raise ValueError(f"mode must be one of {', '.join(_STOP_SIGNALS)}, not {mode!r}")
        if self._process is not None:
            self._process.send_signal(signal.Signals[_STOP_SIGNALS[mode]])
            self._process.wait(_PATIENCE)
            self._process = None

    def restart(self, immediate: bool = False) -> None:
        """Stop, cleanly or as a crash, and start again on the same port."""
        self.stop("immediate" if immediate else "fast")
        self.start()

    def copy_from(self, primary: Cluster) -> None:
        """Become a streaming standby of `primary` at the next start. Whatever data this cluster had is dropped."""
        self.stop("immediate")
        shutil.rmtree(self.data_dir, ignore_errors=True)
        options = ["--dbname", primary.url, "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        self._fill_data_dir("pg_basebackup", options)

    def close(self) -> None:
        """Stop the server and remove its files, except a `data_dir` that the caller gave."""
        if os.getpid() != self._creator:  # a forked child inherits the exit hook, but not the server
            return
        atexit.unregister(self.close)
        self.stop("immediate" if self.data_dir.is_relative_to(self._scratch) else "fast")
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _initialise(self) -> None:
        self._fill_data_dir(
            "initdb", ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        )

    def _fill_data_dir(self, program: str, options: list[str]) -> None:
        self.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        if any(self.data_dir.iterdir()):
            raise ValueError(f"{self.data_dir} is neither empty nor a PostgreSQL data directory")
        if account := unprivileged():
            self._scratch.chmod(0o711)
            os.chown(self.data_dir, account["user"], account["group"])
        done = subprocess.run(
            [self.binaries / program, "-D", self.data_dir, *options],
            cwd="/",
            capture_output=True,
            text=True,
            **account,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")

    def _launch(self, port: int) -> bool:
        settings = {**self.settings, "port": port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [self.binaries / "postgres", "-D", self.data_dir, *_as_options(settings)],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **unprivileged(),
            )
        deadline = time.monotonic() + _PATIENCE
        while self.running and time.monotonic() < deadline:
            if self._is_ready(self._process.pid):
                return True
            time.sleep(0.02)
        self.stop("immediate")
        return False

    def _is_ready(self, pid: int) -> bool:
        """Read the status as pg_ctl does. A test connection could reach another server that won the port."""
        try:
            lines = (self.data_dir / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(pid) and lines[7].strip() in ("ready", "standby")


def docker_runs() -> bool:
    """Whether a Docker engine answers. Having the client installed is not enough."""
    configured = os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()
    if not configured:
        return False
    try:
        import docker

        with closing(docker.from_env(timeout=5)) as client:
            return bool(client.ping())
    except Exception:
        return False


@contextmanager
def find_server(settings: Settings | None = None) -> Iterator[str]:
    """Yield the URL of a server: the one in SAGA_TEST_POSTGRES_URL, else a container, else a `Cluster`.

    `settings` apply only to a server started here, which is removed on leaving.
    """
    if url := os.environ.get(URL_VARIABLE):
        yield _plain_url(url)
    elif docker_runs():
        with _container({**_DEFAULTS, **(settings or {})}) as url:
            yield url
    elif find_binaries():
        with Cluster(settings) as cluster:
            yield cluster.url
    else:
        raise PostgresUnavailable(f"no PostgreSQL found: {HOW_TO_GET_ONE}")


@contextmanager
def fresh_database(server_url: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the URL of a new, empty database, and drop it afterwards even if clients are still connected."""
    name = f"saga_test_{secrets.token_hex(8)}"
    create = sql.SQL("CREATE DATABASE {} TEMPLATE template0").format(sql.Identifier(name))
    if encoding:
        create += sql.SQL(" ENCODING {} LC_COLLATE 'C' LC_CTYPE 'C'").format(encoding)
    _execute(server_url, create)
    try:
        yield _plain_url(server_url, database=name)
    finally:
        _execute(server_url, sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name)))


@contextmanager
def _container(settings: Settings) -> Iterator[str]:
    from testcontainers.community.postgres import PostgresContainer

    container: Any = PostgresContainer(_IMAGE, password=secrets.token_hex(16), driver="psycopg")
    container.with_command(["postgres", *_as_options(settings)])
    container.ports = {"5432": ("127.0.0.1", None)}  # Docker would publish the port on every interface
    with container:
        yield _plain_url(container.get_connection_url())


def _execute(url: str, statement: sql.Composed) -> None:
    with psycopg.connect(_plain_url(url), autocommit=True, connect_timeout=30) as connection:
        connection.execute(statement)


def _plain_url(url: str, database: str | None = None) -> str:
    parsed = make_url(url).set(drivername="postgresql")
    if database is not None:  # a dbname parameter would win over the path
        parsed = parsed.set(database=database).difference_update_query(["dbname"])
    # SQLAlchemy writes a space as " " or "+", and libpq reads only "%20".
    base, mark, query = parsed.render_as_string(hide_password=False).partition("?")
    return base.replace(" ", "%20") + mark + query.replace("+", "%20")


def _as_options(settings: Settings) -> list[str]:
    return [part for name, value in settings.items() for part in ("-c", f"{name}={value}")]
