"""examples/order_service under real gunicorn and `saga worker`, judged by the provider's ledger and its own tables."""

import hmac
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest

from benchmarks import postgres
from tests.applications.deployment import SECRET, SERVICE, Deployment, until


@pytest.fixture(scope="module")
def deployment(postgres_server, tmp_path_factory):
    with postgres.fresh_database(postgres_server) as url, Deployment(url, tmp_path_factory.mktemp("logs")) as shop:
        shop.start()
        shop.gunicorn, shop.worker = shop.start_gunicorn("--workers", "2", "--preload"), shop.start_worker()
        yield shop


@pytest.fixture
def shop(deployment):
    yield deployment
    for hold in deployment.network.holds:
        hold.released.set()


@pytest.fixture
def clients():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


def keys(count):
    return [str(uuid4()) for _ in range(count)]


def answer(shop, key, **order):
    """Repeat an order, as a client does, until the answer is final."""
    (reply,) = until(lambda: [it for it in [shop.post_order(key, **order)] if it.status_code != 202], "an answer")
    return reply


def settle(shop, key, status):
    (charge,) = until(lambda: shop.ledger(key), "the charge")
    assert shop.provider.post(f"/charges/{charge['id']}/{status}").json() == {"webhook": 204}


def approval_of(shop, key):
    return until(lambda: shop.approvals().get(key), "the request for approval")


def assert_ends(shop, expected):
    """`expected` has each order's status, and the status and the number of refunds of each of its charges."""
    until(lambda: all(shop.status(key) in ("confirmed", "cancelled") for key in expected), "the orders to end")
    ended = {key: [shop.status(key), *((it["status"], it["refunds"]) for it in shop.ledger(key))] for key in expected}
    assert ended == expected
    assert shop.discrepancies() == []


PAID, REFUNDED = ["confirmed", ("succeeded", 0)], ["cancelled", ("succeeded", 1)]
DECLINED, NEVER_CHARGED = ["cancelled", ("declined", 0)], ["cancelled"]


def test_autogenerate_finds_nothing_to_change_beside_the_journal(shop, tmp_path):
    assert shop.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename LIKE 'saga%%'")
    copy = shutil.copytree(SERVICE, tmp_path / "service")
    shop.run("alembic", "revision", "--autogenerate", "--rev-id", "0002", "-m", "nothing", cwd=copy)
    migration = (copy / "migrations/versions/0002_nothing.py").read_text()
    assert "down_revision = '0001'" in migration
    assert "op." not in migration


def test_repeats_of_an_order_get_one_answer_and_make_one_charge(shop, clients):
    paid, declined, too_many = keys(3)
    orders = {paid: {"quantity": 2}, declined: {"card": "declined"}, too_many: {"quantity": 100}}
    sent = {key: [clients.submit(answer, shop, key, **order) for _ in range(4)] for key, order in orders.items()}
    replies = {key: answer(shop, key, **order) for key, order in orders.items()}
    for key, repeats in sent.items():
        assert [repeat.result().json() for repeat in repeats] == [replies[key].json()] * 4
    told = [(reply.status_code, reply.json()["status"]) for reply in replies.values()]
    assert told == [(200, "confirmed"), (409, "cancelled"), (409, "cancelled")]
    assert "Stock: not done (only " in replies[too_many].json()["receipt"]

    assert shop.post_order(paid, quantity=3).status_code == 422
    assert shop.web.get(f"/orders/{paid}").json() == {"id": paid, "status": "confirmed", "cents": 1800}
    assert_ends(shop, {paid: PAID, declined: DECLINED, too_many: NEVER_CHARGED})


@pytest.mark.parametrize("order", [{"sku": "sofa"}, {"quantity": 0}, {"card": "\0"}, {"key": "7"}], ids=str)
def test_a_bad_order_leaves_nothing(shop, order):
    counts = "SELECT (SELECT count(*) FROM orders) AS orders, (SELECT count(*) FROM saga_status) AS sagas"
    before = shop.rows(counts)
    assert shop.post_order(**{"key": str(uuid4()), **order}).status_code == 422
    assert shop.rows(counts) == before


def test_a_pending_payment_is_settled_by_a_signed_webhook(shop, clients):
    paid, declined, early = keys(3)
    reply_to_early = shop.network.hold("reply", early)
    for reply in clients.map(lambda key: shop.post_order(key, card="slow"), (paid, declined, early)):
        assert reply.status_code == 202

    (charge,) = until(lambda: shop.ledger(declined), "the charge")
    event = {"id": charge["id"], "reference": charge["reference"], "status": "succeeded"}
    for headers in ({}, {"Signature": "0" * 64}):
        assert shop.web.post("/webhooks/payments", json=event, headers=headers).status_code == 401
    body = json.dumps(event | {"reference": "another shop's"}).encode()
    signed = {"Content-Type": "application/json", "Signature": hmac.new(SECRET.encode(), body, "sha256").hexdigest()}
    assert shop.web.post("/webhooks/payments", content=body, headers=signed).status_code == 204

    settle(shop, early, "succeeded")
    reply_to_early.released.set()
    for _ in range(2):
        settle(shop, paid, "succeeded")
        settle(shop, declined, "declined")
        assert_ends(shop, {paid: PAID, declined: DECLINED, early: PAID})


def test_a_large_order_waits_for_the_manager(shop, clients):
    approved, denied = keys(2)
    for key in (approved, denied):
        clients.submit(shop.post_order, key, sku="desk")
    yes, no = approval_of(shop, approved), approval_of(shop, denied)
    for headers in ({}, {"Authorization": "Bearer another"}):
        assert shop.web.get("/approvals", headers=headers).status_code == 401
        assert shop.web.post(f"/approvals/{no}/approve", headers=headers).status_code == 401
    assert [shop.status(approved), shop.status(denied)] == ["pending"] * 2

    assert [shop.decide(yes, "approve").status_code, shop.decide(no, "deny").status_code] == [204, 204]
    assert_ends(shop, {approved: PAID, denied: REFUNDED})
    assert [answer(shop, key, sku="desk").status_code for key in (approved, denied)] == [200, 409]
    too_late = [shop.decide(yes, "deny"), shop.decide(no, "approve"), shop.decide("unheard-of", "approve")]
    assert [reply.status_code for reply in too_late] == [409, 409, 404]
    assert shop.approvals() == {}


def test_the_saga_worker_is_killed_with_an_order_at_each_step(shop, clients):
    confirming, refunding, unsent, charged, declined, pending, reserving, queued, called_off = keys(9)
    for key in (confirming, refunding):
        clients.submit(shop.post_order, key, sku="desk")
    yes, no = approval_of(shop, confirming), approval_of(shop, refunding)
    refund = f"{shop.ledger(refunding)[0]['id']}/refunds"
    holds = [shop.network.hold("request", unsent)]
    holds += [shop.network.hold("reply", text) for text in (refund, charged, declined, pending)]

    shop.decide(no, "deny")
    for key, card in {unsent: "visa", charged: "visa", declined: "declined", pending: "slow"}.items():
        clients.submit(shop.post_order, key, card=card)
    until(lambda: all(hold.reached.is_set() for hold in holds), "the calls to the provider")
    with (
        shop.locked("SELECT FROM orders WHERE id = %s FOR UPDATE", confirming) as confirmation_waits,
        shop.locked("SELECT FROM products WHERE sku = 'mug' FOR NO KEY UPDATE") as reservation_waits,
    ):
        shop.decide(yes, "approve")
        clients.submit(shop.post_order, reserving)
        until(lambda: confirmation_waits() and reservation_waits(), "the transactional effects")
        shop.kill(shop.worker)

    for key in (queued, called_off):
        clients.submit(shop.post_order, key)
    until(lambda: shop.status(queued) and shop.status(called_off), "orders to be taken with no worker")
    shop.run("saga", "abort", f"order-{called_off}", "--by", "support", "--why", "a call", "--database", shop.url)
    settle(shop, pending, "succeeded")
    assert [len(shop.ledger(key)) for key in (unsent, charged, declined, reserving)] == [0, 1, 1, 0]
    assert {shop.status(key) for key in (confirming, refunding, unsent, charged, reserving)} == {"pending"}

    shop.worker = shop.start_worker()
    expected = dict.fromkeys((confirming, unsent, charged, pending, reserving, queued), PAID)
    expected |= {refunding: REFUNDED, declined: DECLINED, called_off: NEVER_CHARGED}
    assert_ends(shop, expected)

    holds[0].released.set()  # the dead worker's request arrives after all
    until(lambda: sum(unsent in request for request in shop.network.requests) == 2, "the late request")
    assert_ends(shop, expected)


@pytest.mark.parametrize("preload", [True, False], ids=["preloaded", "not preloaded"])
def test_gunicorns_workers_are_killed_before_and_after_an_order_commits(shop, clients, preload):
    if not preload:
        shop.kill(shop.gunicorn)
        shop.gunicorn = shop.start_gunicorn("--workers", "1")
    committed, uncommitted = keys(2)
    reply = shop.network.hold("reply", committed)
    clients.submit(shop.post_order, committed)
    until(reply.reached.is_set, "the charge")
    with shop.locked("LOCK TABLE orders IN SHARE MODE") as insert_waits:  # the handler enqueues, and then inserts
        request = clients.submit(shop.post_order, uncommitted)
        until(insert_waits, "the order's insert")
        shop.kill_workers_of(shop.gunicorn)
        assert isinstance(request.exception(), httpx.TransportError)

    reply.released.set()
    assert_ends(shop, {committed: PAID})  # its client has not come back
    assert (shop.status(uncommitted), shop.ledger(uncommitted)) == (None, [])
    assert not shop.rows("SELECT id FROM saga_status WHERE id = %s", f"order-{uncommitted}")

    assert [answer(shop, key).status_code for key in (committed, uncommitted)] == [200, 200]
    assert_ends(shop, {committed: PAID, uncommitted: PAID})
