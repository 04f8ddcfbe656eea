"""In the driver: the agent loop, which runs a task that has no body."""
