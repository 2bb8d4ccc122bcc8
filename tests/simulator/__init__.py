"""A seeded simulator: the real engine and the real SQLite store, in virtual time, judged by a ledger.

    python -m tests.simulator --schedules 1000
    python -m tests.simulator --seed 17 --schedules 1 --trace

`contracts` and `plans` draw what runs, `callers` and `process` drive it, and `faults` decides what goes wrong.
`service` and `people` stand in for the outside world. `ledger`, `checks` and `isolation` hold the sagas to its record.
Each package here is a further kind of schedule: see `kinds`.
"""
