"""Verbs that go back to an earlier step."""
