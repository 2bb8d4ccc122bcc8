from tests.settling.conftest import children, world

__all__ = ["children", "world"]
