"""Verbs for a run's background processes."""
