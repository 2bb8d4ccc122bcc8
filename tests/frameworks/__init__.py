"""Tests of sagas inside web frameworks and task runners."""
