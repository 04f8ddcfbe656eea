"""Reading runs: refs, steps, status, events and diffs. Nothing here needs a sandbox."""
