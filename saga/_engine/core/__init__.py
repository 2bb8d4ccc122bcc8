"""Owns one saga: its lease, its recorded events, its inbox and its locks."""
