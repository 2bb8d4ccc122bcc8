"""Carries out the planner's moves: sends, probes, admits, checks and settles."""
