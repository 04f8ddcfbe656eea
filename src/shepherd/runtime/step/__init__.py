"""In the driver: one step, from its intent to its commit."""
