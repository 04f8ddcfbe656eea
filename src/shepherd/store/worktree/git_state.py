"""The state of a Git repository: its branch, commits, stashes and unfinished operation.

It is read from Git's own files, with no need for Git, and in the same way from the user's disk and from a commit.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from shepherd.store import repository
from shepherd.trace import tree
from shepherd.trace.changes import GIT, WORK
from shepherd.trace.effects import Start
from shepherd.trace.objects import Source
from shepherd.trace.tree import Entry

_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_OPERATIONS = {
    "rebase-merge/head-name": "rebase",
    "rebase-apply/next": "rebase or `git am`",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_START": "bisect",
}


class Files(Protocol):
    """Files by their absolute paths. One that is not there reads as empty."""

    def read(self, path: str) -> bytes: ...


class Disk:
    def read(self, path: str) -> bytes:
        return repository.read(Path(path))


@dataclass(frozen=True)
class Recorded:
    """The files of a commit's tree `world`, at the paths that they had in the run."""

    source: Source
    world: str
    start: Start

    def place(self, path: str) -> bytes | None:
        """Where in `world` a path is."""
        places = [(self.start.root, WORK), *((top, GIT + b"/%d" % n) for n, top in enumerate(self.start.outside))]
        for top, place in places:
            if path == top or path.startswith(top + "/"):
                return place + os.fsencode(path[len(top) :])
        return None

    def entry(self, path: str) -> Entry | None:
        place = self.place(path)
        return tree.lookup(self.source, self.world, place) if place else None

    def read(self, path: str) -> bytes:
        entry = self.entry(path)
        return self.source.get(entry.id) if entry and entry.kind == tree.FILE else b""

    def under(self, path: str, without: Recorded | None = None) -> Iterator[tuple[str, Entry]]:
        """Each file under a directory, by its relative path. With `without`, only those that it lacks."""
        old = tree.inside(without.entry(path)) if without else tree.EMPTY
        for name, before, after in tree.differences(self.source, old, tree.inside(self.entry(path))):
            if after and after.kind == tree.FILE and not before:
                yield os.fsdecode(name), after


class GitState:
    """Of the repository whose worktree is at `top`. With no repository there, `exists` is false."""

    def __init__(self, files: Files, top: str) -> None:
        self.files, self.top = files, top
        link = self._text(f"{top}/.git")
        self.git = os.path.normpath(os.path.join(top, link[7:].strip() if link.startswith("gitdir:") else ".git"))
        self.common = os.path.normpath(os.path.join(self.git, self._text(f"{self.git}/commondir")))
        self._head = self._text(f"{self.git}/HEAD")
        self.exists = bool(self._head)

    def _text(self, path: str) -> str:
        return "" if "\0" in path else os.fsdecode(self.files.read(path)).strip()

    @property
    def branch(self) -> str | None:
        """`None` for a detached HEAD."""
        return self._head.removeprefix("ref: refs/heads/") if self._head.startswith("ref: ") else None

    @property
    def head(self) -> str | None:
        """`None` before the first commit."""
        return self.resolve(self._head[5:]) if self.branch else _valid(self._head)

    @property
    def place(self) -> str:
        """Where HEAD is, for a message."""
        return self.branch or f"commit {self._head[:8]}"

    @cached_property
    def _packed(self) -> dict[str, str]:
        rows = (line.partition(" ") for line in self._text(f"{self.common}/packed-refs").splitlines())
        return {name: oid for oid, _, name in rows}

    def resolve(self, ref: str) -> str | None:
        return _valid(self._text(f"{self.common}/{ref}") or self._packed.get(ref, ""))

    def branches(self) -> dict[str, str]:
        """The commit of each branch. For recorded files only."""
        assert isinstance(self.files, Recorded)
        names = [name.removeprefix("refs/heads/") for name in self._packed if name.startswith("refs/heads/")]
        names += [name for name, _ in self.files.under(f"{self.common}/refs/heads")]
        return {name: oid for name in sorted(names) if (oid := self.resolve(f"refs/heads/{name}"))}

    @property
    def index(self) -> Entry | None:
        """For recorded files only."""
        assert isinstance(self.files, Recorded)
        return self.files.entry(f"{self.git}/index")

    @property
    def stashes(self) -> list[str]:
        """Newest first, as Git numbers them."""
        return [new for _, new, _ in reversed(self._log(f"{self.common}/logs/refs/stash"))]

    @property
    def moves(self) -> list[tuple[str, str, str]]:
        """HEAD's reflog, oldest first: from which commit, to which, and why."""
        return self._log(f"{self.git}/logs/HEAD")

    def _log(self, path: str) -> list[tuple[str, str, str]]:
        rows = (line.partition("\t") for line in self._text(path).split("\n"))
        return [(ids[0], ids[1], why) for about, _, why in rows if len(ids := about.split()) > 2 and _valid(ids[1])]

    @property
    def operation(self) -> str | None:
        """The merge, rebase or the like that is in progress."""
        return next((name for path, name in _OPERATIONS.items() if self._text(f"{self.git}/{path}")), None)


def _valid(oid: str) -> str | None:
    return oid if _ID.fullmatch(oid) else None


def main_top(files: Recorded) -> str | None:
    """The top of the repository that a run's root is part of, if the run holds it."""
    root = files.start.root
    tops = [root, *(top for top in files.start.outside if root.startswith(top + "/"))]
    return next((top for top in tops if GitState(files, top).exists), None)


def tops(first: Recorded, last: Recorded) -> list[str]:
    """The repositories that were there at `first`: the main one, and those inside the root in which anything changed."""

    def nested(path: str, old: str, new: str) -> Iterator[str]:
        for name, before, after in tree.compare(first.source, old, new):
            if before and before.is_dir and name != b".git":
                inner = f"{path}/{os.fsdecode(name)}"
                if tree.child(first.source, before.id, b".git"):
                    yield inner
                yield from nested(inner, before.id, tree.inside(after))

    root = first.start.root
    inside = nested(root, tree.inside(first.entry(root)), tree.inside(last.entry(root)))
    return [*filter(None, [main_top(first)]), *sorted(top for top in inside if GitState(first, top).exists)]
