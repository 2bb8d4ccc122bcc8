"""What we assume of the private parts of psycopg and SQLAlchemy."""

from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from saga.stores import patches


@pytest.fixture
def connection(postgres_server):
    with closing(psycopg.connect(postgres_server)) as opened:
        yield opened


def refuse(*args, **kwargs):
    raise PermissionError


def test_a_silent_server_wakes_the_wrapper_with_nothing_ready(connection):
    heard = []

    def wrap(exchange):
        try:
            wanted = next(exchange)
            while True:
                heard.append(ready := (yield wanted))
                wanted = exchange.send(ready)
        except StopIteration as done:
            return done.value

    patches.wrap_exchanges(connection, wrap)
    assert connection.execute("SELECT 7 FROM pg_sleep(0.5)").fetchone() == (7,)
    assert any(heard) and not all(heard)


def test_a_refusing_connection_ignores_a_lock_that_was_held(connection):
    connection.lock.acquire()
    patches.refuse_exchanges(connection, refuse)
    with pytest.raises(PermissionError):
        connection.execute("SELECT 1")
    connection.rollback()


def test_commit_and_rollback_can_be_intercepted_and_restored(connection):
    connection.execute("SELECT 1")
    patches.replace_commit(connection, refuse)
    patches.skip_next_rollback(connection)
    with pytest.raises(PermissionError):
        connection.commit()
    connection.rollback()
    assert connection.info.transaction_status.name == "INTRANS"
    patches.restore(connection)
    connection.commit()
    assert connection.info.transaction_status.name == "IDLE"


def test_an_engines_arguments_are_found_unless_it_connects_its_own_way():
    assert patches.connect_arguments(sa.create_engine("sqlite://", connect_args={"timeout": 7}))["timeout"] == 7
    assert patches.connect_arguments(sa.create_engine("sqlite://", creator=refuse)) is None
    sa.event.listen(listening := sa.create_engine("sqlite://"), "do_connect", refuse)
    assert patches.connect_arguments(listening) is None


def test_a_wrapped_pool_connects_inside_its_wrapper():
    steps = []

    def get(own):
        steps.append("getting")
        return own()

    def put_back(own, record):
        steps.append("returning")
        own(record)

    engine = sa.create_engine("sqlite://", poolclass=patches.wrapped_pool(get, put_back))
    sa.event.listen(engine, "connect", lambda *_: steps.append("connected"))
    engine.connect().close()
    engine.dispose()
    assert steps == ["getting", "connected", "returning"]


def test_expired_connections_are_replaced(tmp_path):
    engine, made = sa.create_engine(f"sqlite:///{tmp_path / 'app.db'}"), []
    sa.event.listen(engine, "connect", lambda connection, _: made.append(connection))
    engine.connect().close()
    patches.expire_connections(engine)
    for _ in range(2):
        engine.connect().close()
    engine.dispose()
    assert len(made) == 2
