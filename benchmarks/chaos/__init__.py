"""Sagas in several processes, on a PostgreSQL cluster of their own, while the processes and the cluster are broken.

`plans` draws the work from a seed, `contracts` declares its effects, `caller` is one process that runs it, `fleet` and
`faults` keep and break those processes, `run` puts them together, and `judge` reads the outside ledger.
"""
