"""A stand-in application of ours that puts a secret wherever a journal can hold one, and a raw look at the journal."""

import base64
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import MetaData, NullPool, create_engine

from saga import Call, InvalidCall, Pending, Rejected, Retry, SagaError, Unresolved, effect
from saga.stores.urls import parse

SECRET = "Wilhelmina"  # every payload below has it


def has_secret(text):
    return SECRET.lower() in text.lower()


def raw(url):
    """Every cell of every table, and what the base64 in any of them stands for."""
    engine, tables = create_engine(parse(url), poolclass=NullPool), MetaData()
    with engine.connect() as connection:
        tables.reflect(connection)
        cells = [str(it) for table in tables.sorted_tables for row in connection.execute(table.select()) for it in row]
    assert {"saga_history", "saga_inbox", "saga_keys", "saga_places"} <= set(tables.tables)
    sealed = [base64.b64decode(it.partition(":")[2]) for it in cells if it.startswith("encrypted:")]
    return "\n".join([*cells, *map(repr, sealed)])


@dataclass
class Chart:
    id: str
    name: str


class Clinic:
    def __init__(self, sensitive=False):
        self.done, self.errors = [], []
        marked = {"sensitive": sensitive}

        @effect(read_only=True, reads="patient:{name}", **marked)
        def look_up(name: str) -> str:
            return f"{name} has asthma"

        @effect(key="admit:{name}", writes=["patient:{name}", "chart:{result.id}"], **marked)
        def admit(name: str, ward: int = 1) -> Chart:
            self.done.append(f"admit {name}")
            return Chart(f"chart-{name}", name)

        @admit.snapshot
        def last_stay(call: Call) -> str:
            return f"{call.args['name']} was here in May"

        @admit.compensate
        def discharge(call: Call, result: Chart) -> None:
            self.done.append(f"discharge {result.name}")

        @effect(stageable=False, wait=0, **marked)
        def order_test(name: str) -> str | Pending:
            return Pending(f"sample-{name}")

        @effect(stageable=False, wait=0, retry=Retry(attempts=1), **marked)
        def bill(name: str, error: str) -> str:
            raise {"refused": Rejected, "lost": ConnectionError, "bug": KeyError}[error](f"no {name.upper()!r} here")

        bill.compensate(lambda call, result: None)

        @effect(transactional=True, stageable=False, **marked)
        def file(name: str) -> str:
            return f"filed {name}"

        @effect(open_world=True, approval=True)
        def write_to(name: str) -> None:
            self.done.append(f"write to {name}")

        write_to.preview(lambda call: f"Dear {SECRET}")

        @effect(open_world=True, **marked)
        def remind(name: str) -> None:
            self.done.append(f"remind {name}")

        self.effects = [look_up, admit, order_test, bill, file, write_to, remind]
        vars(self).update({it.name: it for it in self.effects})

    def expect(self, kind, call, *args):
        try:
            call(*args)
        except kind as error:
            self.errors.append(error)
            return error
        raise AssertionError(f"it did not raise {kind}")

    def stay(self, coordinator):
        """Leaves the saga `stay` waiting for an approval, and returns the key to approve."""
        with coordinator.saga("stay", context={"who": SECRET}, touches=f"bed:{SECRET}") as s:
            self.expect(InvalidCall, self.admit, [SECRET])
            self.look_up(SECRET)
            chart = self.admit(SECRET)
            self.expect(SagaError, self.admit, SECRET, 2)
            self.expect(Rejected, self.bill, SECRET, "refused")
            self.file(SECRET)
            coordinator.report(s.start(self.order_test, SECRET).key, f"{SECRET} is negative")
            for error in ("lost", "bug"):
                key = self.expect(Unresolved, self.bill, SECRET, error).operation.key
                coordinator.resolve(key, f"billed {SECRET}", by="ops", why=f"I phoned {SECRET}")
            letter = self.write_to(chart.ref("name"))
            s.commit_later(3600)
        coordinator.recover()
        return letter.key

    def settle(self, coordinator, url, letter):
        """Approves it, and runs sagas of the other kinds. Returns the ids of all, which are settled."""
        coordinator.approve(letter, by="ops", why=f"{SECRET} asked for it")
        coordinator.recover()
        with suppress(RuntimeError), coordinator.saga("dropped") as s:
            with s.branch("first choice") as branch:
                self.admit(f"{SECRET} junior")
                branch.discard()
            raise RuntimeError(f"{SECRET} junior has left")
        with create_engine(parse(url), poolclass=NullPool).begin() as connection:
            coordinator.saga("reminder").enqueue(connection, self.remind, SECRET)
        coordinator.recover()
        with coordinator.saga("model") as s:
            s.invoke("remind", {"name": [SECRET]}, "call_1")
            s.invoke("remind", {"name": SECRET}, "call_2")
        ids = ["stay", "dropped", "reminder", "model"]
        assert [coordinator.receipt(id).state for id in ids] == ["committed", "aborted", "committed", "committed"]
        assert self.done == [
            f"admit {SECRET}",
            f"write to {SECRET}",
            f"admit {SECRET} junior",
            f"discharge {SECRET} junior",
            *[f"remind {SECRET}"] * 2,
        ]
        return ids

    def run(self, coordinator, url):
        return self.settle(coordinator, url, self.stay(coordinator))
