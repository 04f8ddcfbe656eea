"""The gateway, which other people's agents take for their provider: under `wrap`, in `sp.agent` and in a task's body."""
