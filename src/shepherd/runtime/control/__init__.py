"""What the verbs of `Run` do, and how each reaches a run's driver: in this process, or in another."""
