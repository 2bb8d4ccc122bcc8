"""A caller's block: enters it, matches each call to an operation, branches, and leaves."""
