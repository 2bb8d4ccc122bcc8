"""Replay recorded agent runs against a failing service, through a retry loop and through sagas."""
