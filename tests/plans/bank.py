"""Our stand-in for a bank with no locking of its own. Its ledger is a file, so it outlives any process."""

import asyncio
import threading
from concurrent.futures import Future

from sqlalchemy import func, select

from saga import Call, effect
from saga.stores.schema import lock_rows
from tests.settling.world import QUICK, World, until


class Bank(World):
    """An account starts at 100, and its balance is the last one that was put. Requests are named `put a`."""

    def __reduce__(self):
        return Bank, (self.path,)

    def balance(self, account):
        puts = (row["data"] for row in reversed(self.rows("landed")) if row["name"].endswith(f"put {account}"))
        return next(puts, 100)

    def tools(self, *, resources=True, **options):
        names = "account:{account}" if resources else None

        @effect(read_only=True, reads=names, **options)
        def get(account: str) -> int:
            return self.balance(account)

        @effect(idempotent=True, writes=names, retry=QUICK, **options)
        def put(call: Call, account: str, balance: int) -> None:
            self.serve(f"put {account}", call, balance, keeps_keys=True)

        @put.snapshot
        def before(call: Call) -> int:
            return self.balance(call.args["account"])

        @put.compensate(idempotent=True, retry=QUICK)
        def put_back(call: Call, result: None) -> None:
            self.serve(f"undo put {call.args['account']}", call, call.before, keeps_keys=True)

        self.effects += [get, put]
        return get, put


def rows(coordinator, *conditions):
    with coordinator._runtime.store.connection() as connection:
        return connection.scalar(select(func.count()).select_from(lock_rows).where(*conditions))


def until_waiting(coordinator, saga_id, mode="write", count=1):
    """Wait until a saga has asked for this many turns, or with `await`, waits for this many sagas."""
    stored = until(lambda: coordinator._runtime.store.load(saga_id))
    ours = lock_rows.c.uid == stored.uid, lock_rows.c.mode == mode
    until(lambda: rows(coordinator, *ours) >= count and rows(coordinator, *ours, lock_rows.c.waiting))


def beside(function, *args):
    """Run it on a thread of its own, outside any saga."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def soon(condition):
    return await asyncio.to_thread(until, condition)
