import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("extra", "package"), [("http", "httpx"), ("stripe", "stripe"), ("aws", "botocore")])
def test_a_missing_client_names_its_extra(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"saga.effects.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'staged-saga\[{extra}\]'"):
        importlib.import_module(f"saga.effects.{extra}")


@pytest.mark.parametrize("folder", [".", "saga"])
def test_in_a_checkout_their_names_shadow_nothing(folder):
    """The folder effects/ is a package, so nothing puts it on the path."""
    script = (
        "import importlib.util as u; print(*(u.find_spec(it).origin for it in ('http', 'email', 'stripe')), sep='\\n')"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / folder, text=True).splitlines()
    assert [Path(file).name for file in found] == ["__init__.py"] * 3
    assert ROOT / "effects" not in {Path(entry).resolve() for entry in sys.path}


def test_each_can_be_offered_to_a_model_and_is_safe_after_a_lost_reply(make, tmp_path):
    from saga.effects import aws, email, files, profiles, stripe

    (tmp_path / "root").mkdir()
    sets = files.Workspace(tmp_path / "root"), stripe.Payments(lambda call: None), aws.Instances(lambda call: None)
    effects = [effect for it in sets for effect in it.effects]
    tools = make([*effects, email.sender(lambda call: None)]).tools("anthropic")
    assert all(tool["description"] and "call" not in tool["input_schema"]["properties"] for tool in tools[:12])
    assert tools[11]["input_schema"]["required"] == ["to", "subject", "body"]
    assert all("unknown-safe" in profiles.assess(effect._contract).profiles for effect in effects)
