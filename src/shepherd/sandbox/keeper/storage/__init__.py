"""Inside a keeper: how process images lie on disk, and how much room they take."""
