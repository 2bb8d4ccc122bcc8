"""Tests of the `saga` command."""
