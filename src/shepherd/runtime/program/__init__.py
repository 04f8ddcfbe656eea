"""An agent that is a program of its own, as a task (`sp.agent`) and under `wrap`."""
