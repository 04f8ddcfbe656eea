"""A run's dealings with the user's directory while it has a driver: syncing, and applying each step of a live run."""

import logging
from collections.abc import Callable, Sequence

from shepherd.errors import ShepherdError
from shepherd.history.history import History
from shepherd.runtime.step.recorder import Recorder, unless_failed
from shepherd.store.files.merge import Clash, describe
from shepherd.store.worktree import applying, syncing
from shepherd.trace.commit import Commit, work_tree
from shepherd.trace.effects import NOTICE, USERS_CHANGES, Effect, Merge
from shepherd.trace.patch import listed

_NAMED = 50  # Files in one note to the agent.
_log = logging.getLogger("shepherd")


class Directory:
    """`step` makes a step by hand, and `tell` gives the agent a note. Whoever calls a method has the turn."""

    def __init__(
        self, history: History, recorder: Recorder, step: Callable[[Effect], Commit], tell: Callable[[str], None]
    ) -> None:
        self._history, self._recorder, self._step, self._tell = history, recorder, step, tell
        record = history.record(recorder.run)
        self.live, self._held, self._name = record.info.live, record.info.held, record.name
        self._followed: str | None = None  # The run's files as they were last applied.
        self._trouble = ""
        recorder.listeners.append(self._committed)

    def sync(self, *, markers: bool = False, hold: bool = False) -> tuple[Commit | None, list[Clash]]:
        """The step, if the user had changed anything, and the conflicts that were marked or held back."""
        recorder, store = self._recorder, self._history.store
        with store.batch() as keep:
            found = syncing.prepare(
                store, keep, self._history.root, recorder.run, recorder.trace, markers=markers, hold=hold
            )
            if found.commit is None:
                return None, found.conflicts
            commit = self._step(Merge(USERS_CHANGES, found.commit))
        unless_failed(commit)
        said = []
        if found.paths:
            said += [f"The user has changed {listed(found.paths, _NAMED)}. Read a file again before you edit it."]
        if markers and found.conflicts:
            marked = listed([clash.path for clash in found.conflicts], _NAMED)
            said += [f"Your work conflicts with theirs in {marked}. Resolve the conflict markers, and any NAME~theirs."]
        if text := " ".join(filter(None, [*said, found.git])):
            self._tell(NOTICE + text)
        return commit, found.conflicts

    def before_prompt(self) -> None:
        """A live run syncs. What goes wrong is reported, and the prompt goes ahead."""
        if self.live:
            try:
                self._report(self.sync(hold=True)[1], only=False)
            except ShepherdError as error:
                self._warn(f"Your changes did not reach {self._name}. {error}")

    def _committed(self, commit: Commit) -> None:
        if self.live and (self._trouble or work_tree(commit) != (self._followed or work_tree(commit.parent or commit))):
            self.follow()

    def follow(self) -> None:
        """Apply the head of a live run."""
        recorder, history = self._recorder, self._history
        try:
            self._report(applying.follow(history.store, history.root, recorder.run, recorder.trace).conflicts, only=True)
            self._followed, self._trouble = work_tree(recorder.trace.head), ""
        except ShepherdError as error:
            self._warn(
                f"The changes of {self._name} did not reach your directory, and are tried again at its next step. {error}"
            )

    def _warn(self, text: str) -> None:
        if text != self._trouble:
            self._trouble = text
            _log.warning("%s", text)

    def _report(self, clashes: Sequence[Clash], *, only: bool) -> None:
        """Say which files are newly held back. With `only`, no other file still is."""
        if new := [clash for clash in clashes if clash.path not in self._held]:
            hint = f"Resolve it with `shepherd apply {self._name} --markers`, or have the agent do so: `sync --markers`."
            _log.warning("Held back, as you and the run both changed it:\n%s\n%s", describe(new), hint)
        held = tuple(sorted({*(clash.path for clash in clashes), *(() if only else self._held)}))
        if held != self._held:
            self._held = held
            self._history.store.update_info(self._recorder.run, lambda info: info._replace(held=held))
