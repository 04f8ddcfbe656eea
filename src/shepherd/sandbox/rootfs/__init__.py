"""In the driver: what a run sees of the host or of an image."""
