"""The relay is woken as a worker is."""

import asyncio

from sqlalchemy import create_engine

from tests.settling.conftest import world  # noqa: F401


def test_an_enqueue_reaches_temporal_without_a_poll(make, url, world, monkeypatch):  # noqa: F811
    from saga.temporal import _relay

    class Temporal:
        """Our stand-in for the client."""

        started = asyncio.Queue()

        async def start_workflow(self, *_, static_summary, **options):
            self.started.put_nowait(static_summary)

    async def main():
        relay = asyncio.create_task(_relay.Relay(make([mail], lease=7200)._runtime, Temporal(), "saga").run())
        for id in "abc":  # more than the sweeps that it makes as it starts
            with engine.begin() as connection:
                app.saga(id).enqueue(connection, mail)
            assert await asyncio.wait_for(Temporal.started.get(), 45) == id
        relay.cancel()

    monkeypatch.setattr(_relay, "POLL", 3600.0)
    mail, engine = world.tool("mail"), create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    app = make([mail])
    asyncio.run(main())
    engine.dispose()
