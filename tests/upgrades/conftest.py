import json
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from saga.stores import schema
from saga.stores.urls import parse
from tests.operating.conftest import ask, client_of, console, run, saga_command, shop  # noqa: F401
from tests.settling.conftest import world  # noqa: F401


class LaterRelease:
    """Our stand-in for a release that does not exist yet. It changes the database as that one might."""

    def __init__(self, url):
        self.engine = sa.create_engine(parse(url), poolclass=sa.NullPool)

    def sql(self, statement):
        with self.engine.begin() as db:
            db.execute(sa.text(statement))

    def rows(self):
        with self.engine.begin() as db:
            return {
                table: sorted(db.execute(sa.text(f"SELECT * FROM {table}")), key=str)
                for table in schema.metadata.tables
            }

    def migrate(self):
        self.sql("UPDATE saga_version SET version_num = '9999'")

    @contextmanager
    def _adding(self, log, id, event):
        with self.engine.begin() as db:
            uid = db.scalar(sa.select(schema.sagas.c.uid).where(schema.sagas.c.id == id))
            seq = db.scalar(sa.select(sa.func.count()).where(log.c.uid == uid)) + 1
            db.execute(log.insert().values(uid=uid, seq=seq, events=json.dumps([{"t": 1.0, **event}])))
            yield db, uid, seq

    def append(self, id, event):
        with self._adding(schema.history, id, event):
            pass

    def post(self, id, event):
        with self._adding(schema.inbox, id, event) as (db, uid, seq):
            db.execute(schema.sagas.update().where(schema.sagas.c.uid == uid).values(mail=seq))


@pytest.fixture
def later(url):
    return LaterRelease(url)
