"""The part of a run's changes that is its work: no ignored file, and no `.git` that was there before."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.store import repository
from shepherd.store.ignore import Index, Rules
from shepherd.store.location import NAME
from shepherd.trace import tree
from shepherd.trace.commit import Commit, work_tree, workdir
from shepherd.trace.effects import Start
from shepherd.trace.objects import Sink
from shepherd.trace.tree import EMPTY, Entry

GIT = b".git"
PATCH = "`shepherd diff` gives its work as a patch. To work on your files, grant a directory."
_Read = Callable[[bytes], bytes]


def require_users_files(commit: Commit, hint: str) -> None:
    if own := workdir(commit):
        raise ShepherdError(f"The run works in its image's {own.path}, and has none of your files.", hint)


def _on_disk(directory: Path, name: bytes) -> bytes:
    return repository.read(directory / os.fsdecode(name))


class Selection:
    """For the history that begins with the commit `first`. With `everything`, ignored files are kept.

    Rules come from the trees. Only those of directories that the run could not see are read from disk.
    `excludes` are more patterns, which all others override.
    """

    def __init__(self, sink: Sink, first: Commit, everything: bool, root: Path | None = None, excludes: bytes = b"") -> None:
        self._excludes = excludes
        assert isinstance(first.effect, Start)
        self._sink, self._start, self._everything = sink, first.effect, everything
        self._root, self._first, self._in_image = root or Path(self._start.root), work_tree(first), bool(workdir(first))

    def between(self, old: str, new: str) -> str:
        """The tree `old`, with those of the changes to `new` that count."""
        rules = Rules()
        top = next((path for path in (self._root, *self._root.parents) if os.path.lexists(path / ".git")), self._root)
        for name in () if self._in_image else self._root.relative_to(top).parts:
            rules, top = self._entered(rules, top, None).inside(os.fsencode(name)), top / name
        if rules.covered:  # The enclosing repository ignores the whole workspace, and so has no say in it.
            rules = Rules()
        return self._directory(".", self._first, old, new, rules, rules)

    def _in_tree(self, directory: str, name: bytes) -> bytes:
        entry = tree.lookup(self._sink, directory, name)
        return self._sink.get(entry.id) if entry and entry.kind == tree.FILE else b""

    def _entered(self, rules: Rules, path: Path, directory: str | None) -> Rules:
        """The rules with those that a directory adds. `directory` is its tree, if the run has one."""
        if self._everything:
            return rules
        read: _Read = partial(_on_disk, path) if directory is None else partial(self._in_tree, directory)
        if os.path.lexists(path / ".git") if directory is None else tree.child(self._sink, directory, GIT):
            git: _Read = lambda name: read(b".git/" + name)  # noqa: E731
            if (link := read(GIT)).startswith(b"gitdir:") and b"\0" not in link and not self._in_image:
                git = partial(_on_disk, path / os.fsdecode(link[7:].strip()))
            common = git(b"commondir").strip() or b"."
            rules = rules.repository(self._excludes + b"\n" + git(common + b"/info/exclude"), Index(partial(git, b"index")))
        return rules.plus(read(b".gitignore"))

    def _directory(self, path: str, first: str, old: str, new: str, was: Rules, now: Rules) -> str:
        """`first` is the directory at step 0. `was` are the rules of the old tree, and `now` those of the new."""
        sink, seen = self._sink, self._in_image or self._start.policy.access(path) is not None
        was = self._entered(was, self._root / path, old if seen else None)
        now = self._entered(now, self._root / path, new if seen else None)
        edits: dict[bytes, Entry | None] = {}
        for name, before, after in tree.compare(sink, old, new):
            at_first = tree.child(sink, first, name)
            if name == NAME.encode() or (name == GIT and at_first):
                continue
            is_dir = bool((before or after) and all(entry.is_dir for entry in (before, after) if entry))
            ignored = all(rules.ignores(name, e.is_dir) for rules, e in ((was, before), (now, after)) if e)
            if ignored and not was.tracks(name) and (name != GIT or now.covered):
                continue
            if not (is_dir or (after and after.is_dir)) or name == GIT:
                edits[name] = after
                continue
            inner = os.fsdecode(name) if path == "." else f"{path}/{os.fsdecode(name)}"
            trees = tree.inside(at_first), tree.inside(before), tree.inside(after)
            kept = self._directory(inner, *trees, was.inside(name), now.inside(name))
            if after is None:
                edits[name] = before._replace(id=kept) if before and kept != EMPTY else None
            elif before or kept != EMPTY or after.id == EMPTY:  # Not a new directory of ignored files alone.
                edits[name] = after._replace(id=kept)
        return tree.update(sink, old, edits)
