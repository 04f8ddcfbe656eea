"""What a driver needs of an agent that is no task."""

from typing import Protocol


class ExternalAgent(Protocol):
    """A program that works in the sandbox in place of a task, as under `shepherd wrap`. It makes its own steps."""

    def say(self, text: str) -> None: ...

    def hold(self, held: bool) -> None:
        """Keep its next model call waiting, or let it go."""

    def settle(self) -> None:
        """Commit what it has done. The caller has the turn."""

    def leave(self) -> None:
        """Commit what it has done, and let go of it. The caller has the turn."""

    def rewound(self) -> None:
        """It was let go for an undo or a redo, and is to come back at the new head."""
