"""How a verb reaches a run: in this process, from another, or from a body."""
