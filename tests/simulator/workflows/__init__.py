"""Workflows, run by callers or enqueued, through crashes and rolling deploys."""

from .mutants import MUTANTS
from .world import World

__all__ = ["MUTANTS", "World"]
