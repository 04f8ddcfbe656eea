"""A run beside the user's directory: apply, sync, and the prompts that `undo` takes back."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Self

from shepherd.errors import Conflict, ShepherdError
from shepherd.history import blame, contact, prompts
from shepherd.history.blame import Line
from shepherd.history.prompts import Prompt
from shepherd.runtime.control import rewinding
from shepherd.runtime.engine import compensation
from shepherd.runtime.run.stored import Stored
from shepherd.store.worktree import applying, syncing
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Daily(Stored):
    def apply(
        self,
        all: bool | Paths | None = False,
        *,
        paths: Paths | None = None,
        markers: bool = False,
        commits: bool = False,
        dry_run: bool = False,
        force: bool = False,
    ) -> list[Change]:
        """Merge this run's changes into the user's directory: all of them, or none and `Conflict`.

        `paths`, which may also come first, takes only those. With `markers`, conflicts are written into the files.
        `commits` puts the run's Git commits on the user's branch. A `dry_run` only gives what would be written.
        What Git commands such as `stash` and `checkout` did to the run's files is left out, unless `force`.
        """
        everything, chosen = (bool(all), paths) if isinstance(all, int | None) else (False, all)
        return self._apply(applying.Options(everything, force, _paths(chosen), markers, commits, dry_run)).changes

    def _apply(self, options: applying.Options) -> applying.Applied:
        self._require_user("apply")
        history, record = self._history, self._record
        return applying.apply(history.store, history.root, record, history.trace(record), options)

    def sync(self, markers: bool = False) -> Commit | None:
        """Merge what the user has changed and committed into this run, as a step, and tell its agent.

        Gives `None` if there is nothing new. A conflict raises `Conflict`, or with `markers` is written into the run.
        """
        return self._sync(markers)[0]

    def _sync(self, markers: bool) -> tuple[Commit | None, list[list[Any]]]:
        self._require_user("sync")
        try:
            return self._dispatcher.call(self.id, rewinding.sync, bool(markers))
        except Conflict as error:
            if not error.conflicts:  # It came from another process, without them.
                with self._history.store.batch() as keep:
                    syncing.prepare(
                        self._history.store, keep, self._history.root, self.id, self._trace, markers=False, hold=False
                    )
            raise

    def unapply(self) -> list[Change]:
        """Take the last `apply` back, and keep what the user has changed since."""
        self._require_user("unapply")
        return applying.unapply(self._history.store, self._history.root, self.id)

    # Prompts

    @property
    def prompts(self) -> list[Prompt]:
        """What the user asked, in order, each with the steps that came of it."""
        return prompts.of(self._history.store, self._trace)

    def undo(self, count: int = 1, files_only: bool = False) -> Self:
        """Take back the last prompts: files, processes and conversation, and what was applied of them."""
        self._undo(count, files_only)
        return self

    def _undo(self, count: int, files_only: bool) -> dict[str, Any]:
        self._require_user("undo")
        if type(count) is not int or count < 1:
            raise ShepherdError(f"{count!r} is not a number of prompts.", "Give a whole number above 0.")
        trace = self._trace
        with compensation.after_reverting(self._dispatcher.session, self.id):
            done = self._dispatcher.call(self.id, rewinding.undo, count, bool(files_only))
        if self._history.start(self._record).policy.hosts and not files_only:
            contact.warn(trace, self.head)
        return done

    def redo(self) -> Self:
        """Take the last `undo` back."""
        self._redo()
        return self

    def _redo(self) -> dict[str, Any]:
        self._require_user("redo")
        with compensation.after_reverting(self._dispatcher.session, self.id):
            return self._dispatcher.call(self.id, rewinding.redo)

    def blame(self, path: str | os.PathLike[str]) -> list[Line]:
        """Each line of a file, with the step and the prompt that wrote it."""
        return blame.of(self._history.store, self._trace, *_paths([path]) or ())


def _paths(given: object) -> list[str] | None:
    if given is None:
        return None
    found: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, str | os.PathLike) for one in found):
        raise ShepherdError(f"{given!r} is not a path, or a list of paths.", "Give paths relative to the workspace root.")
    return [os.fspath(one) for one in found]
