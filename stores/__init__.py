"""The journal, the outbox and leases, on PostgreSQL or SQLite. Of the modules here, only `once` is public."""
