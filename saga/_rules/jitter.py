"""Jitter that comes from a key, so that every process plans alike."""

import zlib


def jitter(key: str, count: int) -> float:
    """From 0.5 up to 1."""
    return 0.5 + zlib.crc32(f"{key}/{count}".encode()) / 2**33
