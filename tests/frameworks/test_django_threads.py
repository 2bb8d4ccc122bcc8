"""`sync_to_async` and `atomic()` around sagas, in real Django on PostgreSQL. One process runs all the cases."""

import json
import subprocess
import sys
from pathlib import Path


def test_calls_find_a_thread_and_their_callers_transaction(postgres_url, tmp_path):
    command = [sys.executable, "-m", "tests.frameworks.django_threads", postgres_url, f"sqlite:///{tmp_path}/saga"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    outcomes = json.loads(ran.stdout)
    failures = [f"{name}: {why}" for name, why in outcomes.items() if why]
    assert outcomes
    assert not failures, "\n".join([*failures, ran.stderr])
