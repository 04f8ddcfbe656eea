"""In the driver: the overlay backend."""
