"""The rules, with no clock and no I/O: a saga's state, how events change it, and what to do next."""
