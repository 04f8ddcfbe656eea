"""Verbs that make a run."""
