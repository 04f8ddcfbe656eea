"""Thin wrappers of the operating system. Any process may use them."""
