"""Trees and directories: scanning one into the other, checking out, and merging."""
