"""Finding the Git repository of a directory, with no need for Git."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shepherd.store.ignore import Rules


class Repository(NamedTuple):
    """`git` is the Git directory of the worktree at `top`. `common` has the objects and branches of all worktrees."""

    top: Path
    git: Path
    common: Path


def read(path: Path) -> bytes:
    """One of Git's files, all of which may be absent."""
    with suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return b""


def _follow(start: Path, text: bytes) -> Path:
    return (start / os.fsdecode(text.strip())).resolve()


def at(top: Path) -> Repository | None:
    """The repository whose `.git` is in `top`: a directory, or the file of a linked worktree or a submodule."""
    with suppress(OSError, ValueError):
        git = (top / ".git").resolve()
        if (link := read(git)).startswith(b"gitdir:"):
            git = _follow(top, link.removeprefix(b"gitdir:"))
        common = _follow(git, read(git / "commondir"))
        if (git / "HEAD").is_file() and (common / "objects").is_dir():
            return Repository(top, git, common)
    return None


def around(root: Path) -> Repository | None:
    """The repository that `root` is part of. One that ignores it does not count, nor does one of the whole home."""
    for top in (root, *root.parents):
        if top != root and Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(top):
            break
        if found := at(top):
            return None if _ignores(found, root) else found
    return None


def _ignores(repository: Repository, path: Path) -> bool:
    rules, directory = Rules().plus(read(repository.common / "info/exclude")), repository.top
    for name in path.relative_to(directory).parts:
        rules = rules.plus(read(directory / ".gitignore")).inside(os.fsencode(name))
        directory /= name
    return rules.covered


def is_copy(repository: Repository) -> bool:
    """Whether this is a copy of a linked worktree, whose Git directory still belongs to the original."""
    if not (link := read(repository.git / "gitdir")):
        return False
    original = _follow(repository.git, link)
    return original.parent != repository.top and original.exists()
