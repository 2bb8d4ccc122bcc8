"""A Celery application whose broker and results are folders. Its service is the stand-in `World`."""

import os
import time
from pathlib import Path

from celery import Celery

from saga import Coordinator, Rejected
from tests.settling.world import World, raises


def application(folder):
    app = Celery("shop", broker="filesystem://", backend=f"file://{folder}/results", set_as_current=False)
    queue = str(folder / "queue")
    options = {"data_folder_in": queue, "data_folder_out": queue, "control_folder": str(folder / "control")}
    app.conf.update(broker_transport_options=options | {"polling_interval": 0.05}, worker_enable_remote_control=False)
    return app


def shop(folder):
    world = World(folder / "ledger")
    world.tool("mail", idempotent=True)
    world.tool("charge", stageable=False, sensitive="data")
    world.tool("ship")
    return world, Coordinator(f"sqlite:///{folder}/saga.db", world.effects, background=False)


def serve(folder):
    app, (world, coordinator) = application(Path(folder)), shop(Path(folder))
    world.after["mail"] = lambda call: time.sleep(600)
    world.before["charge"] = world.before["ship"] = raises(Rejected("declined"))

    @app.task(name="order")
    def order(name, data):
        with coordinator.saga(name) as s:
            s.call(next(it for it in world.effects if it.name == name), data)

    log = os.path.join(folder, "celery.log")
    app.worker_main(["-q", "worker", "-P", "prefork", "-c", "1", "--without-mingle", "--without-gossip", "-f", log])
