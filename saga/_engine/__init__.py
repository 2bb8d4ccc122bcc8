"""Procedures that carry out the rules. Each is a generator of `steps`, so one copy serves every driver."""
