"""In the driver: the proxy that enforces network grants."""
