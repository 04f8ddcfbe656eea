"""Looking after a host and a store: `doctor`, `setup`, `gc` and `check`."""
