"""A run's steps by hand, and the files that they leave."""

from __future__ import annotations

import os
from typing import Any, Self

from shepherd.errors import Conflict, ShepherdError
from shepherd.history import diffs
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.run.stored import Stored
from shepherd.runtime.step.recorder import unless_failed
from shepherd.runtime.tasks import ambient, handles
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import Tool, verb
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Effect, Merge, WriteFile
from shepherd.trace.outcomes import ShellResult

_SAY = Tool("Add a note to a run's conversation. A run that is not running reads it once you resume it.", {"text": str})


class Steps(Stored):
    def _step(self, effect: Effect) -> Commit:
        return unless_failed(self._dispatcher.call(self.id, Driver.step, effect))

    @verb("steer", results.SHELL)
    def sh(self, command: str, timeout: float | None = None) -> ShellResult:
        """Run a bash command, as a step."""
        result: ShellResult = self._step(handles.shell(command, timeout)).outcome
        return result

    @verb("steer", results.COMMIT, binary="data")
    def write(self, path: str | os.PathLike[str], data: str | bytes) -> Commit:
        """Write a file, as a step."""
        if not isinstance(data, str | bytes) or not isinstance(path, str | os.PathLike):
            raise ShepherdError(f"Cannot write a {type(data).__name__} to {path!r}.", "Give a path, and text or bytes.")
        return self._step(WriteFile(os.fspath(path), data))

    @verb("steer", results.SAME_RUN, tool=_SAY)
    def say(self, text: str) -> Self:
        """Add a note to the agent's conversation. On a running run, it lands before the next model call."""
        if not isinstance(text, str) or not text.strip():
            raise ShepherdError(f"{text!r} is not a note.", "Give some text.")
        if commit := self._dispatcher.call(self.id, Driver.say, text):
            unless_failed(commit)
        return self

    # Files

    @verb("watch", results.CHANGES)
    def changes(self, all: bool = False) -> list[Change]:
        """What differs from step 0. With `all`, Git-ignored files too."""
        return diffs.changes(self._history.store, self._trace, all)

    @verb("watch", tool=Tool("All that a run has changed, as a unified diff.", empty="No changes."))
    def diff(self, all: bool = False) -> str:
        return "".join(diffs.patch(self._history.store, self.changes(all)))

    @verb("watch", results.BYTES, tool=Tool("A file as a run has it now.", {"path": str}, empty="[empty]"))
    def read(self, path: str | os.PathLike[str]) -> bytes:
        return self.head.read(path)

    @verb("watch", results.CLASHES)
    def conflicts(self, other: Self | str, all: bool = False) -> list[Any]:
        """The conflicts that merging `other` would have. In one of this run's handlers, the staged write counts."""
        driver = self._dispatcher.local(self.id)
        staged = (driver.recorder.batch, tree) if driver and (tree := driver.recorder.staged_tree()) else None
        return diffs.conflicts(self._history.store, self._trace, self._other(other)._trace, all, staged)

    @verb("steer", results.COMMIT)
    def _merge(self, other: Self | str, all: bool) -> Commit:
        other = self._other(other)
        theirs = other._trace
        diffs.require_none(diffs.conflicts(self._history.store, self._trace, theirs, all))
        return self._step(Merge(other.name, theirs.head.id, all))

    def merge(self, other: Self | str, all: bool = False) -> Commit:
        """Merge another run's changes by lines, as a step. Raises `Conflict`, and changes nothing, if it cannot."""
        try:
            return self._merge(other, all)
        except Conflict as error:
            if ambient.link:  # The record of an error does not have them.
                error.conflicts = tuple(self.conflicts(other, all))
            raise
