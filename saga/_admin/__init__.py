"""Verdicts, approvals, requests to abort, audits and retention. None of them needs a saga's lease."""
