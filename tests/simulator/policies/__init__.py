"""Plain plans under checks, labels and approval predicates, in processes that may lack a check."""

from .mutants import MUTANTS
from .world import World

__all__ = ["MUTANTS", "World"]
