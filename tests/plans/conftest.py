from tests.cli.conftest import saga_command
from tests.settling.conftest import children, world

__all__ = ["children", "saga_command", "world"]
