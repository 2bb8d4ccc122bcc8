"""Real Django on PostgreSQL, whose server drops the connections of a worker's threads."""

import subprocess
import sys
from pathlib import Path


def test_workers_survive_dropped_connections_and_a_requests_transaction_is_left_alone(postgres_url, tmp_path):
    command = [sys.executable, "-m", "tests.frameworks.django_shop", postgres_url, f"sqlite:///{tmp_path}/saga"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
