"""The files of docs/applications.md in a real Django project, with a real `saga worker`, on PostgreSQL."""

import os
import subprocess
import sys
from contextlib import ExitStack

import psycopg
from sqlalchemy import make_url

from tests.applications.deployment import until
from tests.test_docs import blocks_of, read

MODELS = """
import threading
from django.db import models
from django.db.backends.signals import connection_created
from django.dispatch import receiver

@receiver(connection_created)
def note_its_close(connection, **_):
    def close():
        type(connection).close(connection)
        with open("closed", "a") as file:
            file.write("closed\\n")

    if threading.current_thread() is not threading.main_thread():
        connection.close = close

class Order(models.Model):
    item = models.TextField()
    shipped = models.BooleanField(default=False)
"""

SETTINGS = """
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "urls"
SECRET_KEY = "for tests"
"""

URLS = """
from django.urls import path
from shop.views import place_order

urlpatterns = [path("orders", place_order)]
"""

# Posts each line of its input to the view. The request for "nothing" is rolled back, as by ATOMIC_REQUESTS.
WEB = """
import sys
import django
django.setup()
from django.core.management import call_command
from django.db import transaction
from django.test import RequestFactory
from shop.views import place_order

call_command("migrate", run_syncdb=True, verbosity=0)
for item in map(str.strip, sys.stdin):
    with transaction.atomic():
        response = place_order(RequestFactory().post("/", {"item": item}))
        transaction.set_rollback(item == "nothing")
    print(response.status_code, flush=True)
"""


def write_project(folder, url):
    parts = make_url(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database, "USER": parts.username}
    database |= {"PASSWORD": parts.password, "HOST": parts.host, "PORT": parts.port}
    page = {block.marks.get("file"): block.code for block in blocks_of(read("docs/applications.md"))}
    files = {"shop/__init__.py": "", "shop/models.py": MODELS, "saga_worker.py": page["saga_worker.py"]}
    files |= {"web.py": WEB, "closed": ""}
    files |= {f"shop/{name}": page[name] for name in ("views.py", "sagas.py", "tests.py")}
    files["urls.py"] = URLS
    files["settings.py"] = f"{SETTINGS}DATABASES = {{'default': {database!r}}}\n"
    (folder / "shop").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)


def test_a_worker_ships_the_orders_that_commit_and_closes_its_connections(postgres_url, tmp_path):
    write_project(tmp_path, postgres_url)
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}

    with ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=environment, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def order(item):
            print(item, file=web.stdin, flush=True)
            assert web.stdout.readline() == "202\n"

        def rows(query):
            return database.execute(query).fetchall()

        database = stack.enter_context(psycopg.connect(postgres_url, autocommit=True))
        web = start("web.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        start("-m", "saga", "worker", "saga_worker:coordinator")
        for item in ("mug", "nothing", "desk"):
            order(item)
        until(lambda: not rows("SELECT id FROM saga_status WHERE state <> 'committed'"), "the worker")

        assert rows("SELECT id, item, shipped FROM shop_order ORDER BY id") == [(1, "mug", True), (3, "desk", True)]
        assert rows("SELECT id FROM saga_status ORDER BY id") == [("order-1",), ("order-3",)]
        assert (tmp_path / "closed").read_text() == "closed\n" * 2  # as after a request, since CONN_MAX_AGE is 0


def test_the_documented_tests_pass_under_djangos_runner_and_leave_the_real_database_alone(postgres_url, tmp_path):
    write_project(tmp_path, postgres_url)
    command = [sys.executable, "-m", "django", "test", "--settings=settings", "--noinput"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "Ran 2 tests" in ran.stderr
    with psycopg.connect(postgres_url) as database:
        assert not database.execute("SELECT FROM pg_tables WHERE tablename ~ 'saga|shop'").fetchall()
