"""In the driver: cached layers, their integrity, and the size of all caches."""
