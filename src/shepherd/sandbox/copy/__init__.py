"""In the driver: the copy backend."""
