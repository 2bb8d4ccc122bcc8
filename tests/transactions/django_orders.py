"""A Django program that enqueues. Its settings are global, so it is run in a process of its own."""

import json
import sys
from contextlib import suppress

import django
from django.conf import settings
from django.db import DatabaseError, connection, connections, transaction
from sqlalchemy import make_url

from saga import Conflict, Coordinator, _worker, effect

sent, errors = [], []


@effect
def mail(name: str) -> None:
    sent.append(name)


@effect
def ping() -> None: ...


def database(url, **options):
    url = make_url(url)
    if url.get_backend_name() == "sqlite":
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": url.database}
    found = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    return {"ENGINE": "django.db.backends.postgresql", "OPTIONS": options, **found}


def main(url, other):
    second = database(url, server_side_binding=True)
    settings.configure(DEBUG=True, DATABASES={"default": database(url), "second": second, "other": database(other)})
    django.setup()
    coordinator = Coordinator(url, [mail, ping], background=False)

    def order(name, on=connection, id=None):
        on.cursor().execute("INSERT INTO entries VALUES (%s)", [name])
        coordinator.saga(id).enqueue(on, mail, name)

    with suppress(LookupError), transaction.atomic():  # the journal has no tables yet
        order("rolled back")
        raise LookupError
    with transaction.atomic():
        order("100% café", id="tâken")
        with suppress(LookupError), transaction.atomic():
            order("inner")
            raise LookupError
        with suppress(Conflict), transaction.atomic():
            order("again", id="tâken")
    coordinator.recover()
    with transaction.atomic(using="second"):
        order("by alias", connections["second"])
    order("outside")
    for alias, is_broken in (("other", False), ("default", True)):
        try:
            with transaction.atomic(using=alias):
                transaction.set_rollback(is_broken, using=alias)
                coordinator.enqueue(connections[alias], mail, "refused")
        except (TypeError, DatabaseError) as error:
            errors.append(type(error).__name__)
    coordinator.recover()
    _worker.POLL = 3600
    with Coordinator(url, [ping], lease=7200) as worker:
        for alias in ("default", "second") * 2:  # more than the rounds that a worker makes as it starts
            with transaction.atomic(using=alias):
                receipt = coordinator.enqueue(connections[alias], ping)
            worker.settled(receipt.id)
    coordinator.close()
    print(json.dumps([sorted(sent), errors]))


if __name__ == "__main__":
    main(*sys.argv[1:])
