"""Schedules with transactional effects, physical backout and `enqueue`, mixed with outside effects.

The engine, its `Transaction` and the SQL of the token and the outbox are real. Below them, `database` is our stand-in
for a server that keeps many transactions open at once. `table` turns the application's committed rows into entries of
the service's ledger, so that every plain check applies to them, and `checks` adds those about transactions.
"""

from .mutants import MUTANTS
from .world import World

__all__ = ["MUTANTS", "World"]
