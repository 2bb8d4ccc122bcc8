"""Conversations: a scripted model's turns, through the public `Turn` and its answer gate."""

from .mutants import MUTANTS
from .world import World

__all__ = ["MUTANTS", "World"]
