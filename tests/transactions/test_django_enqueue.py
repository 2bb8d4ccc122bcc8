"""`enqueue` on Django's connection commits and rolls back with `atomic()`."""

import json
import subprocess
import sys
from pathlib import Path


def test_it_follows_atomic_blocks_and_refuses_another_database(shop, url, tmp_path, request):
    other = request.getfixturevalue("postgres_server") if url.startswith("post") else f"sqlite:///{tmp_path}/other.db"
    program = Path(__file__).with_name("django_orders.py")
    done = subprocess.run([sys.executable, program, url, other], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kept = ["100% café", "by alias", "outside"]
    assert (json.loads(done.stdout), shop.entries) == ([kept, ["TypeError", "TransactionManagementError"]], kept)
