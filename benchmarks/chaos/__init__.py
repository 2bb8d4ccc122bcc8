"""Sagas in several processes, on a PostgreSQL primary and standby, while the processes and the servers are broken.

`plans` draws the work from a seed, `contracts` declares its effects, `caller` is one process that runs it, `fleet`
and `servers` keep the processes and the database, `faults` breaks them, `run` puts them together,
and `judge` reads the outside ledger.
"""
