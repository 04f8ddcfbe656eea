"""All that runs in a body's own process."""
