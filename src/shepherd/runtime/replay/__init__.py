"""In the driver: giving recorded steps back to a task that runs again."""
