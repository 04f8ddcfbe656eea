"""In the driver: one run's life, and the execution of its task."""
