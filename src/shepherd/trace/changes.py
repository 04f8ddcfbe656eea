"""A run's files as its user thinks of them: volumes, paths, and what changed between two trees."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from shepherd.errors import ShepherdError
from shepherd.trace import tree
from shepherd.trace.objects import Source
from shepherd.trace.tree import Entry

# A commit's tree has one directory for each volume. Only `work` is ever diffed, merged or applied.
WORK, TMP, HOME, SYSTEM, GIT = b"work", b"tmp", b"home", b"system", b"git"
# These hold only what differs from the host's own files, which lie beneath them.
OVER_HOST = (HOME, SYSTEM)


@dataclass(frozen=True)
class Change:
    """One file, link or empty directory that differs, or a directory whose mode does."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    before: Entry | None = field(default=None, repr=False, compare=False)
    after: Entry | None = field(default=None, repr=False, compare=False)


def work(source: Source, world: str) -> str:
    """The tree of the workspace root, within a commit's tree."""
    return tree.inside(tree.child(source, world, WORK))


def changes(source: Source, old: str, new: str) -> Iterator[Change]:
    """What differs between two workspace trees, sorted by path. A new time alone is no change."""
    for path, before, after in tree.differences(source, old, new):
        if before and after:
            same = (before.kind, before.mode) == (after.kind, after.mode) and (after.is_dir or before.id == after.id)
            if not same:
                yield Change(os.fsdecode(path), "modified", before, after)
        elif tree.inside(before or after) == tree.EMPTY:
            yield Change(os.fsdecode(path), "added" if after else "deleted", before, after)


def same_content(source: Source, old: str, new: str) -> bool:
    """Whether two trees are equal but for their times."""
    return next(changes(source, old, new), None) is None


def read(source: Source, root: str, path: str | os.PathLike[str]) -> bytes:
    """The bytes of a file in a workspace tree."""
    return source.get(find_file(source, root, path).id)


def find_file(source: Source, root: str, path: str | os.PathLike[str]) -> Entry:
    """The file that `path` leads to, through any links that stay inside the tree."""
    hint = "Paths are relative to the workspace root."
    done: list[str] = []
    todo, hops = os.fspath(path).split("/")[::-1], 0
    if posixpath.isabs(path):
        raise ShepherdError(f"{path} is not a relative path.", hint)
    while todo:
        name = todo.pop()
        if name == ".." and not done:
            raise ShepherdError(f"{path} leads outside the workspace.", hint)
        done = done[:-1] if name == ".." else done if name in ("", ".") else [*done, name]
        entry = tree.lookup(source, root, "/".join(done))
        if entry and entry.kind == tree.LINK:
            target, hops = os.fsdecode(source.get(entry.id)), hops + 1
            if posixpath.isabs(target) or hops > 40:
                raise ShepherdError(f"{path} is a link to {target}, which the run does not hold.", hint)
            done.pop()
            todo += target.split("/")[::-1]
    entry = tree.lookup(source, root, "/".join(done))
    if entry is None or entry.kind != tree.FILE:
        raise MissingFile(f"{path} is not a file at this step." if entry else f"No file {path} at this step.", hint)
    return entry


class MissingFile(ShepherdError, FileNotFoundError):
    """Catchable as either of its parents."""
