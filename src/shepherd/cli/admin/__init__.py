"""Verbs that set up and maintain Shepherd."""
