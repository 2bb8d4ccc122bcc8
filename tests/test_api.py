"""The public surface is what docs/api.md lists. A name that is added there must be kept."""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def rows():
    """Each row's module, names and members. An empty module is that of the row above."""
    module = None
    for line in (ROOT / "docs/api.md").read_text(encoding="utf-8").splitlines():
        cells = [re.findall(r"`([\w.]+)`", cell) for cell in line.split("|")[1:-1]]
        if len(cells) == 4 and cells[1]:
            (module,) = cells[0] or [module]
            yield module, cells[1], set(cells[2])


def exported():
    """Read from the source, since the integrations are slow to import."""
    found = {}
    for path in (path for folder in ("saga", "effects", "stores") for path in (ROOT / folder).rglob("*.py")):
        if names := re.search(r"^__all__ = (\[.*?\])", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
            parts = path.relative_to(ROOT).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            found[module if parts[0] == "saga" else f"saga.{module}"] = sorted(ast.literal_eval(names[1]))
    return found


def members(cls):
    """Those that it or an internal base defines. A public base has its own row."""
    found = set()
    for base in cls.__mro__:
        if base is not cls and (not base.__module__.startswith("saga") or base.__name__ == "Coordinator"):
            break
        source = inspect.getsource(base)
        targets = (it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.Attribute))
        found |= {it.attr for it in targets if isinstance(it.ctx, ast.Store) and ast.unparse(it.value) == "self"}
        found |= {*vars(base), *inspect.get_annotations(base)}
    inherited = dir(cls.__base__) if cls.__name__ == "TestCoordinator" else ()
    inherited = dir(Exception) if issubclass(cls, Exception) else inherited
    return {name for name in found if not name.startswith("_") and name not in inherited}


def test_the_names_exported_are_those_listed():
    listed = defaultdict(list)
    for module, names, _ in rows():
        listed[module] += names
    assert exported() == {module: sorted(names) for module, names in listed.items()}


@pytest.mark.parametrize("name", ["saga", "saga.testing", "saga.stores.once", "saga.effects.files"])
def test_the_members_of_the_core_classes_are_those_listed(name):
    module = importlib.import_module(name)
    for names, listed in (row[1:] for row in rows() if row[0] == name):
        classes = filter(inspect.isclass, (getattr(module, it) for it in names))
        assert {member for cls in classes for member in members(cls)} == listed, names
