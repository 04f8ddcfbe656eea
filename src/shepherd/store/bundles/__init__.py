"""Runs in one file, for moving them between stores."""
