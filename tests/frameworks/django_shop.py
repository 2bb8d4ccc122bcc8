"""A Django application with the documented `around_call`. Run as a program, since Django's settings are global."""

import sys

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, connections, transaction
from sqlalchemy import create_engine, make_url

from saga import Coordinator, effect
from tests.settling.world import until


def refresh():
    for it in connections.all(initialized_only=True):
        if not it.in_atomic_block:
            it.close_if_unusable_or_obsolete()


class FreshConnections:
    def __init__(self, call):
        pass

    def __enter__(self):
        refresh()

    def __exit__(self, *error):
        refresh()

    async def __aenter__(self):
        await sync_to_async(refresh)()

    async def __aexit__(self, *error):
        await sync_to_async(refresh)()


def insert(name):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO notes VALUES (%s)", [name])


@effect
def note(name: str) -> None:
    insert(name)


@effect
async def anote(name: str) -> None:
    await sync_to_async(insert)(name)  # as the ORM's async methods do


@effect(stageable=False)
def note_now(name: str) -> None:
    insert(name)


def main(url, journal):
    parts = make_url(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database, "USER": parts.username}
    database |= {"PASSWORD": parts.password, "HOST": parts.host, "PORT": parts.port, "CONN_MAX_AGE": None}
    database |= {"CONN_HEALTH_CHECKS": True, "OPTIONS": {"application_name": "shop"}}
    settings.configure(DATABASES={"default": database})
    django.setup()
    engine = create_engine(parts.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    sql = engine.connect().exec_driver_sql
    sql("CREATE TABLE notes (name text)")
    ours = "FROM pg_stat_activity WHERE application_name = 'shop' AND datname = current_database()"

    def after_drops(around, tool, label):
        """How each of a worker's sagas ends, when its connections are dropped after each."""
        ends = []
        with Coordinator(f"{journal}-{label}", [tool], around_call=around) as coordinator:
            for id in (f"{label}-{n}" for n in range(3)):
                with coordinator.saga(id) as s:
                    s.call(tool, id)
                    s.commit_later(60)
                until(lambda: (it := coordinator.receipt(id)).state == "committed" or it.needs_attention)  # noqa: B023
                ends.append(coordinator.receipt(id).state)
                until(lambda: not coordinator._runtime.worker._slots)
                sql(f"SELECT pg_terminate_backend(pid, 5000) {ours}")
        return ends

    assert after_drops(FreshConnections, note, "sync") == ["committed"] * 3
    assert after_drops(FreshConnections, anote, "async") == ["committed"] * 3
    assert "committing" in after_drops(None, anote, "bare")

    with Coordinator(journal, [note_now], around_call=FreshConnections) as coordinator, transaction.atomic():
        insert("before")
        with coordinator.saga():
            note_now("within")
        insert("after")
    names = sorted(sql("SELECT name FROM notes WHERE name !~ 'bare'").scalars())
    assert names == ["after", "async-0", "async-1", "async-2", "before", "sync-0", "sync-1", "sync-2", "within"], names


if __name__ == "__main__":
    main(*sys.argv[1:])
