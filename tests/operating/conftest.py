import json
from contextlib import suppress

import pytest

from saga import Denied, Unresolved
from tests.cli.conftest import saga_command as saga_command
from tests.settling.world import World, raises, recovered

TOKEN = "a-token-for-these-tests"
HOSTILE = (
    '</pre></title><script>document.title="run"</script><img src=x onerror=alert(1)>{{7*7}}[red]'
    "\x1b]0;title\x07\x9b2J\r\nsaga approve forged\u202e"
)


class Shop:
    """Leaves sagas that wait for a person. Each method returns the key of the operation in question."""

    def __init__(self, world, make):
        self.world = world
        self.charge = world.tool("charge", undo=True, idempotent=True, writes="card:main", commutes="charges")
        self.wire = world.tool("wire", undo=True)
        self.payout = world.tool("payout", approval=True)
        self.email = world.tool("email", open_world=True)
        self.coordinator = make(world.effects)

    def unknown(self, id="lost", data=None, error="the reply was lost", **options):
        self.world.after["wire"] = raises(TimeoutError(error), 1)
        with self.coordinator.saga(id, **options) as s:
            self.charge()
            with suppress(Unresolved):
                self.wire(data)
            self.email()
            s.commit_later(3600)
        return self.reaches(id, "flagged").operations[1].key

    def refused_undo(self, id="stuck"):
        self.world.before["undo charge"] = raises(Denied("the account is frozen"))
        with suppress(LookupError), self.coordinator.saga(id):
            self.charge()
            raise LookupError
        return self.reaches(id, "flagged").operations[0].key

    def unapproved(self, id="asking", data=None):
        with self.coordinator.saga(id) as s:
            self.charge()
            key = self.payout(data).key
            s.commit_later(3600)
        return key

    def committed(self, id="fine"):
        with self.coordinator.saga(id):
            return self.charge().key

    def reaches(self, id, state):
        return recovered(self.coordinator, id, state)

    def sent(self, id):
        return self.world.of(id, "request")


@pytest.fixture
def shop(tmp_path, make):
    return Shop(World(tmp_path / "ledger"), make)


@pytest.fixture
def run(saga_command, url):
    """Run a command that is given only the database, and check its exit code."""

    def run(*words, code=0, **env):
        result = saga_command(*words, **{"SAGA_DATABASE_URL": url, "SAGA_OPERATOR": "on-call", **env})
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def ask(run):
    return lambda *words, **options: json.loads(run(*words, "--json", **options).stdout)


@pytest.fixture
def export(run):
    return lambda *words: [json.loads(line) for line in run("export", *words).stdout.splitlines()]


@pytest.fixture
def client_of():
    """An HTTP client that calls an ASGI application in this process, with the token."""
    from starlette.testclient import TestClient

    return lambda app: TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture
def console(client_of, url):
    from saga.console import application

    return client_of(application(url, token=TOKEN))
