"""A real prefork worker, with Celery's default serializer."""

import subprocess
import sys
from pathlib import Path

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from saga import Aborted, Rejected
from tests.frameworks import celery_shop
from tests.settling.world import recovered, states


def test_the_soft_limit_and_our_errors_reach_the_caller(tmp_path):
    for name in ("queue", "results"):
        (tmp_path / name).mkdir()
    program = "import sys; from tests.frameworks.celery_shop import serve; serve(sys.argv[1])"
    worker = subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2])
    app, (world, coordinator) = celery_shop.application(tmp_path), celery_shop.shop(tmp_path)

    def order(*args, **options):
        app.send_task("order", args, **options).get(60, interval=0.05)

    try:
        with pytest.raises(Rejected, match=r"saga 'charge': charge .* had no effect: declined") as rejected:
            order("charge", "4242424242424242")
        operation = rejected.value.operation
        assert (rejected.value.reason, operation.state, operation.args) == ("declined", "failed", {"data": "***"})
        assert not any("42424242" in it.read_text() for it in (tmp_path / "results").iterdir())

        with pytest.raises(Aborted) as aborted:
            order("ship", {"to": "Oslo"})
        assert aborted.value.receipt == coordinator.receipt("ship")

        with pytest.raises(SoftTimeLimitExceeded):
            order("mail", None, soft_time_limit=1)
        assert world.of("mail", "request") == ["mail"]
        assert states(coordinator.receipt("mail")) == {"mail": "unknown"}
        recovered(coordinator, "mail", "committed")
        assert world.ledger == ["mail"]
    finally:
        worker.terminate()
        worker.wait(60)
        coordinator.close()
