"""Tasks that have a body. This folder is the driver's side, and `process` is the body's."""
