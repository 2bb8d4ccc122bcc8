"""Tests of staged-saga."""
