"""Adapters for agent frameworks. Each needs the extra of its name, and is imported only when used."""

from ._run import Withheld

__all__ = ["Withheld"]
