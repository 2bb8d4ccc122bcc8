"""Commit, abort, ownership and recovery, judged by what the services recorded."""
