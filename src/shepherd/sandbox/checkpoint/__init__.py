"""In the driver: a commit's background processes, and the images of their memory."""
