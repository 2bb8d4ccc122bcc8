"""Benchmarks, and the services they share with the tests."""
