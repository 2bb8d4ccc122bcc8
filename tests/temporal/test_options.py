import os

import pytest
from typer.testing import CliRunner

from saga._cli import app


@pytest.fixture(autouse=True)
def no_profile(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)


@pytest.mark.parametrize("typed", ["localhost:7233", " localhost ", "http://localhost:7233/", "grpc://LOCALHOST:7233"])
def test_an_address_is_read_as_people_type_it(typed):
    from saga.temporal._serving import configure

    assert configure(typed, None) == {"target_host": "localhost:7233", "namespace": "default"}


def test_the_sdks_variables_give_the_namespace_and_the_key(monkeypatch):
    from saga.temporal._serving import configure

    monkeypatch.setenv("TEMPORAL_NAMESPACE", "shop")
    monkeypatch.setenv("TEMPORAL_API_KEY", "k")
    config = configure("[::1]:7000", None)
    assert (config["target_host"], config["namespace"], config["api_key"]) == ("[::1]:7000", "shop", "k")
    assert config["tls"] and configure("localhost", "other")["namespace"] == "other"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--temporal", ""], "host and port"),
        (["--temporal", "7233"], "host and port"),
        (["--temporal", "localhost:port"], "host and port"),
        (["--temporal", "me:hunter2@localhost"], "TEMPORAL_API_KEY"),
        (["--task-queue", "payments"], "need --temporal"),
    ],
)
def test_options_that_cannot_be_used_are_refused_before_anything_starts(options, words):
    result = CliRunner().invoke(app, ["worker", "absent:coordinator", *options], catch_exceptions=False)
    assert result.exit_code == 2 and words in result.output and "hunter2" not in result.output
