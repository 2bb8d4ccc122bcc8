"""An application on the first release. It stops in the middle of a call, until it is told that it was migrated."""

import json
import sys
from pathlib import Path

import sqlalchemy as sa

import saga
from tests.settling.world import World

url, world = sys.argv[1], World(Path(sys.argv[2]))
wire, charge, mail = world.tool("wire", undo=True), world.tool("charge", undo=True), world.tool("mail", approval=True)
coordinator = saga.Coordinator(url, world.effects, background=False, lease=2)
engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))

with coordinator.saga("settled"):
    charge()
with coordinator.saga("due") as s:
    key = mail().key
    s.commit_later(600)
coordinator.approve(key, by="operator")


def wait_for_the_migration(call):
    print(saga.__file__, flush=True)
    input()


def in_flight():
    world.after["wire"] = wait_for_the_migration
    with coordinator.saga("in flight", resume_within=0.01):
        wire()
        charge()


def begin():
    with coordinator.saga():
        charge()


def enqueue():
    with engine.begin() as db:
        coordinator.enqueue(db, charge)


actions = {
    "a saga in flight": in_flight,
    "a new saga": begin,
    "enqueue": enqueue,
    "recover": coordinator.recover,
    "approvals": coordinator.approvals,
    "receipt": lambda: coordinator.receipt("settled"),
    "commit": lambda: coordinator.commit("due"),
    "deny": lambda: coordinator.deny(key, by="operator"),
    "prune": lambda: coordinator.prune(0),
    "erase": lambda: coordinator.erase("settled", by="operator"),
}
went_on = []
for name, action in actions.items():
    try:
        action()
        went_on.append(name)
    except (saga.StoreError, sa.exc.DBAPIError):
        pass
coordinator.close()
print(json.dumps(went_on))
