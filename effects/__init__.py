"""Contracts and outcomes. Import the public names from `saga`."""
