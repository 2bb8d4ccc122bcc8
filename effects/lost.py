"""A stand-in for a value that is gone, for code that may or may not need it."""

from typing import NoReturn

from .outcomes import Unknown


class Lost:
    """Any use of it raises. `None` in its place could make an undo do nothing, or a write drop its condition."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return "<a lost value>"

    def _refuse(self, *_: object) -> NoReturn:
        raise Unknown(self._why)

    __getattr__ = __getitem__ = __iter__ = __bool__ = __str__ = __format__ = __eq__ = __hash__ = __index__ = _refuse
