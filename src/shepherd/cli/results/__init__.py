"""Verbs that keep or drop a run's work."""
