"""The journal, the outbox and leases, on PostgreSQL or SQLite."""

from .errors import StoreError

__all__ = ["StoreError"]
