"""Telling a run's edits from what its Git commands did to the files.

`git stash`, `checkout`, `reset`, `restore` and `clean` rewrite and delete files, and none of that is the run's work. So
for each path that such a step changed, only the difference from Git's own version counts: it is merged into the file as
the user had it when the run began.
"""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.store.files.merge import Clash, merge, same
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree import git_state, swap
from shepherd.store.worktree.git_command import git_in
from shepherd.store.worktree.git_state import GitState, Recorded
from shepherd.trace import tree
from shepherd.trace.changes import changes
from shepherd.trace.commit import Commit, data, kind, state, work_tree
from shepherd.trace.effects import EditFile, Merge, Start, WriteFile
from shepherd.trace.lines import MAX_TEXT
from shepherd.trace.patch import listed
from shepherd.trace.tree import Entry

# These leave no trace in the repository, or may not. Others are seen by what they did to it.
_COMMAND = re.compile(
    r"\bgit\b[^;&|\n]*?\s(?:clean|restore|stash(?!\s+(?:list|show))|checkout(?!\s+-[bB]\s+\S+\s*(?:[;&|\"\n]|$))|"
    r"switch|sparse-checkout|read-tree|submodule\s+(?:update|deinit)|worktree\s+remove)\b"
)


class Edits(NamedTuple):
    """A run's files with its edits alone. `spared` are the paths in which that differs from the run's own files."""

    tree: str
    spared: list[str]
    clashes: list[Clash]

    def warn_of_spared(self) -> None:
        if self.spared:
            say = "Git commands in the run changed or removed %s. That is no edit, so it was left out."
            logging.getLogger("shepherd").warning(say, listed(self.spared))


class _Progress(NamedTuple):
    step: int
    commit: str
    tops: list[str]
    by_git: dict[str, Entry | None]
    beside_git: dict[str, set[str]]


_progress: dict[str, _Progress] = {}  # How far the last history was read, so that a live run reads each step once.


def recorded(batch: Batch, first: Commit, commit: Commit) -> Recorded:
    assert isinstance(first.effect, Start)
    return Recorded(batch, state(commit).tree, first.effect)


class EditFinder:
    """For the steps `trace`, from step 0, of a run of the user's directory `root`.

    With `resume`, only the last step will be asked for.
    """

    def __init__(self, store: Store, batch: Batch, root: Path, trace: Sequence[Commit], resume: bool = False) -> None:
        self._store, self._batch, self._root, self._trace = store, batch, root, trace
        self._first = recorded(batch, trace[0], trace[0])
        self._tops = git_state.tops(self._first, recorded(batch, trace[0], trace[-1]))
        self._by_git: dict[str, Entry | None] = {}  # What each path was before Git changed it.
        self._beside_git: dict[str, set[str]] = {}  # What files became in other steps that wrote Git's index.
        self._step = 0
        if (found := _progress.get(trace[0].id)) and found.step < len(trace):
            if (found.commit, found.tops) == (trace[found.step].id, self._tops) and resume:
                self._step, self._by_git, self._beside_git = found.step, dict(found.by_git), deepcopy(found.beside_git)

    def at(self, step: int) -> Edits:
        """Steps must be asked for in order."""
        batch, commit = self._batch, self._trace[step]
        start, files = work_tree(self._trace[0]), work_tree(commit)
        by_git = self._changed_by_git(step)
        _progress.clear()
        _progress[self._trace[0].id] = _Progress(step, commit.id, self._tops, dict(by_git), deepcopy(self._beside_git))
        paths = {path for path in {*by_git, *self._beside_git} if not self._same(start, files, path)}
        if not paths:
            return Edits(files, [], [])
        versions: dict[bytes, Entry | None] = {}
        for top in reversed(self._tops):  # The innermost repository first.
            inside = {path for path in paths if f"{self._first.start.root}/{path}".startswith(top + "/")}
            found, paths = self._in_git(top, commit, inside) if inside else {}, paths - inside
            for path in inside:
                ours, theirs = tree.lookup(batch, start, path), tree.lookup(batch, files, path)
                was_restored = path in found and found[path].id in self._beside_git.get(path, ())
                if was_restored or (path in by_git and (path in found or tree.inside(ours) == tree.EMPTY)):
                    versions[os.fsencode(path)] = _with_mode(found.get(path), theirs or ours)
        merged, clashes = merge(batch, tree.graft(batch, start, versions), start, files, since=self._trace[0].time - 1)
        whole = [clash for clash in clashes if self._has_users_lines(clash.path, versions, start, files)]
        merged = tree.graft(batch, merged, {os.fsencode(one.path): tree.lookup(batch, files, one.path) for one in whole})
        why = "you and the run both have changes, and a Git command in the run took yours out of its copy"
        spared = [change.path for change in changes(batch, merged, files)]
        return Edits(merged, spared, [Clash(clash.path, why, clash.lines) for clash in clashes if clash not in whole])

    def _has_users_lines(self, path: str, versions: dict[bytes, Entry | None], start: str, files: str) -> bool:
        """Whether the run's file still has every line that the user had not committed, so that nothing is to be merged."""
        sides = versions.get(os.fsencode(path)), tree.lookup(self._batch, start, path), tree.lookup(self._batch, files, path)
        if not all(sides[1:]) or any(one and (one.kind != tree.FILE or one.size > MAX_TEXT) for one in sides):
            return False
        base, users, runs = (Counter(self._batch.get(one.id).splitlines() if one else ()) for one in sides)
        return bool(users - base) and all(runs[line] >= users[line] for line in users - base)

    def _same(self, one: str, other: str, path: str) -> bool:
        return same(self._batch, tree.lookup(self._batch, one, path), tree.lookup(self._batch, other, path))

    def _changed_by_git(self, step: int) -> dict[str, Entry | None]:
        for before, after in pairwise(self._trace[self._step : step + 1]) if self._tops else ():
            if work_tree(before) == work_tree(after):
                continue
            if kind(after) == Merge.kind:
                theirs = self._merged_in(after)
            elif not self._is_git_step(before, after):
                if any(old.index != new.index for old, new in self._states(before, after)):  # As by an alias, or a script.
                    for change in after.changes:
                        if change.after and tree.lookup(self._batch, work_tree(self._trace[0]), change.path):
                            self._beside_git.setdefault(change.path, set()).add(change.after.id)
                continue
            for change in changes(self._batch, work_tree(before), work_tree(after)):
                if ".git" in change.path.split("/") or (kind(after) == Merge.kind and change.path not in theirs):
                    continue
                if same(self._batch, self._by_git.setdefault(change.path, change.before), change.after):
                    del self._by_git[change.path]  # As by `git stash pop`.
        self._step = step
        return self._by_git

    def _merged_in(self, commit: Commit) -> dict[str, Entry | None]:
        with suppress(ShepherdError):  # The other run's steps may have been freed.
            trace = list(map(self._store.commit, self._store.ancestry(data(commit)["effect"]["commit"])))
            return EditFinder(self._store, self._batch, self._root, trace)._changed_by_git(len(trace) - 1)
        return {}

    def _is_git_step(self, before: Commit, after: Commit) -> bool:
        if kind(after) not in (WriteFile.kind, EditFile.kind):
            if _COMMAND.search(json.dumps(data(after)["effect"]).replace("\\n", "\n")):
                return True
        for old, new in self._states(before, after):
            moves = new.moves[len(old.moves) :]
            if old.stashes != new.stashes or (old.head != new.head and not moves):
                return True
            if any(was != now or why.startswith("reset") for was, now, why in moves if not why.startswith("commit")):
                return True
        return False

    def _states(self, before: Commit, after: Commit) -> Iterator[tuple[GitState, GitState]]:
        for top in self._tops:
            old, new = (GitState(recorded(self._batch, self._trace[0], one), top) for one in (before, after))
            if old.exists and new.exists:
                yield old, new

    def _in_git(self, top: str, commit: Commit, paths: set[str]) -> dict[str, Entry]:
        """Git's version of some paths, in the last commit that the user's history and the run's have in common.

        Where there is none, every file counts as new on both sides, so that none of the user's is lost.
        """
        then, now = GitState(self._first, top), GitState(recorded(self._batch, self._trace[0], commit), top)
        here = os.path.normpath(self._root / os.path.relpath(top, self._first.start.root))
        names = {os.path.relpath(f"{self._first.start.root}/{path}", top): path for path in paths}
        with suppress(ShepherdError), git_in(Path(here), self._store.directory) as git:
            if (base := then.head) and now.head:
                if now.head != base:
                    git.borrow_objects(now, self._first)
                    base = git("merge-base", base, now.head)
                git("read-tree", base)
                rows = (row.partition("\t") for row in git("ls-files", "-sz").split("\0"))
                known = [name for about, _, name in rows if name in names and not about.startswith("160000")]
                git("checkout-index", f"--prefix={git.scratch}/files/", "-z", "--stdin", given="\0".join(known))
                found = {names[name]: swap.read(self._batch, os.fsencode(git.scratch / "files" / name)) for name in known}
                return {path: entry for path, entry in found.items() if entry}
        return {}


def _with_mode(entry: Entry | None, like: Entry | None) -> Entry | None:
    """Git keeps only whether a file is executable."""
    if entry and like and entry.kind == like.kind and not (entry.mode ^ like.mode) & 0o100:
        return entry._replace(mode=like.mode)
    return entry
