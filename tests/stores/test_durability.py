import psycopg

from saga import Coordinator, effect


def test_an_intent_waits_for_the_disk_where_commits_by_default_do_not(postgres_url):
    @effect
    def charge() -> None: ...

    url = f"{postgres_url}{'&' if '?' in postgres_url else '?'}options=-c%20synchronous_commit%3Doff"
    with Coordinator(url, effects=[charge], background=False) as coordinator:
        coordinator.recover()
        with psycopg.connect(postgres_url, autocommit=True) as db:
            db.execute("""
                CREATE TABLE seen (setting text);
                CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                    $$ BEGIN INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
                CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON saga_history
                    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()
            """)
            with coordinator.saga("order"):
                charge()
            assert db.execute("SELECT DISTINCT setting FROM seen").fetchall() == [("on",)]
        with coordinator._runtime.store.connection() as connection:
            assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "off"
