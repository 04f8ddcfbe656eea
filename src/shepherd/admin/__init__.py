"""Looking after a host and a store: `doctor`, `gc` and `check`."""
