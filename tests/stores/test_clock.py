"""A process reads the database's clock a little ahead, and not by the same amount as the next."""

from sqlalchemy import NullPool, create_engine

from saga import Coordinator, effect
from saga.stores.urls import parse


def test_work_that_is_due_at_once_is_found_by_a_process_whose_reading_is_earlier(postgres_url, monkeypatch):
    sent = []
    send = effect(name="send", open_world=True)(lambda what: sent.append(what))
    with (
        Coordinator(postgres_url, [send], background=False) as ahead,
        Coordinator(postgres_url, [send], background=False) as worker,
    ):
        now = ahead._runtime.store.now
        monkeypatch.setattr(ahead._runtime.store, "now", lambda: now() + 600)
        with ahead.saga() as s:
            key = send("released").key
            s.commit_later(3600)
        with create_engine(parse(postgres_url), poolclass=NullPool).begin() as connection:
            ahead.enqueue(connection, send, "enqueued")
        worker.recover()
        assert sorted(sent) == ["enqueued", "released"]
        ahead.report(key, None)
        assert worker.recover() == 1
