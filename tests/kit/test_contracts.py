"""`check_contract` against two emulators that break promises, and against our stand-in for each way of doing so."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import uuid4

import pytest

from saga import Absent, Call, Pending, Rejected, SagaError, effect
from saga.testing import BrokenContract, Clock, check_contract
from tests.ready_made.services import aws_client, stripe_client

from .shop import Shop, declare


def statuses(tool, arguments, **options):
    try:
        report = check_contract(tool, arguments, **{"save": None, **options})
    except BrokenContract as broken:
        report = broken.report
        assert report.disproved
    else:
        assert not report.disproved
    return {name: it.status for name, it in report.found.items()}


def test_moto_ignores_client_tokens(moto_url, aws_environment):
    from saga.effects.aws import Instances

    client, name = aws_client("ec2", moto_url), uuid4().hex

    def running():
        filters = [{"Name": "tag:Name", "Values": [name]}, {"Name": "instance-state-name", "Values": ["running"]}]
        return len(client.describe_instances(Filters=filters)["Reservations"])

    arguments = {"image": "ami-12345678", "instance_type": "t3.micro", "tags": {"Name": name}}
    with pytest.raises(BrokenContract, match="after one call 1, after two 2") as broken:
        check_contract(Instances(client).launch, arguments, observe=running, save=None)
    assert {name: it.status for name, it in broken.value.report.found.items() if it.status != "tested"} == {
        "idempotent": "disproved"
    }


def test_localstripe_refunds_twice(localstripe_url):
    api, made = stripe_client(localstripe_url).v1, []
    details = {"number": "4242424242424242", "exp_month": 12, "exp_year": 2099, "cvc": "123"}
    card = api.payment_methods.create({"type": "card", "card": details}).id

    @effect
    def charge(cents: int) -> str:
        made.append(api.charges.create({"amount": cents, "currency": "usd", "source": card}).id)
        return made[-1]

    @charge.compensate(idempotent=True)
    def refund(call: Call, result: str) -> None:
        api.refunds.create({"charge": result, "amount": call.args["cents"]}, {"idempotency_key": call.key})

    def balance():
        return sum(it.amount - it.amount_refunded for it in map(api.charges.retrieve, made))

    with pytest.raises(BrokenContract, match="after one call 0, after two -900") as broken:
        check_contract(charge, {"cents": 900}, observe=balance, save=None)
    assert broken.value.report.disproved == ["undo.idempotent"]


@pytest.mark.parametrize(
    ("service", "disproved"),
    [
        ({"lag": 59.9}, []),
        ({"lag": 61}, ["settles_within"]),
        ({"keys": False}, ["idempotent"]),
        ({"refund_keys": False}, ["undo.idempotent"]),
        ({"find": lambda key: True}, ["probe", "settles_within"]),
        ({"find": lambda key: False}, ["probe", "settles_within"]),
    ],
)
def test_each_broken_promise_is_told_from_the_others(service, disproved):
    shop, (charge, _, _) = Shop(Clock()), declare(settles_within=60)
    vars(shop).update(service)
    found = statuses(charge, {"cents": 900}, observe=lambda: shop.balance, deps=shop, clock=shop.clock)
    promises = ["idempotent", "probe", "settles_within", "undo", "undo.idempotent"]
    assert found == {name: "disproved" if name in disproved else "tested" for name in promises}


@pytest.mark.parametrize("restores", [True, False])
def test_an_undo_must_bring_back_what_its_snapshot_read(restores):
    profile = {"name": "Ada"}

    @effect
    async def rename(name: str) -> None:
        profile["name"] = name

    rename.snapshot(lambda call: profile["name"])
    rename.compensate(lambda call: profile.update(name=call.before if restores else ""))
    found = statuses(rename, {"name": "Grace"}, observe=lambda: profile, clock=Clock())
    assert found == {"undo": "tested" if restores else "disproved"}


@pytest.mark.parametrize("remembers", [True, False])
def test_a_key_must_outlive_the_undo(remembers):
    rooms, seen = {}, set()

    @effect(idempotent=True)
    def book(call: Call) -> None:
        if call.key not in (seen if remembers else rooms):
            rooms[call.key] = "booked"
            seen.add(call.key)

    book.compensate(lambda call: rooms.clear())
    found = statuses(book, {}, observe=rooms.copy, clock=Clock())
    assert (found, rooms) == ({"idempotent": "tested" if remembers else "disproved", "undo": "tested"}, {})


def test_a_duplicate_that_is_slow_to_show_is_seen():
    clock, queue = Clock(), []

    @effect(idempotent=True)
    def submit(call: Call) -> str | Pending:
        queue.append((call.key, clock() + 5))
        return Pending()

    @submit.probe
    def poll(call: Call) -> str | Pending | Absent:
        times = [at for key, at in queue if key == call.key]
        return Absent() if not times else "done" if times[0] <= clock() else Pending()

    found = statuses(submit, {}, observe=lambda: sum(at <= clock() for _, at in queue), clock=clock)
    assert found == {"idempotent": "disproved", "probe": "tested"}


def test_a_confirm_that_refuses_its_own_repeat_is_not_idempotent():
    holds = {}

    @effect(idempotent=True)
    def hold(call: Call) -> str:
        holds.setdefault(call.key, "held")
        return call.key

    @hold.confirm(idempotent=True)
    def capture(call: Call, result: str) -> None:
        if holds[result] == "captured":
            raise Rejected("already captured")
        holds[result] = "captured"

    found = statuses(hold, dict, observe=lambda: holds, clock=Clock())
    assert found == {"idempotent": "tested", "confirm.idempotent": "disproved"}


def test_a_test_that_could_not_fail_is_refused_and_saves_nothing(tmp_path):
    shop, (charge, refund, _) = Shop(Clock()), declare()
    options = {"observe": lambda: shop.balance, "deps": shop, "clock": shop.clock, "save": tmp_path / "it.json"}
    for tool, arguments, changes, complaint in [
        (charge, {"cents": 900}, {"observe": lambda: 0}, r"observe\(\) still returns 0"),
        (charge, {"cents": 900}, {"observe": object}, "a value that == compares"),
        (charge, {"cents": 900}, {"observe": uuid4}, "changes by itself"),
        (charge, {"cents": 900}, {"deps": None}, "it did not succeed: AttributeError"),
        (charge, {"cent": 900}, {}, "has no argument 'cent'"),
        (refund, {}, {}, "is tested with its effect"),
        (effect(lambda: None), {}, {}, "makes no promise"),
    ]:
        with pytest.raises((SagaError, ValueError, TypeError), match=complaint):
            check_contract(tool, arguments, **options | changes)
    assert not list(tmp_path.iterdir())


APP = """
from saga import Call, Coordinator, effect

@effect(idempotent=3600)
def charge(call: Call, cents: int) -> str:
    return call.deps.charge(call.key, cents)

@charge.compensate(idempotent=True)
def refund(call: Call, result: str) -> None:
    call.deps.refund(call.key)

coordinator = Coordinator(effects=[charge], background=False)
"""


def test_saga_check_tells_tested_from_declared_and_disproved(saga_command):
    def put_to(**service):
        shop, charge = Shop(Clock(), **service), runpy.run_path("app.py")["charge"]
        statuses(charge, {"cents": 900}, observe=lambda: shop.balance, deps=shop, save="saga-contracts.json")

    def check(*words):
        done = saga_command("check", "app:coordinator", "--json", *words)
        (charge,) = json.loads(done.stdout)["effects"]
        found = {name: it["status"] for name, it in charge["promises"].items()}
        return done.exit_code, set(found.values()), charge["anomalies"]["A4"]["excluded"]

    Path("app.py").write_text(APP)
    assert (check(), check("--require-tested")[0]) == ((0, {"declared"}, True), 1)
    put_to()
    assert check("--require-tested") == (0, {"tested"}, True)
    put_to(refund_keys=False)
    assert check() == (1, {"tested", "disproved"}, False)
    assert "DISPROVED: a re-send with the same key takes effect" in saga_command("check", "app:coordinator").stdout

    saved = Path("saga-contracts.json")
    saved.write_text(saved.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert check()[0] == 1
    for name, old, new in [("longer", "3600", "7200"), ("edited", "refund(call.key)", "refund(result)")]:
        Path(f"{name}.py").write_text(APP.replace(old, new))
        done = saga_command("check", f"{name}:coordinator")
        assert (done.exit_code, done.stdout.count("only declared: the contract has changed")) == (0, 3)
    for text, words, cause in [
        ("<<<<<<< HEAD", (), "(line 1). Mend it"),
        ('{"charge": []}', (), "is not a file of check_contract's results"),
        ("", ("--results", "other.json"), "there is no file other.json"),
    ]:
        saved.write_text(text)
        done = saga_command("check", "app:coordinator", *words)
        assert (done.exit_code, cause in done.stderr) == (2, True)


def test_tests_side_by_side_keep_each_others_results(tmp_path):
    def put(n):
        seen = set()
        tool = effect(partial(lambda seen, call: seen.add(call.key), seen), name=f"e{n}", idempotent=True)
        check_contract(tool, {}, observe=lambda: seen, clock=Clock(), save=tmp_path / "new" / "it.json")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put, range(8)))
    assert len(json.loads((tmp_path / "new" / "it.json").read_text())) == 8
